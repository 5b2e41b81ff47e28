"""torchao's tensor subclasses are decoded from their attributes, whether alive, pickled or in safetensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import FLOAT32, Array, DType, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.quantization.activations import flaw_of, kind_by_name
from tensorql.quantization.codes import UINT8, BitStream, split_bytes
from tensorql.quantization.scaled import ScaledCodes, UnknownLayout, scaled
from tensorql.quantization.unknown_settings import refuse_unknown
from tensorql.views.operations.permute import transposed
from tensorql.views.operations.slice import sliced

_SIGNED_NIBBLES = ArrayTensor(dtype_named("int8"), (16,), ((np.arange(16) ^ 8) - 8).astype(np.int8))


@dataclass(frozen=True)
class Subclass:
    name: str
    shape: Shape
    attributes: Mapping[str, Any]
    """Among the attributes, a tensor is a `Tensor` or a `Subclass`, and a type is its name."""
    cpu: str | None = None
    """`cpu` is the instruction set that it was packed for, if that is known."""

    def tensor(self, key: str) -> Tensor:
        value = self.attributes.get(key)
        if isinstance(value, Undecodable):
            raise UnknownLayout(value.problem)
        if isinstance(value, Subclass):
            raise UnknownLayout(f"its {key} is a {value.name}, a layout of torchao that is not known")
        if not isinstance(value, Tensor):
            raise TensorQLError(f"its {key} is absent")
        return value

    def optional(self, key: str) -> Tensor | None:
        return None if self.attributes.get(key) is None else self.tensor(key)

    def check_attributes(self, used: Collection[str]) -> None:
        """A subclass has no rows for the scales of its activations, so a flawed one counts against it."""
        others = {}
        for key, value in self.attributes.items():
            if isinstance(value, Tensor) and (kind := kind_by_name(key)):
                if flaw := flaw_of(value, kind):
                    raise TensorQLError(f"its {key} {flaw}")
            elif isinstance(value, Tensor) or not key.startswith("_"):  # Loaders leave private notes.
                others[key] = value
        refuse_unknown(others, {*used, *_COMMON_ATTRIBUTES}, f"its {self.name}")

    @property
    def block(self) -> Shape:
        sides = self.attributes.get("block_size")
        if not isinstance(sides, list | tuple) or not all(type(side) is int for side in sides):
            raise TensorQLError("its block_size is not a list of sizes")
        return tuple(sides)


def weight_of(subclass: Subclass) -> ScaledCodes:
    if subclass.name not in _LAYOUTS:
        raise UnknownLayout(f"it is a {subclass.name}, a layout of torchao that is not known")
    decode, attributes = _LAYOUTS[subclass.name]
    weight, form = decode(subclass)
    subclass.check_attributes(attributes)
    if factors := subclass.optional("act_pre_scale"):  # The layer multiplies its inputs by these.
        weight = scaled(weight, (*weight.shape[:-1], 1 if factors.numel > 1 else weight.shape[-1]), factors)
    if subclass.shape and weight.shape != subclass.shape:
        raise TensorQLError(f"its codes give {list(weight.shape)}, but its shape is {list(subclass.shape)}")
    return replace(weight, storage=f"torchao {form}")


def decoded_or_not(subclass: Subclass) -> Tensor:
    """This suits a reader, which goes on to the other tensors whatever is wrong with this one."""
    try:
        return weight_of(subclass)
    except (UnknownLayout, TensorQLError) as reason:
        return Undecodable(FLOAT32, subclass.shape, str(reason))


def _unpacked(subclass: Subclass) -> tuple[ScaledCodes, str]:
    codes = subclass.tensor("qdata")
    zero = subclass.optional("zero_point")
    form = "fp8" if codes.dtype.inexact else str(subclass.attributes.get("target_dtype", "int8"))
    return scaled(codes, subclass.block, subclass.tensor("scale"), zero or 0.0), form.removeprefix("torch.")


def _affine(subclass: Subclass) -> tuple[ScaledCodes, str]:
    """Releases made this class before they had one for each type."""
    inner = subclass.attributes.get("tensor_impl")
    if not isinstance(inner, Subclass) or inner.name != "PlainAQTTensorImpl":
        name = inner.name if isinstance(inner, Subclass) else subclass.name
        raise UnknownLayout(f"it is a {name}, a layout of torchao that is not known")
    inner.check_attributes(("int_data", "scale", "zero_point"))
    zero = inner.optional("zero_point")
    if zero is not None and zero.dtype.inexact:
        raise UnknownLayout("its zero points are floats, a layout of torchao that is not known")
    return scaled(inner.tensor("int_data"), subclass.block, inner.tensor("scale"), zero or 0.0), "int8"


def _with_quantized_activations(subclass: Subclass) -> tuple[ScaledCodes, str]:
    inner = subclass.attributes.get("original_weight_tensor")
    if not isinstance(inner, Subclass):
        raise UnknownLayout(f"it is a {subclass.name} around a weight that is not quantised")
    weight = weight_of(inner)
    return weight, str(weight.storage).removeprefix("torchao ")


def _int4(subclass: Subclass) -> tuple[ScaledCodes, str]:
    words, scale, bias = (subclass.tensor(key) for key in ("qdata", "scale", "zero_point"))
    if words.dtype.itemsize != 1 or min(len(part.shape) for part in (words, scale, bias)) < 2:
        raise UnknownLayout("its parts are not those of an Int4Tensor")
    codes = BitStream(UINT8, (*words.shape[:-1], 2 * words.shape[-1]), words, 4)
    scale = transposed(scale)
    bias = transposed(bias)
    return scaled(codes, subclass.block, scale, bias=bias, table=_SIGNED_NIBBLES), "int4"


def _int4_for_cpu(subclass: Subclass) -> tuple[ScaledCodes, str]:
    words = subclass.tensor("qdata")
    factors = subclass.tensor("scale_and_zero")
    if subclass.cpu not in _ROWS_PER_PANEL:
        raise UnknownLayout("the layout of an Int4OpaqueTensor depends on the processor that packed it")
    if subclass.optional("qzeros") or len(words.shape) != 2 or factors.shape[2:] != (2,):
        raise UnknownLayout("it is an Int4OpaqueTensor for int8 activations, a layout that is not known")
    codes = Panels(UINT8, (words.shape[0], 2 * words.shape[1]), words, _ROWS_PER_PANEL[subclass.cpu])
    scale = transposed(sliced(factors, (..., 0)))
    bias = transposed(sliced(factors, (..., 1)))
    return scaled(codes, subclass.block, scale, 8.0, bias), "int4"


@dataclass(frozen=True, eq=False)
class Panels(Tensor):
    """torch's CPU kernel wants 4-bit codes in panels of `height` rows, each stored by columns."""

    dtype: DType
    shape: Shape
    words: Tensor
    height: int

    def read(self, box: Box) -> Array:
        rows, columns = box
        codes = np.empty(box_shape(box), np.uint8)
        for top in range(rows.start - rows.start % self.height, rows.stop if codes.size else 0, self.height):
            half = min(self.height, self.shape[0] - top) // 2
            start = top * self.shape[1] // 2
            data = self.words.read_flat(start + columns.start * half, start + columns.stop * half)
            # A byte holds a row of each half of a whole panel, and two neighbours of a partial one.
            nibbles = split_bytes(data.view(np.uint8), 4).reshape(-1, half, 2)
            axes = (2, 1, 0) if 2 * half == self.height else (1, 2, 0)
            panel = nibbles.transpose(axes).reshape(2 * half, -1)
            first = max(top, rows.start)
            stop = min(top + 2 * half, rows.stop)
            codes[first - rows.start : stop - rows.start] = panel[first - top : stop - top]
        return codes


