"""Scans tensors in flat blocks, skipping those that the store already knows enough about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import KnownBlocks
from tensorql.aggregations.batch import Layout, Segments, SideName
from tensorql.core.boxes import BLOCK, batches
from tensorql.core.dtypes import Array
from tensorql.core.snapshot import BlockRecords
from tensorql.core.task import check_cancelled
from tensorql.execution.reduction import Reduction, Wanted
from tensorql.execution.scan_task import NUMPY_SCRATCH, Accumulator, ScanResult, ScanSpec, ScanTask
from tensorql.io.block_reader import BATCH_BYTES, BlockReader, Blocks, batch_elements
from tensorql.planner.request import AggregateCall


@dataclass(frozen=True)
class _Route:
    blocks: Blocks
    records: dict[SideName, BlockRecords | None]
    from_records: list[AggregateCall]
    """Calls of one stored side, which need no values at all."""
    skipped: Array
    """Blocks that are the same on both sides, and are not read."""
    sides: list[SideName]
    """The sides to read."""


@dataclass(eq=False)
class BlockScan(ScanTask):
    """Spans of tensors. A span starts on a block boundary."""

    spec: ScanSpec
    readers: dict[SideName, BlockReader]
    ids: Array
    starts: Array
    stops: Array
    planes: Array

    def __post_init__(self) -> None:
        readers = self.readers.values()
        self.nbytes = int((self.stops - self.starts).sum()) * sum(reader.dtype.itemsize for reader in readers)
        buffers = (o.read_elements * o.dtype.itemsize * (3 if o.tensors else 1) for o in readers)
        self.memory = NUMPY_SCRATCH + sum(buffers) + 2 * BATCH_BYTES * self.spec.compiled

    def bytes_to_read(self) -> int:
        return self._bytes(self._route())

    def _bytes(self, route: _Route) -> int:
        elements = int(route.blocks.count[~route.skipped].sum())
        return elements * sum(self.readers[side].dtype.itemsize for side in route.sides)

    def _route(self) -> _Route:
        blocks = Blocks.of_spans(self.starts, self.stops)
        records = {side: reader.records(blocks) for side, reader in self.readers.items()}
        dtypes = {reader.dtype for reader in self.readers.values()}

        def can_skip(call: AggregateCall, *sides: SideName) -> bool:
            known = self.spec.skips_by_digest and all(records[side] for side in sides)
            return known and call.aggregation.has_shortcut(self.readers[sides[0]].dtype)

        from_records = [m for m in self.spec.calls if (side := m.aggregation.only_side) and can_skip(m, side)]
        rest = [call for call in self.spec.calls if call not in from_records]
        sides = [side for side in self.readers if any(m.aggregation.only_side in (None, side) for m in rest)]
        skipped = np.zeros(len(blocks.span), bool)
        ref = records.get("ref")
        act = records.get("act")
        if (
            ref
            and act
            and len(dtypes) == 1
            and all(not m.aggregation.only_side and can_skip(m, "ref") for m in rest)
        ):
            finite = ref.summaries[:, summary.FIELDS.index("n_finite")] == blocks.count
            skipped = finite & (ref.digests == act.digests).all(axis=1)
        return _Route(blocks, records, from_records, skipped, sides)

    def run(self) -> ScanResult:
        route = self._route()
        accumulators = {call: Accumulator(call.aggregation) for call in self.spec.calls}
        for call, accumulator in accumulators.items():
            which = slice(None) if call in route.from_records else route.skipped
            if records := route.records[call.aggregation.only_side or "ref"]:
                ids = self.ids[route.blocks.span[which]]
                positions = route.blocks.position[which]
                if len(ids):
                    known = KnownBlocks(ids, positions, records.digests[which], records.summaries[which])
                    accumulator.add(call.aggregation.from_blocks(known))
        if route.sides and not route.skipped.all():
            with np.errstate(all="ignore"):
                self._read(
                    route, [item for item in accumulators.items() if item[0] not in route.from_records]
                )
        return ScanResult(
            [accumulator.to_merge_later() for accumulator in accumulators.values()], self._bytes(route)
        )

    def _read(self, route: _Route, wanted: list[Wanted]) -> None:
        blocks = route.blocks.take(~route.skipped)
        readers = {side: self.readers[side] for side in route.sides}
        digests = {side: own.digests[~route.skipped] for side, own in route.records.items() if own}
        ids = self.ids[blocks.span]
        planes = self.planes[blocks.span]
        reduce_blocks(readers, blocks, ids, planes, wanted, self.spec.compiled, digests)


def reduce_blocks(
    readers: Mapping[SideName, BlockReader],
    blocks: Blocks,
    ids: Array,
    planes: Array,
    wanted: list[Wanted],
    compiled: bool,
    digests: Mapping[SideName, Array] = {},
) -> None:
    """Reads the blocks into the accumulators. Those of a stored side are checked against their `digests`."""
    segments = Segments(np.cumsum(blocks.count) - blocks.count, int(blocks.count.sum()))
    position = partial(_position, segments, blocks.position - segments.starts)
    dtypes = [reader.dtype for reader in readers.values()]
    reduction = Reduction(Layout(dtypes[0], dtypes[-1], segments, ids, planes, position), wanted, compiled)
    if reduction.without_kernel or not _reduce_files(reduction, readers, blocks):
        bounds = batches(blocks.count.tolist(), min(map(batch_elements, dtypes)) if compiled else BLOCK)
        streams = [reader.read(blocks, bounds, digests.get(side)) for side, reader in readers.items()]
        for (first, stop), *arrays in zip(pairwise(bounds), *streams):
            check_cancelled()
            reduction.add(reduction.layout.batch(first, stop, arrays), first)
    reduction.finish()


def _reduce_files(reduction: Reduction, readers: Mapping[SideName, BlockReader], blocks: Blocks) -> bool:
    from tensorql.execution.file_program import reduce_files  # It loads LLVM.

    return reduce_files(reduction, readers, blocks)


def _position(segments: Segments, shifts: Array, elements: Array) -> Array:
    return elements + (shifts if len(shifts) == 1 else shifts[segments.containing(elements)])
