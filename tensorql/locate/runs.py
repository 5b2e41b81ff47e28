"""The runs of one `locate`: recording them, and comparing two of them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.capture.writer import Writer
from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session
from tensorql.jit.policy import compiles_job
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.relational.join import pair
from tensorql.runtimes.side import Arguments, ModelSide


@dataclass
class PortRuns:
    state: Session
    arguments: Arguments
    kept: bool
    """Whether the user will query the runs, which then hold every value."""
    names: dict[str, str] = field(default_factory=dict)
    """The snapshot of each role."""
    bytes_read: int = 0

    def record(
        self,
        role: str,
        side: ModelSide,
        replay: Snapshot | None = None,
        keeps: Callable[[str], bool] = lambda name: True,
        partners: Collection[str] = (),
    ) -> Snapshot:
        name = self.names[role] = f"locate_{role}"
        chosen, source = None if self.kept else keeps, f"a run of locate: {role}"
        writer = Writer(self.state, name, True, replay=replay, source=source, keeps=chosen, partners=partners)
        with writer:
            side.run(writer, self.arguments)
        trace = self.state.store.open(name)
        if not self.kept and compiles_job("auto", int(trace.catalog.numel.sum())):
            self.state.change("kernel", "compiled")  # More runs of this size will follow.
        equal = {row: found.equal_to for row, found in enumerate(writer._rows) if found.equal_to is not None}
        return _filled_in(trace, replay, equal) if replay and equal else trace

    def compare(
        self, ref: Snapshot, act: Snapshot, equal_nan: bool = True
    ) -> tuple[Comparison, AggregateResults]:
        """A NaN that the reference has too is not born in the port."""
        options = Options(equal_nan=equal_nan, shapes="squeeze")
        comparison, scanner = Comparison.bind(pair(ref, act), Clauses(), options, []), self.state.scanner()
        results = scanner.aggregate(comparison, [options.differences])
        self.bytes_read += scanner.bytes_read
        return comparison, results


def rows_where(trace: Snapshot, flags: Collection[bool]) -> Snapshot:
    return trace.take(np.flatnonzero(np.fromiter(flags, bool, len(flags)))).derived_from([trace], object())


def _filled_in(trace: Snapshot, source: Snapshot, source_rows: dict[int, int]) -> Snapshot:
    """`trace`, with the values of some rows taken from `source`."""
    rows, problems = np.arange(len(trace.catalog)), trace.catalog.column("problem").copy()
    rows[list(source_rows)] = len(rows) + np.array(list(source_rows.values()))
    problems[list(source_rows)] = None
    filled = Snapshot.concat([trace, source]).take(rows)
    return replace(filled, catalog=trace.catalog.with_columns(problem=problems), identity=trace.identity)