_ROWS_PER_PANEL = {"AVX2": 32, "AVX512": 64}
_COMMON_ATTRIBUTES = (
    "act_mapping_type",
    "act_pre_scale",
    "act_quant_kwargs",
    "activation_dtype",
    "activation_quantization",
    "block_size",
    "dtype",
    "kernel_preference",
    "mm_config",
    "reduce_range",
    "shape",
)
_PARTS = ("qdata", "scale", "zero_point")
_LAYOUTS: dict[str, tuple[Callable[[Subclass], tuple[ScaledCodes, str]], Collection[str]]] = {
    "Int8Tensor": (_unpacked, _PARTS),
    "IntxUnpackedToInt8Tensor": (_unpacked, (*_PARTS, "target_dtype")),
    "Float8Tensor": (_unpacked, _PARTS),
    "Int4Tensor": (_int4, _PARTS),
    "Int4OpaqueTensor": (_int4_for_cpu, ("qdata", "scale_and_zero")),
    "AffineQuantizedTensor": (_affine, ("tensor_impl", "quant_min", "quant_max", "zero_point_domain")),
    "LinearActivationQuantizedTensor": (
        _with_quantized_activations,
        ("original_weight_tensor", "input_quant_func", "quant_kwargs"),
    ),
}
"""Each subclass has a decoder, and the attributes that it knows besides the common ones."""
