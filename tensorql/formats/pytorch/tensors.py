"""This finds the tensors in an inert PyTorch pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import field
from math import prod
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, c_strides
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.live_torch import FLOAT4_PAIRS, TORCH_DTYPES, unpaired
from tensorql.formats.nested import dotted, leaves
from tensorql.formats.npy import described_tensor
from tensorql.formats.pytorch.pickle_tree import (
    LISTED,
    Entry,
    entries,
    is_tensor,
    key_text,
    leading_to_tensors,
)
from tensorql.formats.pytorch.pickles import PERSISTENT, Inert
from tensorql.formats.pytorch.sequences import FloatLists, check_count, integers, jagged_parts
from tensorql.io.limits import checked_shape
from tensorql.io.region import Region
from tensorql.quantization.scaled import per_channel, storage_of
from tensorql.quantization.torchao_subclasses import Subclass, decoded_or_not

_STORAGE_TYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
_KINDS = {"torch._utils._rebuild_parameter": "param", "torch._utils._rebuild_parameter_with_state": "param"}


@dataclass(frozen=True)
class Negated(Tensor):
    """torch saves a conjugated or negated view as the original values and a flag."""

    dtype: DType
    shape: Shape
    original: Tensor
    conjugate: bool
    negate: bool

    def read(self, box: Box) -> Array:
        values = self.dtype.decode(self.original.read(box))
        values = np.conjugate(values) if self.conjugate else values
        return self.dtype.encode(np.negative(values) if self.negate else values)


@dataclass(frozen=True)
class Found:
    name: str | None
    tensor: Tensor
    kind: str | None
    storage: str | None


def storage_dtype(storage_class: Inert) -> DType:
    name = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    return dtype_named(_STORAGE_TYPES.get(name, "unknown"))


@dataclass(frozen=True)
class Checkpoint:
    storage: Callable[[str], Region]
    """`storage` gives the bytes of a storage, by its key."""
    big_endian: bool
    _float_lists: FloatLists = field(default_factory=FloatLists)

    def tensors(self, root: Any) -> list[Found]:
        leading, n_objects = leading_to_tensors(root)
        useful: dict[int, list[Entry]] = {}

        def walk(references: bool) -> Iterator[tuple[str | None, Inert]]:
            def children(value: Any) -> list[tuple[object, Any]] | None:
                if is_tensor(value):
                    return None
                if id(value) not in useful:
                    useful[id(value)] = [entry for entry in entries(value) if id(entry.value) in leading]
                return [(key, child) for key, child, second in useful[id(value)] if references or not second]

            return leaves(root, children, 100_000 + 10 * n_objects)

        named = list(walk(references=True))  # One that unfolds too far is refused before any tensor is made.
        found: list[tuple[Found, str | None, Inert]] = []
        for done, (name, call) in enumerate(named, 1):
            found += ((one, name, call) for one in self._found(name, call))
            check_count(len(found) - done)
        if not any(entry.reference for inside in useful.values() for entry in inside):
            return [one for one, _, _ in found]
        # What a state dict leaves out is kept only if its values would otherwise go unseen.
        own = {name for name, _ in walk(references=False)}
        keyed = [
            (id(call) if isinstance(one.tensor, Undecodable) else one.tensor, name in own, one)
            for one, name, call in found
        ]
        seen = {key for key, is_own, _ in keyed if is_own}
        kept = []
        for key, is_own, one in keyed:
            if is_own or key not in seen:
                seen.add(key)
                kept.append(one)
        return kept

    def _found(self, name: str | None, call: Inert) -> list[Found]:
        try:
            if parts := self.sequences(call):
                return [Found(dotted(name, at), part, None, None) for at, part in enumerate(parts)]
            tensor = self._tensor(call)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise TensorQLError(f"the description of the tensor '{name or ''}' is damaged") from error
        return [Found(name, tensor, _KINDS.get(call.name), storage_of(tensor))]

    def sequences(self, call: Inert) -> list[Tensor] | None:
        """Return the parts of a nested tensor, or of a numpy array of arrays or of lists of floats."""
        match call.name.rpartition(".")[2], call.arguments, call.state:
            case "_rebuild_from_type_v2", (Inert(function), _, tuple(arguments), *_), _:
                return self.sequences(Inert(function, arguments))
            case "_rebuild_njt", (Inert() as keywords,), _:
                given = keywords.fields()
                values = self._tensor(given["values"])
                lengths = given.get("lengths") and self._tensor(given["lengths"])
                parts = jagged_parts(
                    values, self._tensor(given["offsets"]), lengths, given["_ragged_idx"] - 1
                )
                return None if isinstance(values, Undecodable) else list(parts)
            case "_rebuild_nested_tensor", (Inert(arguments=(storage, start, *rest)) as buffer, *layout), _:
                sizes, strides, offsets = (integers(self._tensor(part)).tolist() for part in layout)
                return [
                    self._tensor(Inert(buffer.name, (storage, start + offset, size, stride, *rest[2:])))
                    for size, stride, offset in zip(sizes, strides, offsets, strict=True)
                ]
            case "_reconstruct", _, (*_, (_,), _, _, list(items)):
                items = self._float_lists.marked(items) or items
                return list(map(self._tensor, items)) if all(map(is_tensor, items)) else None
        return None

    def _tensor(self, call: Inert) -> Tensor:
        match call.name.rpartition(".")[2], call.arguments:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *rest):
                return _flagged(self._view(storage, offset, shape, strides), rest[2:3])
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *rest):
                type_name = dtype.name.removeprefix("torch.")
                if type_name not in TORCH_DTYPES:
                    problem = f"its type, {dtype.name}, is not supported"
                    return Undecodable(UNKNOWN, checked_shape(shape), problem)
                view = _flagged(
                    self._view(storage, offset, shape, strides, TORCH_DTYPES[type_name]), rest[:1]
                )
                return unpaired(view) if type_name == FLOAT4_PAIRS else view
            case "_rebuild_qtensor", (storage, offset, shape, strides, (_, *parameters), *_):
                return self._dequantized(self._view(storage, offset, shape, strides), *parameters)
            case "_rebuild_from_type_v2", _ if _is_torchao(call):
                return decoded_or_not(self._subclass(call))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (function, _, tuple(arguments), *_):
                return self._tensor(Inert(function.name, arguments))
            case (
                (
                    "_rebuild_parameter"
                    | "_rebuild_parameter_with_state"
                    | "_rebuild_device_tensor_from_cpu_tensor"
                    | "_rebuild_device_tensor_from_numpy"
                    | "_rebuild_xla_tensor"
                ),
                (data, *_),
            ):
                return self._tensor(data)
            case "_rebuild_meta_tensor_no_storage", (dtype, shape, *_):
                return _without_values(dtype, shape, "it was saved from the meta device, with no values")
            case "_rebuild_wrapper_subclass", (subclass, dtype, shape, *_):
                return _without_values(
                    dtype, shape, f"it is a {subclass.name}, which only its own code reads"
                )
            case "_rebuild_sparse_tensor", (_, parts):
                size = next(part for part in parts if isinstance(part, Inert) and part.name == "torch.Size")
                return Undecodable(UNKNOWN, size_of(size), "it is sparse; save it with to_dense()")
            case "_reconstruct", _:
                return numpy_array(*call.state[-4:])
            case "_frombuffer", (data, dtype, shape, order):
                return numpy_array(shape, dtype, order == "F", data)
            case name, (Tensor() as listed,) if name == LISTED:
                return listed
            case "persistent id", ((_, _, _, _, count, *_),):
                return self._view(call, 0, (count,), (1,))
        return Undecodable(UNKNOWN, (), f"it is made by {call.name}, which is not supported")

    def _subclass(self, call: Inert) -> Subclass:
        def described(value: Any) -> Any:
            if is_tensor(value):
                return self._subclass(value) if _is_torchao(value) else self._tensor(value)
            return value.name if isinstance(value, Inert) else value

        _, subclass, (_, _, shape, *_), state = call.arguments
        attributes = {key: described(value) for key, value in state.fields().items()}
        return Subclass(subclass.name.rpartition(".")[2], size_of(shape), attributes)

    def _view(
        self, storage: Inert, offset: int, sizes: Any, steps: Any, dtype: DType | None = None
    ) -> Tensor:
        shape = size_of(sizes)
        strides = checked_shape(steps)
        if storage.name != PERSISTENT:
            return Undecodable(
                UNKNOWN, shape, f"its storage is made by {storage.name}, which is not supported"
            )
        _, storage_class, key, _, _, *view = storage.arguments[0]
        if (dtype := dtype or storage_dtype(storage_class)) is UNKNOWN:
            return Undecodable(dtype, shape, f"its storage, {storage_class.name}, is not supported")
        data = self.storage(key_text(key))
        start = sum(checked_shape([offset, view[0][1] if view and view[0] else 0]))
        return strided_tensor(dtype, shape, strides, data, start, self.big_endian)

    def _dequantized(self, codes: Tensor, scale: Any, zero: Any, axis: int | None = None) -> Tensor:
        if isinstance(codes, Undecodable):
            return codes
        if axis is None:
            return per_channel(codes, float(scale), float(zero), None, f"q{codes.dtype}")
        scales = self._tensor(scale)
        zeros = self._tensor(zero)
        if axis < 0 or not scales.shape == zeros.shape == (codes.shape[axis],):
            raise ValueError
        return per_channel(codes, scales, zeros, axis, f"q{codes.dtype}")


def strided_tensor(
    dtype: DType, shape: Shape, strides: Shape, storage: Region, start: int, big_endian: bool
) -> Tensor:
    """Return a view of a storage, from its element `start` on."""
    furthest = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not prod(shape):
        return ByteTensor(dtype, shape, storage.blob, storage.offset)
    if (furthest + 1) * dtype.itemsize > storage.size:
        raise TensorQLError("a tensor reaches past the end of its storage")
    c_order = all(n <= 1 or a == b for n, a, b in zip(shape, strides, c_strides(shape)))
    offset = storage.offset + start * dtype.itemsize
    swapped = big_endian and dtype.itemsize > 1
    return ByteTensor(dtype, shape, storage.blob, offset, None if c_order else strides, swapped)


def _is_torchao(call: Inert) -> bool:
    match call.arguments:
        case Inert("torch._utils._rebuild_wrapper_subclass"), Inert(subclass), tuple(), Inert():
            return subclass.startswith("torchao.")
    return False


def size_of(size: Any) -> Shape:
    """Return the shape in a tuple or a `torch.Size`."""
    return checked_shape(size.arguments[0] if isinstance(size, Inert) and size.arguments else size)


def _flagged(tensor: Tensor, metadata: list[Any]) -> Tensor:
    flags = metadata[0].fields() if metadata and metadata[0] is not None else {}
    conjugate = bool(flags.get("conj"))
    negate = bool(flags.get("neg"))
    if not (conjugate or negate) or isinstance(tensor, Undecodable):
        return tensor
    return Negated(tensor.dtype, tensor.shape, tensor, conjugate, negate)


def _without_values(dtype: Inert, shape: Any, problem: str) -> Tensor:
    return Undecodable(TORCH_DTYPES.get(dtype.name.removeprefix("torch."), UNKNOWN), size_of(shape), problem)


def numpy_array(shape: Any, dtype: Inert, fortran: Any, data: Any) -> Tensor:
    if isinstance(data, Inert):  # Protocol 2 has no bytes, and makes them by a call.
        data = data.arguments[0] if data.arguments else b""
    data = data.encode("latin-1") if isinstance(data, str) else data
    code = dtype.arguments[0]
    order = dtype.state[1]
    if not (isinstance(data, bytes) and isinstance(code, str) and isinstance(order, str)):
        return Undecodable(UNKNOWN, checked_shape(shape), "it is a numpy array of objects")
    return described_tensor(order + code, bool(fortran), checked_shape(shape), Region.holding(data))
