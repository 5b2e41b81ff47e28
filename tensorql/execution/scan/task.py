"""Every scan task takes some calls of aggregations, and gives back their states."""

from __future__ import annotations

from abc import abstractmethod

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.records import dataclass
from tensorql.core.task import Task
from tensorql.core.units import MIB
from tensorql.execution.scan.merge_tree import MergeTree
from tensorql.planner.request import AggregateCall

NUMPY_SCRATCH = 24 * MIB
"""The numpy path takes this much for the temporaries of one block. The kernels fall back on it too."""


_FEW = 256


@dataclass(frozen=True)
class ScanSpec:
    calls: tuple[AggregateCall, ...]
    compiled: bool
    skips_by_digest: bool
    kernel: str
    """`kernel` is the setting of that name."""

    @property
    def scratch(self) -> int:
        return NUMPY_SCRATCH + sum(call.aggregation.scratch for call in self.calls)

    @property
    def sides(self) -> tuple[SideName, ...]:
        looked_at = {call.aggregation.only_side for call in self.calls}
        return tuple(side for side in SIDES if looked_at & {side, None})


@dataclass(frozen=True)
class ScanResult:
    states: list[AggregateState]
    """The states are in the order of the calls."""
    bytes_read: int


def merge_results(spec: ScanSpec, *results: ScanResult) -> ScanResult:
    states = []
    for at, call in enumerate(spec.calls):
        states.append(call.aggregation.merge([result.states[at] for result in results]))
    return ScanResult(states, sum(result.bytes_read for result in results))


class Accumulator(MergeTree[AggregateState]):
    """An accumulator gathers the states of one aggregation within one task."""

    def __init__(self, aggregation: Aggregation) -> None:
        super().__init__(aggregation.merge, in_pairs=aggregation.scratch > 0)

    def to_merge_later(self) -> AggregateState:
        """A merge costs as much for a few rows as for thousands, so a task leaves a few to its caller."""
        parts = self.unmerged()
        n_rows = sum(len(part.ids) for part in parts)
        return AggregateState.joined(parts) if 0 < n_rows <= _FEW else self.root()


class ScanTask(Task[ScanResult]):
    spec: ScanSpec
    writes = False

    @abstractmethod
    def bytes_to_read(self) -> int:
        """Return what `run` will read, found without reading values."""
