"""Replay gives a run the reference's value of a tensor, in that run's type, layout and device."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import FLOAT32, Array, DType, largest_value
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.live import tensor_of
from tensorql.formats.live_mlx import is_mlx_array, mlx_array
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.io.local_file import reading
from tensorql.jit.policy import kernel_setting
from tensorql.trace.lineage import replay_mark

_PIECE = 8 * BLOCK
_MASK_FILL = -1e8

T = TypeVar("T")


class Replay:
    def __init__(self, reference: Snapshot, kernel: str) -> None:
        self._kernel = kernel
        self.mark = replay_mark(reference)
        """`mark` is what the `replayed` column holds for a tensor that was replaced."""
        self.names = set(reference.catalog.name.tolist())
        self._reference = reference
        catalog = reference.catalog
        self._coordinates = [key for key in catalog.coordinates if len(np.unique(catalog.optional[key])) != 1]
        self._fixed = {
            key: catalog.optional[key][0] for key in catalog.coordinates if key not in self._coordinates
        }
        self._rows = {key: row for row, key in enumerate(catalog.keys(self._coordinates))}
        self._refused: dict[str, dict[str, None]] = {}
        self._used = False

    def replacement(self, name: str, columns: Mapping[str, Any], value: T) -> T | None:
        """Return the reference's value in place of `value`, or None if it has none that fits."""
        tensor = tensor_of(value)
        if isinstance(tensor, Undecodable) or not tensor.dtype.numeric:
            return None
        if is_torch_tensor(value) and not _is_dense(value):
            self.refuse(name, "they are sparse or quantised")
            return None
        array = self.array(name, columns, tensor.dtype, tensor.shape)
        return None if array is None else cast(T, like(value, array))

    def array(self, name: str, columns: Mapping[str, Any], dtype: DType, shape: Shape) -> Array | None:
        """Return it as a new numpy array of this type and shape. `columns` has the tensor's coordinates."""
        if (row := self._row(name, columns)) is None:
            return None
        source = self._reference.tensor(row)
        if isinstance(source, Undecodable) or not source.dtype.numeric:
            self.refuse(name, "the reference's values cannot be read")
            return None
        if [size for size in source.shape if size != 1] != [size for size in shape if size != 1]:
            self.refuse(name, "the reference has another shape")
            return None
        if source.dtype.kind != dtype.kind and (source.dtype.inexact or dtype.inexact):
            self.refuse(name, "the reference has another kind of type")
            return None
        with kernel_setting(self._kernel):
            stored = converted(source, dtype)
        if stored is None:
            self.refuse(name, "the reference's values are too large for their type")
            return None
        self._used = True
        return dtype.to_numpy(stored).reshape(shape)

    def tensor(self, name: str, columns: Mapping[str, Any]) -> Tensor | None:
        """Return the reference's tensor of this name and these coordinates, as it is."""
        row = self._row(name, columns)
        return None if row is None else self._reference.tensor(row)

    def _row(self, name: str, columns: Mapping[str, Any]) -> int | None:
        if any(columns.get(key) not in (None, only) for key, only in self._fixed.items()):
            return None
        coordinates = (NULL if columns.get(key) is None else columns[key] for key in self._coordinates)
        return self._rows.get((name, *coordinates) if self._coordinates else name)

    def refuse(self, name: str, reason: str) -> None:
        self._refused.setdefault(reason, {})[name] = None

    def warnings(self) -> Iterator[str]:
        for reason, names in self._refused.items():
            yield f"not replayed, since {reason}: {some_of(list(names))}"
        if not self._used and not self._refused:
            yield "nothing was replayed: the reference has no tensor of these names and steps"


def converted(source: Tensor, dtype: DType) -> Array | None:
    """Return a flat copy as this type stores it, or None if a value would overflow."""
    stored = np.empty(source.numel, dtype.storage)
    narrows = (
        dtype.kind == "float" and (dtype.bits <= 16 or dtype is FLOAT32) and dtype.bits <= source.dtype.bits
    )
    with reading():
        for start in range(0, source.numel, _PIECE):
            piece = source.read_flat(start, min(source.numel, start + _PIECE))
            if source.dtype is not dtype:
                values = source.dtype.decode(piece)
                fitting = _within_range(values, dtype) if narrows else values
                if fitting is None:
                    return None
                piece = dtype.encode(fitting)
            stored[start : start + _PIECE] = piece
    return stored


def _within_range(values: Array, dtype: DType) -> Array | None:
    """A mask of float32's lowest value becomes the narrower type's lowest value, not an infinity."""
    largest = largest_value(dtype)
    if -largest <= float(values.min()) and float(values.max()) <= largest:
        return values
    wide = values.astype(np.float64)
    is_mask = np.isfinite(wide) & (wide <= _MASK_FILL)
    if (np.isfinite(wide) & ~is_mask & (np.abs(wide) > largest)).any():
        return None
    return np.where(is_mask, np.maximum(wide, -largest), wide)


def _is_dense(tensor: Any) -> bool:
    return tensor.layout == sys.modules["torch"].strided and not tensor.is_quantized


def like(value: Any, array: Array) -> Any:
    """Return the values of `array` in the library, the layout and the device of `value`."""
    if is_torch_tensor(value):
        return _like_torch(value, array)
    if is_mlx_array(value):
        return mlx_array(array)
    if isinstance(value, np.ndarray):
        copy = np.empty_like(value)
        copy[...] = array
        return copy
    if isinstance(value, np.generic):
        return array[()]
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__().asarray(array, device=getattr(value, "device", None))
    return array.tolist() if isinstance(value, bool | int | float | complex | list | tuple) else array


def _like_torch(value: Any, array: Array) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array.reshape(-1).view(np.uint8)).view(value.dtype) if array.size else value
    tensor = tensor.reshape(value.shape)
    if value.is_cpu and value.is_contiguous() and not value.requires_grad:
        return tensor
    copy = value.clone()  # It keeps the strides and the device, and gradients flow through it.
    copy.data.copy_(tensor)
    return copy
