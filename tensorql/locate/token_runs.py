"""A side whose tokens lie in other shapes is fed, and comes back, as if it had made one plain pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from tensorql.capture.recorder import RANDOM_STREAM, SETTINGS, UNDEFINED_ROWS, Row
from tensorql.capture.replay import Replay, converted, like
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Undecodable
from tensorql.formats.live import tensor_of
from tensorql.locate.tape import Key, Plan, Tape, TapeRecorder
from tensorql.trace.tokens.axes import viewed_shape
from tensorql.trace.tokens.joined import scatter
from tensorql.trace.tokens.layout import TokenLayout

T = TypeVar("T")
Facts = dict[Key, dict[str, Any]]
_OF_ONE_LAYOUT = (RANDOM_STREAM, SETTINGS, UNDEFINED_ROWS)


@dataclass(frozen=True)
class TokenRuns:
    layout: TokenLayout
    results: Collection[str]
    """`results` stay as they are, since the real calls must agree in their shapes too."""

    def recorder(self, tape: Tape, plan: Plan) -> TapeRecorder:
        def shake(row: Row) -> Any:
            name = self.name_of(row.name, row.columns["step"])
            return plan.shake(replace(row, name=name, columns=row.columns | {"step": 0}))

        own = replace(plan, keeps=lambda name: plan.keeps(self.name_of(name, 0)), shake=shake)
        return TapeRecorder(tape, own, _TokenReplay(plan.feed, self) if plan.feed else None)

    def name_of(self, name: str, step: int) -> str:
        place = None if name in self.results else self.layout.passes.place(name, step)
        return place[1] if place else name

    def joined(self, tape: Tape, trace: Snapshot, facts: Facts) -> tuple[Snapshot, Facts]:
        """Each step is gathered once, since it is read many times."""
        one_pass, rows = self.layout.join(trace, self.results)
        tensors = map(one_pass.tensor, range(len(rows)))
        gathered = {
            row: tape.copy(each) for row, each in enumerate(tensors) if not isinstance(each, ByteTensor)
        }
        steps = trace.catalog.column("step").tolist()
        found: Facts = {}
        for name, row in zip(one_pass.catalog.name, rows):
            own = facts.get((trace.catalog.name[row], steps[row]), {})
            found[name, 0] = {fact: value for fact, value in own.items() if fact not in _OF_ONE_LAYOUT}
        return one_pass.with_tensors(gathered) if gathered else one_pass, found


class _TokenReplay(Replay):
    """Tokens that the other side lacks, such as padding, keep their own values."""

    def __init__(self, reference: Snapshot, runs: TokenRuns) -> None:
        super().__init__(reference, "auto")
        self._runs = runs

    def replacement(self, name: str, columns: Mapping[str, Any], value: T) -> T | None:
        layout = self._runs.layout
        place = None if name in self._runs.results else layout.passes.place(name, columns["step"])
        if place is None:
            return super().replacement(name, {}, value)
        number, own_name = place
        if (tokens := layout.tokens_of(own_name)) is None:
            return super().replacement(own_name, {}, value)
        source = self.tensor(own_name, {})
        own = tensor_of(value)
        if not source or isinstance(source, Undecodable) or isinstance(own, Undecodable):
            return None
        shape = viewed_shape(tokens.axes, own.shape, layout.passes.passes[number].shape)
        stretches = tokens.by_pass[layout.side].get(number)
        if not shape or not stretches or source.shape != tokens.shape or source.dtype.kind != own.dtype.kind:
            return None
        stored = converted(own, own.dtype)
        assert stored is not None
        for stretch, part in scatter(source, tokens.viewed, stretches):
            if (values := converted(part, own.dtype)) is None:
                return None
            columns_taken = slice(stretch.column, stretch.column + stretch.length)
            stored.reshape(shape)[stretch.row, :, columns_taken] = values.reshape(part.shape)
        return cast(T, like(value, own.dtype.to_numpy(stored).reshape(own.shape)))
