"""Scans tensors in N-d tiles: for masks, `per axis`, and sides that lie in different memory orders."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from tensorql.aggregations.batch import Batch, Segments, Side
from tensorql.core.boxes import (
    BLOCK,
    Box,
    Shape,
    box_shape,
    c_strides,
    grid_shape,
    tile_at,
    tile_shape,
    tiles,
)
from tensorql.core.dtypes import Array
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor, flattened
from tensorql.execution.scan_task import (
    NUMPY_SCRATCH,
    Accumulator,
    ScanResult,
    ScanSpec,
    ScanTask,
    reduce_batch,
)
from tensorql.io.block_reader import slab_elements
from tensorql.planner.slices import Mask

_COPIES_PER_TILE = 2


def plane_of(shape: Shape) -> Shape:
    return (1, 1, *shape)[-2:]


@dataclass(frozen=True)
class TileSpan:
    """Some tiles of one tensor, or of a pair with one shape."""

    tensors: tuple[Tensor, ...]
    first_id: int
    mask: Mask | None
    axes: tuple[int, ...]
    numbers: range = range(0)

    @property
    def shape(self) -> Shape:
        return self.tensors[0].shape

    @property
    def fast_axes(self) -> list[int]:
        axes = {tensor.fast_axis for tensor in self.tensors}
        return [] if axes == {len(self.shape) - 1} else sorted(axes)

    @property
    def tile(self) -> Shape:
        return tile_shape(
            self.shape, min(slab_elements(tensor.dtype) for tensor in self.tensors), self.fast_axes
        )

    def split(self, elements: int) -> Iterator[TileSpan]:
        n_tiles, step = prod(grid_shape(self.shape, self.tile)), max(1, elements // prod(self.tile))
        return (replace(self, numbers=range(n, min(n + step, n_tiles))) for n in range(0, n_tiles, step))

    def boxes(self) -> list[Box]:
        return [tile_at(self.shape, self.tile, number) for number in self.numbers]

    def batches(self, compiled: bool) -> Iterator[Batch]:
        order = [*self.axes, *(axis for axis in range(len(self.shape)) if axis not in self.axes)]
        strides, id_strides = c_strides(self.shape), c_strides(tuple(self.shape[axis] for axis in self.axes))
        plane = plane_of(self.shape) if len(self.shape) - 1 not in self.axes else (1, 0)
        for box in self.boxes():
            arrays = [tensor.read(box) for tensor in self.tensors]
            excluded = self.mask.excluded(box) if self.mask else None
            for inner in tiles(box_shape(box), tile_shape(box_shape(box), BLOCK, self.fast_axes)):
                check_cancelled()
                corner = [box[axis].start + inner[axis].start for axis in order]
                sizes = tuple(inner[axis].stop - inner[axis].start for axis in order)
                n_segments = prod(sizes[: len(self.axes)])
                ids = _locate(corner, sizes[: len(self.axes)], id_strides, np.arange(n_segments))
                sides = [
                    Side(_flat(a, inner, order), tensor.dtype) for a, tensor in zip(arrays, self.tensors)
                ]
                yield Batch(
                    sides[0],
                    sides[-1],
                    Segments(np.arange(n_segments) * (prod(sizes) // n_segments), prod(sizes)),
                    self.first_id + ids,
                    np.broadcast_to(plane, (n_segments, 2)),
                    partial(_locate, corner, sizes, tuple(strides[axis] for axis in order)),
                    masked=None if excluded is None else _any_or_none(_flat(excluded, inner, order)),
                    compiled=compiled,
                )
            del arrays


def _flat(array: Array, inner: Box, order: list[int]) -> Array:
    return flattened(np.transpose(array[inner], order))


def _any_or_none(flags: Array) -> Array | None:
    return flags if flags.any() else None


def _locate(corner: list[int], sizes: Shape, strides: Shape, elements: Array) -> Array:
    """From C-order positions in a box to positions in what holds it."""
    found = np.full(len(elements), sum(at * stride for at, stride in zip(corner, strides)))
    for size, stride in zip(reversed(sizes), reversed(strides)):
        if size > 1:
            elements, index = np.divmod(elements, size)
            found += index * stride
    return found


@dataclass(eq=False)
class TileScan(ScanTask):
    spec: ScanSpec
    spans: list[TileSpan]

    def __post_init__(self) -> None:
        widths = [sum(tensor.dtype.itemsize for tensor in span.tensors) for span in self.spans]
        sizes = (sum(prod(box_shape(box)) for box in span.boxes()) for span in self.spans)
        self.nbytes = sum(size * width for size, width in zip(sizes, widths))
        largest = max(prod(span.tile) * width for span, width in zip(self.spans, widths))
        self.memory = NUMPY_SCRATCH + _COPIES_PER_TILE * largest

    def bytes_to_read(self) -> int:
        return self.nbytes

    def run(self) -> ScanResult:
        wanted = [(call, Accumulator(call.aggregation)) for call in self.spec.calls]
        with np.errstate(all="ignore"):
            for span in self.spans:
                for batch in span.batches(self.spec.compiled):
                    reduce_batch(batch, wanted)
        return ScanResult([accumulator.result() for _, accumulator in wanted], self.nbytes)
