"""A stage cuts its rows into tasks.

Their boundaries depend on the tensors alone, never on workers or memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import prod

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.batch import Segments, SideName
from tensorql.core.boxes import BLOCK, Shape, batches
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import thread_bound
from tensorql.core.tensor import Tensor
from tensorql.execution.cache import CacheSlot
from tensorql.execution.scan.blocks import BlockScan
from tensorql.execution.scan.task import ScanSpec, ScanTask
from tensorql.execution.scan.tiles import TileScan, TileSpan, plane_of
from tensorql.io.block_reader import BlockReader
from tensorql.io.local_file import LocalFile
from tensorql.planner.request import Request

TASK_ELEMENTS = 128 * BLOCK
_IN_PLACE_FACTOR = 2  # Kernels get through local files so fast that setting up a task would take a tenth.
_LEAST_WEIGHT = 512  # However small a tensor is, its bookkeeping costs about as much as this many elements.
_LEAST_TILED_WEIGHT = BLOCK // 4


@dataclass(frozen=True, eq=False)
class Stage:
    """A `Stage` is one pass over some rows of a join."""

    request: Request
    rows: Array
    spec: ScanSpec
    slots: Sequence[CacheSlot]
    """`slots` says where the state of each call goes."""

    @property
    def is_stored(self) -> bool:
        return all(slot.entry.done[slot.rows(self.rows)].all() for slot in self.slots)

    def store(self, states: Sequence[AggregateState]) -> None:
        for slot, state in zip(self.slots, states):
            slot.entry.add(slot.rows(self.rows), AggregateState(slot.rows(state.ids), state.data))

    @property
    def _located(self) -> list[tuple[Snapshot, Array]]:
        """Return each side that is read, with the place in it of each row of the join."""
        return [self.request.join.side(side) for side in self.spec.sides]

    @property
    def nbytes(self) -> int:
        return sum(int(snapshot.catalog.nbytes[rows[self.rows]].sum()) for snapshot, rows in self._located)

    def tasks(self) -> Iterator[ScanTask]:
        snapshot, side_rows = self._located[0]
        rows = self.rows[snapshot.catalog.numel[side_rows[self.rows]] > 0]
        if on_device := self._on_device(rows):
            from tensorql.execution.scan.device import device_scans

            ids = self.request.first_ids[list(on_device)].tolist()
            yield from device_scans(list(zip(on_device.values(), ids)), self.spec)
            rows = rows[~np.isin(rows, list(on_device))]
        tiled = self._tiled(rows)
        yield from self._block_scans(rows[~tiled])
        if tiled.any():
            yield from self._tiled_scans(rows[tiled])

    def _on_device(self, rows: Array) -> dict[int, tuple[Tensor, ...]]:
        """Return the tensors of the rows that torch is to reduce."""
        if not (thread_bound or self.spec.kernel == "torch") or self.request.slices:
            return {}
        from tensorql.execution.scan.device import are_on_device, has_device_forms

        located = self._located
        for snapshot, side_rows in located:
            rows = rows[snapshot.extents.blob[side_rows[rows]] == NULL]
        pairs = {
            row: tuple(snapshot.tensor(int(side_rows[row])) for snapshot, side_rows in located)
            for row in (rows.tolist() if has_device_forms(self.spec) else ())
        }
        return {row: tensors for row, tensors in pairs.items() if are_on_device(tensors, self.spec)}

    def _tiled(self, rows: Array) -> Array:
        if any(call.aggregation.NEEDS_BLOCKS for call in self.spec.calls):
            return np.zeros(len(rows), bool)
        return needs_tiles(self.request, rows, self.spec.sides)

    def _span(self, row: int) -> TileSpan:
        slices = self.request.slices
        mask = slices.masks.get(row) if slices else None
        axes = slices.axes.get(row, ()) if slices else ()
        tensors = [snapshot.tensor(int(rows[row])) for snapshot, rows in self._located]
        # Masks and axes go by the reference's shape, also when only the actual is read.
        shape = self.request.join.catalog.shape[row] if mask or axes else tensors[0].shape
        from tensorql.views.operations.reshape import reshaped

        alike = tuple(tensor if tensor.shape == shape else reshaped(tensor, shape) for tensor in tensors)
        return TileSpan(alike, int(self.request.first_ids[row]), mask, axes)

    def _tiled_scans(self, rows: Array) -> Iterator[ScanTask]:
        from tensorql.execution.scan.columns import column_scans, is_by_columns

        held: list[TileSpan] = []
        weight = 0
        for whole in map(self._span, rows.tolist()):
            if is_by_columns(whole, self.spec):
                yield from column_scans(whole, self.spec, _IN_PLACE_FACTOR * TASK_ELEMENTS)
                continue
            for span in whole.split(TASK_ELEMENTS):
                held.append(span)
                weight += max(_LEAST_TILED_WEIGHT, len(span.numbers) * prod(span.tile))
                if weight >= TASK_ELEMENTS:
                    yield TileScan(self.spec, held)
                    held = []
                    weight = 0
        if held:
            yield TileScan(self.spec, held)

    def _block_scans(self, rows: Array) -> Iterator[BlockScan]:
        """Alike tensors go together, in the order in which the first side holds them."""
        located = [(snapshot, side_rows[rows]) for snapshot, side_rows in self._located]
        kinds = []
        for snapshot, own in located:
            kinds += [snapshot.catalog.dtype_code[own], BlockReader.route(snapshot, own)]
        first, own = located[0]
        order = np.lexsort([first.extents.offset[own], first.extents.blob[own], *kinds])
        for group in np.split(order, Segments.of_equal(*(key[order] for key in kinds)).starts[1:]):
            numel = first.catalog.numel[own[group]]
            in_place = all(_in_local_files(snapshot, theirs[group[:1]]) for snapshot, theirs in located)
            factor = _IN_PLACE_FACTOR if in_place and self.spec.compiled else 1
            size = factor * TASK_ELEMENTS
            weights = numel.clip(min=factor * _LEAST_WEIGHT)
            for low, high in pairwise(batches(weights.tolist(), size)):
                part = group[low:high]
                readers = {
                    side: BlockReader.of(snapshot, theirs[part])
                    for side, (snapshot, theirs) in zip(self.spec.sides, located)
                }
                planes = _planes(first.catalog.shape[own[part]].tolist())
                for start in range(0, int(numel[low]), size):
                    starts = np.full(len(part), start)
                    stops = numel[low:high].clip(max=start + size)
                    yield BlockScan(
                        self.spec, readers, self.request.first_ids[rows[part]], starts, stops, planes
                    )


def needs_tiles(request: Request, rows: Array, sides: Iterable[SideName]) -> Array:
    """Flag the rows that have a mask or axes, or a side whose last axis is not the fastest."""
    tiled = np.zeros(len(rows), bool)
    if slices := request.slices:
        tiled = np.isin(rows, [*slices.masks, *slices.axes])
    for snapshot, side_rows in map(request.join.side, sides):
        own = side_rows[rows]
        is_indirect = snapshot.extents.blob[own] == NULL
        is_large = snapshot.catalog.numel[own] > BLOCK
        for at in np.flatnonzero(is_indirect & is_large):
            tensor = snapshot.tensor(int(own[at]))
            tiled[at] |= tensor.fast_axis != len(tensor.shape) - 1
    return tiled


def _in_local_files(snapshot: Snapshot, rows: Array) -> bool:
    extents = snapshot.extents
    return all(at != NULL and isinstance(extents.blobs[at], LocalFile) for at in extents.blob[rows].tolist())


def _planes(shapes: list[Shape]) -> Array:
    numbers = {shape: number for number, shape in enumerate(set(shapes))}
    return np.array([plane_of(shape) for shape in numbers])[[numbers[shape] for shape in shapes]]
