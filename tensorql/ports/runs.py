"""The runs of one `locate`: recording them, and comparing two of them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.capture.writer import Writer
from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session
from tensorql.expr.join import pair
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.ports.side import Arguments, Side


@dataclass
class Runs:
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
        side: Side,
        replay: Snapshot | None = None,
        keeps: Callable[[str], bool] | None = None,
        partners: Collection[str] = (),
    ) -> Snapshot:
        name = self.names[role] = f"locate_{role}"
        keeps = None if self.kept else keeps
        options = {
            "replay": replay,
            "keeps": keeps,
            "partners": partners,
            "source": f"a run of locate: {role}",
        }
        with Writer(self.state, name, replace=True, **options) as writer:  # type: ignore[arg-type]
            side.run(writer, self.arguments)
        return self.state.store.open(name)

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
