"""These Python objects stand for snapshots and tensors, and read values only when asked."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from tensorql.core.boxes import SLAB, Shape, tile_shape, tiles
from tensorql.core.catalog import pins_text
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.core.units import counted
from tensorql.io.local_file import reading
from tensorql.jit.policy import kernel_setting
from tensorql.names.hints import name_hints
from tensorql.views.operations.derived import moving_axis
from tensorql.views.operations.slice import sliced


class _UnknownTensor(TensorQLError, KeyError):
    """It is a `KeyError` too, as a mapping's must be."""


class LazySnapshot(Mapping[str, "LazyTensor"]):
    """A lazy snapshot holds tensors by name, in default order."""

    def __init__(self, snapshot: Snapshot, kernel: str = "auto") -> None:
        self._snapshot = snapshot.take(snapshot.catalog.default_order).derived_from([snapshot], "in order")
        self._kernel = kernel
        self._rows: dict[str, list[int]] = {}
        for row, name in enumerate(self._snapshot.catalog.name.tolist()):
            self._rows.setdefault(name, []).append(row)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __getitem__(self, name: str) -> LazyTensor:
        catalog = self._snapshot.catalog
        if name not in self._rows:
            raise _UnknownTensor(f"there is no tensor {name!r}", hints=name_hints(str(name), catalog))
        rows = self._rows[name]
        if len(rows) > 1:
            first = catalog.coordinates_at(rows[0])
            varying = [key for key in first if len(set(catalog.optional[key][rows].tolist())) > 1]
            pins = pins_text({key: first[key] for key in varying}) or "step=0"
            hint = f'pin the coordinates, as in db["NAME[{pins}]"]'
            raise TensorQLError(f"{len(rows):,} tensors are named '{name}'", hints=[hint])
        return LazyTensor(self._snapshot, rows[0], self._kernel)

    def __repr__(self) -> str:
        return f"<snapshot of {counted(len(self._snapshot.catalog), 'tensor')}>"


class LazyTensor:
    """Subscripts work as numpy's basic ones do, read only their slice, and return numpy values."""

    def __init__(self, snapshot: Snapshot, row: int, kernel: str) -> None:
        self._kernel = kernel
        self._catalog = snapshot.catalog.take(np.array([row]))
        self._tensor = snapshot.tensor_at(row)
        self._tensorql_inputs = snapshot.inputs
        """A copy of the tensor is then no more widely readable than the files that it comes from."""

    @property
    def name(self) -> str:
        return str(self._catalog.name[0])

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._tensor.numel

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype.numpy

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: object) -> Any:
        parts = tuple(map(_subscript, key if isinstance(key, tuple) else (key,)))
        values = self._read(sliced(self._tensor, parts))
        return values if ... in parts else values[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy tensor has no array to share; its values must be read")
        return np.asarray(self._read(self._tensor), dtype)

    def to_dask(self) -> Any:
        """Return a `dask.array.Array` whose chunks are read on demand."""
        from dask.array import from_array

        chunks = _tile(self._tensor)
        meta = np.empty((0,) * self.ndim, self.dtype)
        return from_array(self, chunks, name=False, asarray=True, fancy=False, meta=meta)

    def __repr__(self) -> str:
        return f"<tensor {self._catalog.label(0)!r}: {self._tensor.dtype} {list(self.shape)}>"

    def _read(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Undecodable):
            raise TensorQLError(f"the values of '{self.name}' cannot be read: {tensor.problem}")
        stored = np.empty(tensor.shape, tensor.dtype.storage)
        with kernel_setting(self._kernel), reading():
            for box in tiles(tensor.shape, _tile(tensor)):
                stored[box] = tensor.read(box)
        return tensor.dtype.to_numpy(stored)


def _tile(tensor: Tensor) -> Shape:
    return tile_shape(tensor.shape, SLAB, [moving_axis(tensor)] if tensor.shape else [])


def _subscript(part: Any) -> int | slice | EllipsisType:
    try:
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        if not isinstance(part, bool):
            return part if part is ... else operator.index(part)
    except TypeError:
        pass
    hint = "for other indexing, slice first or call np.asarray"
    raise TensorQLError("a lazy tensor takes integers, slices and ... as subscripts", hints=[hint])
