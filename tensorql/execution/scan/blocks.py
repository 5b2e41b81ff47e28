"""Scan tensors in flat blocks, and skip those that the store already knows enough about."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import KnownBlocks
from tensorql.aggregations.batch import Layout, Segments, SideName
from tensorql.core.boxes import BLOCK, batches
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import BlockRecords
from tensorql.core.task import check_cancelled
from tensorql.execution.scan.reduction import Reduction, Wanted
from tensorql.execution.scan.task import Accumulator, ScanResult, ScanSpec, ScanTask
from tensorql.io.block_reader import BATCH_BYTES, BlockReader, Blocks, batch_elements
from tensorql.jit.policy import CompilerError
from tensorql.planner.request import AggregateCall


@dataclass(frozen=True)
class _Route:
    blocks: Blocks
    records: dict[SideName, BlockRecords | None]
    from_records: list[AggregateCall]
    """These calls look at one stored side, and so need no values at all."""
    skipped: Array
    """`skipped` flags the blocks that are the same on both sides, and are not read."""
    sides: list[SideName]
    """`sides` holds the sides to read."""


@dataclass(eq=False)
class BlockScan(ScanTask):
    """A `BlockScan` reads spans of tensors. A span starts on a block boundary."""

    spec: ScanSpec
    readers: dict[SideName, BlockReader]
    ids: Array
    starts: Array
    stops: Array
    planes: Array

    def __post_init__(self) -> None:
        readers = self.readers.values()
        self.nbytes = int((self.stops - self.starts).sum()) * sum(reader.dtype.itemsize for reader in readers)
        buffers = 0
        for reader in readers:
            n_copies = 3 if reader.tensors else 1
            buffers += n_copies * reader.read_elements * reader.dtype.itemsize
        batches = 2 * BATCH_BYTES if self.spec.compiled else 0
        self.memory = self.spec.scratch + buffers + batches

    def bytes_to_read(self) -> int:
        return self._bytes(self._route())

    def _bytes(self, route: _Route) -> int:
        elements = int(route.blocks.count[~route.skipped].sum())
        return elements * sum(self.readers[side].dtype.itemsize for side in route.sides)

    def _route(self) -> _Route:
        blocks = Blocks.of_spans(self.starts, self.stops)
        records = {side: reader.records(blocks) for side, reader in self.readers.items()}
        dtypes = {reader.dtype for reader in self.readers.values()}

        def can_skip(call: AggregateCall, side: SideName) -> bool:
            if not self.spec.skips_by_digest or not records[side]:
                return False
            return call.aggregation.has_shortcut(self.readers[side].dtype)

        from_records: list[AggregateCall] = []
        rest: list[AggregateCall] = []
        for call in self.spec.calls:
            side = call.aggregation.only_side
            (from_records if side and can_skip(call, side) else rest).append(call)
        looked_at = {call.aggregation.only_side for call in rest}
        sides = [side for side in self.readers if side in looked_at or None in looked_at]
        skipped = np.zeros(len(blocks.span), bool)
        ref = records.get("ref")
        act = records.get("act")
        are_comparable = len(dtypes) == 1 and looked_at <= {None}
        if ref and act and are_comparable and all(can_skip(call, "ref") for call in rest):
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
            wanted = [(call, own) for call, own in accumulators.items() if call not in route.from_records]
            with np.errstate(all="ignore"):
                self._read(route, wanted)
        states = [accumulator.to_merge_later() for accumulator in accumulators.values()]
        return ScanResult(states, self._bytes(route))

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
    """Read the blocks into the accumulators. Those of a stored side are checked against their `digests`."""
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
    # A program is compiled before it runs, so nothing has been reduced if that fails.
    with suppress(CompilerError):
        from tensorql.execution.scan.file_program import reduce_files  # It loads LLVM.

        return reduce_files(reduction, readers, blocks)
    return False


def _position(segments: Segments, shifts: Array, elements: Array) -> Array:
    return elements + (shifts if len(shifts) == 1 else shifts[segments.containing(elements)])
