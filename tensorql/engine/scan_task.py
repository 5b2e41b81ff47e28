"""What every scan task shares: the measures to take, and the partials that come back."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensorql.boxes import BLOCK
from tensorql.engine.runner import Task
from tensorql.metrics.piece import SIDES, STRICT, Piece, Rules, SideName
from tensorql.metrics.reducer import Partials, Reducer
from tensorql.metrics.summary import OneSided
from tensorql.units import MIB

NUMPY_SCRATCH = 24 * MIB
"""The temporaries of the numpy path for one block. The numba path falls back on it too."""

_FOLD = 64
_FEW = 128


@dataclass(frozen=True)
class Measure:
    reducer: Reducer
    rules: Rules = STRICT

    @staticmethod
    def of(reducer: Reducer, rules: Rules) -> Measure:
        return Measure(reducer, STRICT if reducer.only_side else rules)

    def on_side(self, side: SideName) -> Measure:
        """A statistic, taken of that side. A measure of a pair stays as it is."""
        return Measure(replace(self.reducer, side=side)) if isinstance(self.reducer, OneSided) else self


@dataclass(frozen=True)
class Method:
    measures: tuple[Measure, ...]
    compiled: bool
    shortcuts: bool

    @property
    def sides(self) -> tuple[SideName, ...]:
        looked_at = {measure.reducer.only_side for measure in self.measures}
        return tuple(side for side in SIDES if looked_at & {side, None})


@dataclass(frozen=True)
class Scanned:
    partials: list[Partials]
    """In the order of the measures."""
    bytes_read: int


class Accumulator:
    """Merges partials as a tree whose shape depends on their number alone, so memory stays small."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self.levels: list[list[Partials]] = [[]]

    def add(self, partials: Partials) -> None:
        self.levels[0].append(partials)
        depth = 0
        while len(self.levels[depth]) == _FOLD:
            if depth + 1 == len(self.levels):
                self.levels.append([])
            self.levels[depth + 1].append(self.reducer.merge(self.levels[depth]))
            self.levels[depth] = []
            depth += 1

    @property
    def _parts(self) -> list[Partials]:
        return [partials for level in reversed(self.levels) for partials in level]

    def result(self) -> Partials:
        return self.reducer.merge(self._parts)

    def to_merge_later(self) -> Partials:
        """A merge costs as much for a few rows as for thousands, so a task leaves a few to its caller."""
        parts = self._parts
        return Partials.joined(parts) if 0 < sum(len(part.ids) for part in parts) <= _FEW else self.result()


def reduce_piece(piece: Piece, wanted: Iterable[tuple[Measure, Accumulator]]) -> None:
    if piece.segments.size <= BLOCK:
        for measure, accumulator in wanted:
            if measure.rules != piece.rules and measure.reducer.only_side is None:
                piece = replace(piece, rules=measure.rules)
            accumulator.add(measure.reducer.reduce(piece))
        return
    left = []
    for measure, accumulator in wanted:
        if (partials := measure.reducer.reduce_compiled(piece)) is None:
            left.append((measure, accumulator))
        else:
            accumulator.add(partials)
    for part in piece.parts() if left else ():
        reduce_piece(part, left)


class ScanTask(Task[Scanned]):
    method: Method
    writes = False

    @abstractmethod
    def bytes_to_read(self) -> int:
        """What `run` will read, found without reading values."""
