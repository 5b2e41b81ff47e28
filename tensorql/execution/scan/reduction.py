"""Feed batches to the aggregations of a task: to their kernels where they have one, else to numpy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tensorql.aggregations.batch import Batch, Layout
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.execution.scan.task import Accumulator
from tensorql.jit.policy import CompilerError, decodable
from tensorql.planner.request import AggregateCall

Wanted = tuple[AggregateCall, Accumulator]


class Reduction:
    """A reduction runs over one layout.

    The kernels' states reach the accumulators at `finish`, whatever the batches.
    """

    def __init__(self, layout: Layout, wanted: Sequence[Wanted], compiled: bool) -> None:
        self.layout = layout
        compiled = compiled and decodable(layout.ref) and decodable(layout.act)
        self.kernels: list[tuple[Wanted, KernelCall]] = []
        self.without_kernel: list[Wanted] = []
        for call, accumulator in wanted:
            own = layout if call.rules == layout.rules else replace(layout, rules=call.rules)
            usable = compiled and (layout.in_runs or not call.aggregation.NEEDS_RUNS)
            kernel = None
            if usable:
                with suppress(CompilerError):
                    kernel = call.aggregation.kernel(own)
            if kernel:
                self.kernels.append(((call, accumulator), kernel))
            else:
                self.without_kernel.append((call, accumulator))

    def add(self, batch: Batch, first: int = 0, kernels_done: int = 0) -> None:
        """`batch` holds the layout's segments from `first` on. A program may have run some kernels."""
        refusals = [
            kernel.run(batch, first, at < kernels_done) for at, (_, kernel) in enumerate(self.kernels)
        ]
        if not self.without_kernel and not any(refusals):
            return
        for part in batch.parts():
            stop = first + len(part.ids)
            takers = list(self.without_kernel)
            for wanted, kernel in self.kernels:
                refused = kernel.refused[first:stop]
                if refused.all():
                    takers.append(wanted)
                elif refused.any():
                    segments = part.segments
                    _reduce(part.within(segments.starts[refused], segments.lengths[refused]), [wanted])
            _reduce(part, takers)
            first = stop

    def finish(self) -> None:
        for (call, accumulator), kernel in self.kernels:
            accumulator.add(call.aggregation.from_kernel(kernel))


def _reduce(batch: Batch, wanted: Sequence[Wanted]) -> None:
    for call, accumulator in wanted:
        if call.rules != batch.rules and call.aggregation.only_side is None:
            batch = replace(batch, rules=call.rules)
        accumulator.add(call.aggregation.reduce(batch))
