"""Scan tensors in N-dimensional tiles: for masks, `per axis`, and sides in different memory orders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from tensorql.aggregations.batch import Layout, Segments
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
from tensorql.core.records import dataclass
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor, flattened
from tensorql.execution.scan.blocks import reduce_blocks
from tensorql.execution.scan.reduction import Reduction, Wanted
from tensorql.execution.scan.task import Accumulator, ScanResult, ScanSpec, ScanTask
from tensorql.io.block_reader import BlockReader, Blocks, batch_elements, slab_elements
from tensorql.jit.policy import CompilerError
from tensorql.planner.slices import Mask

_COPIES_PER_TILE = 2
_LEAST_RUN = 64
_MOST_SEGMENTS = 1 << 14


def plane_of(shape: Shape) -> Shape:
    return (1, 1, *shape)[-2:]


@dataclass(frozen=True)
class TileSpan:
    """A `TileSpan` is some tiles of one tensor, or of a pair with one shape."""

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
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        if others and axes & set(self.axes):  # Else each tile would hold few elements of very many ids.
            axes.add(max(others, key=self.shape.__getitem__))
        return [] if axes == {len(self.shape) - 1} else sorted(axes)

    @property
    def tile(self) -> Shape:
        return tile_shape(
            self.shape, min(slab_elements(tensor.dtype) for tensor in self.tensors), self.fast_axes
        )

    def split(self, elements: int) -> Iterator[TileSpan]:
        n_tiles = prod(grid_shape(self.shape, self.tile))
        step = max(1, elements // prod(self.tile))
        starts = range(0, n_tiles, step)
        return (replace(self, numbers=range(start, min(start + step, n_tiles))) for start in starts)

    def boxes(self) -> list[Box]:
        return [tile_at(self.shape, self.tile, number) for number in self.numbers]

    def reduce(self, wanted: list[Wanted], spec: ScanSpec) -> None:
        per_id = prod(self.shape[len(self.axes) :])
        in_order = not self.mask and not self.fast_axes and self._order == sorted(self._order)
        if spec.compiled and in_order and per_id >= _LEAST_RUN:
            self._reduce_in_order(wanted, spec, per_id)
        else:
            self.reduce_tiles(self.boxes(), wanted, spec.compiled)

    def _reduce_in_order(self, wanted: list[Wanted], spec: ScanSpec, per_id: int) -> None:
        """Along leading axes, the tiles are one flat range, and each id's elements a part of it."""
        boxes = self.boxes()
        strides = c_strides(self.shape)
        start = sum(part.start * stride for part, stride in zip(boxes[0], strides))
        stop = start + sum(prod(box_shape(box)) for box in boxes)
        edges = np.arange(start // per_id * per_id, stop + per_id, per_id).clip(start, stop)
        blocks = Blocks.of_spans(edges[:-1], edges[1:])
        blocks = replace(blocks, span=np.zeros_like(blocks.span))
        readers = {side: BlockReader.behind([tensor]) for side, tensor in zip(spec.sides, self.tensors)}
        planes = np.broadcast_to(plane_of(self.shape), (len(blocks.span), 2))
        reduce_blocks(readers, blocks, self.first_id + blocks.position // per_id, planes, wanted, True)

    def reduce_tiles(self, boxes: Iterable[Box], wanted: list[Wanted], compiled: bool) -> None:
        flatten = _flattened_by_kernel if compiled else flattened
        for box in boxes:
            arrays = [tensor.read(box) for tensor in self.tensors]
            excluded = self.mask.excluded(box) if self.mask else None
            for inner in tiles(box_shape(box), self._inner_tile(box_shape(box), compiled)):
                check_cancelled()
                values = [flatten(np.transpose(array[inner], self._order)) for array in arrays]
                masked = None
                if excluded is not None and excluded[inner].any():
                    masked = flatten(np.transpose(excluded[inner], self._order))
                corner = [outer.start + part.start for outer, part in zip(box, inner)]
                for layout, takers in self._layouts(corner, box_shape(inner), masked is not None, wanted):
                    reduction = Reduction(layout, takers, compiled)
                    reduction.add(layout.batch(0, len(layout.ids), values, masked))
                    reduction.finish()
            del arrays

    @property
    def _order(self) -> list[int]:
        """Return the axes in a batch's order, so that each id's elements lie together."""
        return [*self.axes, *(axis for axis in range(len(self.shape)) if axis not in self.axes)]

    def _inner_tile(self, sizes: Shape, compiled: bool) -> Shape:
        if compiled:
            elements = min(batch_elements(tensor.dtype) for tensor in self.tensors)
            tile = tile_shape(sizes, elements, self.fast_axes)
            if prod(tile[axis] for axis in self.axes) <= _MOST_SEGMENTS:
                return tile
        return tile_shape(sizes, BLOCK, self.fast_axes)

    def _layouts(
        self, corner: list[int], sizes: Shape, masked: bool, wanted: list[Wanted]
    ) -> Iterator[tuple[Layout, list[Wanted]]]:
        """Kernels that follow rows get segments of their own where the tile cuts across the tensor's."""
        per_id = prod(sizes[axis] for axis in self._order[len(self.axes) :])
        run = per_id
        if len(self.shape) - 1 not in self.axes:
            run = 1
            for axis in reversed(range(len(self.shape))):
                run *= 1 if axis in self.axes else sizes[axis]
                if axis in self.axes or sizes[axis] < self.shape[axis]:
                    break
        by_runs = []
        if _LEAST_RUN <= run < per_id:
            by_runs = [(call, accumulator) for call, accumulator in wanted if call.aggregation.NEEDS_RUNS]
        by_ids = [pair for pair in wanted if pair not in by_runs]
        for length, takers in ((per_id, by_ids), (run, by_runs)):
            if takers:
                layout = self._layout(corner, sizes, length)
                yield replace(layout, masked=masked, in_runs=length == run), takers

    def _layout(self, corner: list[int], sizes: Shape, length: int) -> Layout:
        """Return the tile at `corner` in segments of `length`, and of no more than a block."""
        corner = [corner[axis] for axis in self._order]
        sizes = tuple(sizes[axis] for axis in self._order)
        strides = c_strides(self.shape)
        id_strides = c_strides(tuple(self.shape[axis] for axis in self.axes))
        starts = np.add.outer(np.arange(0, prod(sizes), length), np.arange(0, length, BLOCK)).reshape(-1)
        ids = _locate(corner, sizes[: len(self.axes)], id_strides, starts // prod(sizes[len(self.axes) :]))
        plane = plane_of(self.shape) if len(self.shape) - 1 not in self.axes else (1, 0)
        return Layout(
            self.tensors[0].dtype,
            self.tensors[-1].dtype,
            Segments(starts, prod(sizes)),
            self.first_id + ids,
            np.broadcast_to(plane, (len(starts), 2)),
            partial(_locate, corner, sizes, tuple(strides[axis] for axis in self._order)),
        )


def _flattened_by_kernel(array: Array) -> Array:
    with suppress(CompilerError):
        from tensorql.jit.transpose import flattened_by_kernel  # It loads LLVM.

        return flattened_by_kernel(array)
    return flattened(array)


def _locate(corner: list[int], sizes: Shape, strides: Shape, elements: Array) -> Array:
    """Map C-order positions in a box to positions in what holds it."""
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
        self.memory = self.spec.scratch + _COPIES_PER_TILE * largest

    def bytes_to_read(self) -> int:
        return self.nbytes

    def run(self) -> ScanResult:
        wanted = [(call, Accumulator(call.aggregation)) for call in self.spec.calls]
        with np.errstate(all="ignore"):
            for span in self.spans:
                span.reduce(wanted, self.spec)
        return ScanResult([accumulator.root() for _, accumulator in wanted], self.nbytes)
