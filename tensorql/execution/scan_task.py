"""What every scan task shares: the calls to take, and the states that come back."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.task import Task
from tensorql.core.units import MIB
from tensorql.planner.request import AggregateCall

NUMPY_SCRATCH = 24 * MIB
"""The temporaries of the numpy path for one block. The kernels fall back on it too."""

FAN_IN = 64
"""How many states one merge takes."""

_FEW = 256


@dataclass(frozen=True)
class ScanSpec:
    calls: tuple[AggregateCall, ...]
    compiled: bool
    skips_by_digest: bool

    @property
    def sides(self) -> tuple[SideName, ...]:
        looked_at = {call.aggregation.only_side for call in self.calls}
        return tuple(side for side in SIDES if looked_at & {side, None})


@dataclass(frozen=True)
class ScanResult:
    states: list[AggregateState]
    """In the order of the calls."""
    bytes_read: int


class Accumulator:
    """Merges states as a tree whose shape depends on their number alone, so memory stays small."""

    def __init__(self, aggregation: Aggregation) -> None:
        self.aggregation = aggregation
        self.levels: list[list[AggregateState]] = [[]]

    def add(self, state: AggregateState) -> None:
        self.levels[0].append(state)
        depth = 0
        while len(self.levels[depth]) == FAN_IN:
            if depth + 1 == len(self.levels):
                self.levels.append([])
            self.levels[depth + 1].append(self.aggregation.merge(self.levels[depth]))
            self.levels[depth] = []
            depth += 1

    @property
    def _parts(self) -> list[AggregateState]:
        return [state for level in reversed(self.levels) for state in level]

    def result(self) -> AggregateState:
        return self.aggregation.merge(self._parts)

    def to_merge_later(self) -> AggregateState:
        """A merge costs as much for a few rows as for thousands, so a task leaves a few to its caller."""
        parts = self._parts
        return (
            AggregateState.joined(parts)
            if 0 < sum(len(part.ids) for part in parts) <= _FEW
            else self.result()
        )


class ScanTask(Task[ScanResult]):
    spec: ScanSpec
    writes = False

    @abstractmethod
    def bytes_to_read(self) -> int:
        """What `run` will read, found without reading values."""
