"""This module makes snapshots of live objects."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.catalog import MAX_TENSORS
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_of, to_storage
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.formats import live_mlx, live_torch
from tensorql.formats.nested import MAX_DEPTH, leaves
from tensorql.formats.plain import PlainValues
from tensorql.quantization.scaled import storage_of

BARE_NAME = "tensor"
_NUMBER = bool | int | float | complex | np.number | np.bool_


@dataclasses.dataclass(frozen=True, eq=False)
class SlicedTensor(Tensor):
    """A `SlicedTensor` is another library's array, such as JAX's or dask's, of which only slices are
    converted.
    """

    dtype: DType
    shape: Shape
    array: Any

    def read(self, box: Box) -> Array:
        return to_storage(np.asarray(self.array[box], self.array.dtype)).reshape(box_shape(box))


@dataclasses.dataclass(frozen=True, eq=False)
class ListOfLists(ArrayTensor):
    """A `ListOfLists` may be a matrix, or sequences that happen to be equally long."""

    is_bare: bool


def from_object(source: object) -> Snapshot:
    names = []
    tensors = []
    kinds = []
    found = PlainValues()
    inputs: dict[str, None] = {}
    for name, leaf in leaves(source, _children, 4 * MAX_TENSORS):
        value, kind = (leaf.tensor, leaf.kind) if isinstance(leaf, live_torch.ModuleTensor) else (leaf, None)
        if is_tensor(value):
            names.append(BARE_NAME if name is None else name)
            tensors.append(_leaf_tensor(value, is_bare=name is None))
            kinds.append(kind)
            inputs |= dict.fromkeys(getattr(value, "_tensorql_inputs", ()))
        elif name is None:
            hint = "give a path, an array, a torch module, or a dict or list of arrays"
            raise TensorQLError(f"a {type(source).__name__} is not a source of tensors", hints=[hint])
        elif value is not None:
            found.add(name, value.value if isinstance(value, Enum) else value)
    snapshot = found.onto(Snapshot.of(names, tensors, kind=kinds, storage=list(map(storage_of, tensors))))
    if (rows := snapshot.catalog.collision()) is not None:
        raise TensorQLError(f"two tensors are named '{names[rows[0]]}' once keys are joined with dots")
    return dataclasses.replace(snapshot, inputs=tuple(inputs), source_kind="live")


def is_tensor(value: object) -> bool:
    """Tell whether `tensor_of` takes `value`: any library's array, a number, or nested lists of numbers."""
    if isinstance(value, Tensor | np.ndarray | _NUMBER):
        return True
    return (
        hasattr(type(value), "__array__") or live_mlx.is_mlx_array(value) or _nested_shape(value) is not None
    )


def tensor_of(value: Any) -> Tensor:
    """Return a handle on a live value, which is not copied where its library can slice it."""
    if isinstance(value, Tensor):
        return value
    if live_torch.is_torch_tensor(value):
        return live_torch.torch_tensor(value)
    if live_mlx.is_mlx_array(value):
        return live_mlx.mlx_tensor(value)
    if not is_tensor(value):
        raise TensorQLError(f"a {type(value).__name__} is not a tensor")
    if _is_sliceable(value):
        return SlicedTensor(dtype_of(value.dtype), tuple(value.shape), value)
    try:
        array = np.asarray(value)
    except Exception as error:
        return Undecodable(UNKNOWN, (), f"numpy cannot convert this {type(value).__name__}: {error}")
    if (dtype := dtype_of(array.dtype)) is UNKNOWN:
        return Undecodable(UNKNOWN, array.shape, f"its type, {array.dtype}, is not supported")
    return ArrayTensor(dtype, array.shape, array)


def _leaf_tensor(value: Any, is_bare: bool) -> Tensor:
    tensor = tensor_of(value)
    if isinstance(value, list | tuple) and isinstance(tensor, ArrayTensor) and len(tensor.shape) > 1:
        return ListOfLists(tensor.dtype, tensor.shape, tensor.array, is_bare)
    return tensor


def _children(value: Any) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, Mapping):
        return zip(("None" if key is None else key for key in value), _with_empty_sequences(value.values()))
    if live_torch.is_module(value):
        return live_torch.members(value)
    if (sequences := _sequences(value)) is not None:
        return enumerate(_with_empty_sequences(sequences))
    if is_tensor(value):
        return None
    if isinstance(value, list | tuple):
        return enumerate(_with_empty_sequences(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | live_torch.ModuleTensor):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def _sequences(value: Any) -> Iterable[Any] | None:
    """Return the parts of a nested torch tensor, or of a numpy array of arrays or lists."""
    if live_torch.is_torch_tensor(value):
        return live_torch.nested_parts(value)
    if not isinstance(value, np.ndarray) or value.dtype != object or value.ndim != 1 or not len(value):
        return None
    are_sequences = all(_is_empty_list(item) or (is_tensor(item) and not np.isscalar(item)) for item in value)
    return value if are_sequences else None


def _with_empty_sequences(items: Iterable[Any]) -> list[Any]:
    """Among lists of numbers, an empty list is a sequence with no tokens, which must not vanish."""
    found = list(items)
    others = [item for item in found if not _is_empty_list(item)]
    are_sequences = all(isinstance(item, list) and isinstance(item[0], _NUMBER) for item in others)
    if not others or not are_sequences:
        return found
    return [np.zeros(0) if _is_empty_list(item) else item for item in found]


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def _nested_shape(value: object, depth: int = 0) -> Shape | None:
    """Return the shape of a rectangular nest of lists of numbers."""
    if isinstance(value, _NUMBER):
        return ()
    if not isinstance(value, list | tuple) or not value or depth > MAX_DEPTH:
        return None
    first = _nested_shape(value[0], depth + 1)
    if first is None or any(_nested_shape(item, depth + 1) != first for item in value[1:]):
        return None
    return len(value), *first


def _is_sliceable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__getitem__"):
        return False
    dtype = getattr(value, "dtype", None)
    shape = getattr(value, "shape", None)
    if not isinstance(dtype, np.dtype) or dtype_of(dtype) is UNKNOWN or not isinstance(shape, tuple):
        return False
    return bool(shape) and all(type(size) is int for size in shape)
