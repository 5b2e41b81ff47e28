"""Feeds batches to the aggregations of a task: to their kernels where they have one, else to numpy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorql.aggregations.batch import Batch, Layout
from tensorql.aggregations.compiled import KernelCall, decodable
from tensorql.core.boxes import BLOCK
from tensorql.execution.scan_task import Accumulator
from tensorql.planner.request import AggregateCall

Wanted = tuple[AggregateCall, Accumulator]


class Reduction:
    """Over one layout. The kernels' states reach the accumulators at `finish`, whatever the batches."""

    def __init__(self, layout: Layout, wanted: Sequence[Wanted], compiled: bool) -> None:
        self.layout, self._compiled = layout, compiled and decodable(layout.ref) and decodable(layout.act)
        self.kernels: list[tuple[Wanted, KernelCall]] = []
        self.without_kernel: list[Wanted] = []
        for call, accumulator in wanted:
            own = layout if call.rules == layout.rules else replace(layout, rules=call.rules)
            usable = self._compiled and (layout.in_runs or not call.aggregation.NEEDS_RUNS)
            if usable and (kernel := call.aggregation.kernel(own)):
                self.kernels.append(((call, accumulator), kernel))
            else:
                self.without_kernel.append((call, accumulator))

    def add(self, batch: Batch, first: int = 0, kernels_done: int = 0) -> None:
        """`batch` holds the layout's segments from `first` on."""
        refusals = [kernel.run(batch, first) for _, kernel in self.kernels[kernels_done:]]
        left = [wanted for wanted in self.without_kernel if not self._reduce_whole(batch, *wanted)]
        if not left and not kernels_done and not any(refusals):
            return
        for part in batch.parts():
            stop, takers = first + len(part.ids), list(left)
            for wanted, kernel in self.kernels:
                refused = kernel.refused[first:stop]
                if refused.all():
                    takers.append(wanted)
                elif refused.any():
                    segments = part.segments
                    _reduce(part.within(segments.starts[refused], segments.lengths[refused]), [wanted])
            _reduce(part, takers)
            first = stop

    def _reduce_whole(self, batch: Batch, call: AggregateCall, accumulator: Accumulator) -> bool:
        if not self._compiled or batch.segments.size <= BLOCK:
            return False
        if (state := call.aggregation.reduce_compiled(batch)) is not None:
            accumulator.add(state)
        return state is not None

    def finish(self) -> None:
        for (call, accumulator), kernel in self.kernels:
            accumulator.add(call.aggregation.from_kernel(kernel))


def _reduce(batch: Batch, wanted: Sequence[Wanted]) -> None:
    for call, accumulator in wanted:
        if call.rules != batch.rules and call.aggregation.only_side is None:
            batch = replace(batch, rules=call.rules)
        accumulator.add(call.aggregation.reduce(batch))
