"""`show` lists the snapshots, metrics, formats or settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.answer.answer import Answer, Table
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.records import dataclass
from tensorql.execution.executors.budget import default_workers
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.formats.registry import formats
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import PlanNode
from tensorql.planner.settings import SETTINGS


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    assert statement.target is not None
    topic = values.text(statement.target).lower()
    topic = "snapshots" if topic == "tables" else topic
    if topic not in TOPICS:
        hints = did_you_mean(topic, TOPICS) or [f"show {', '.join(TOPICS)}"]
        if topic in binder.lets or topic in binder.store:
            hints = [f"try: from {unparse_source(statement.target)}"]
        raise TensorQLError(f"cannot show '{topic}'", statement.target.span, hints)
    return LogicalShow(topic)


@dataclass(frozen=True, eq=False)
class LogicalShow(Command):
    topic: str

    @property
    def has_effect(self) -> bool:
        return False

    def describe(self) -> str:
        return f"Show {self.topic}"

    def run(self, session: Session) -> Answer:
        return Answer("show", TOPICS[self.topic](session))


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    return {column: [row[at] for row in rows] for at, column in enumerate(columns)}


def _snapshots(session: Session) -> Table:
    table = session.store.describe()
    for name, let in sorted(session.lets.items()):
        known = {"name": name, "source": f"let {let.node.span.text if let.node.span else ''}"}
        for column, items in table.items():
            items.append(known.get(column))
    return table


def _metrics(session: Session) -> Table:
    rows = [
        (
            f"{name}({', '.join(metric.arguments)})" if metric.arguments else name,
            statement,
            metric.description,
        )
        for statement, metrics in (("diff", DIFF_METRICS), ("stats", STATS_METRICS))
        for name, metric in metrics.items()
    ]
    return _table(("name", "statement", "description"), rows)


def _formats(session: Session) -> Table:
    rows = [(known.name, known.extra, known.description) for known in formats()]
    return _table(("name", "extra", "description"), rows)


def _settings(session: Session) -> Table:
    current = session.settings | {"workers": session.settings["workers"] or default_workers()}
    rows = [(key, current[key], setting.description) for key, setting in SETTINGS.items()]
    return _table(
        ("name", "value", "description"),
        [*rows, ("store", str(session.store.location), "fixed when connecting")],
    )


TOPICS: dict[str, Callable[[Session], Table]] = {
    "snapshots": _snapshots,
    "metrics": _metrics,
    "formats": _formats,
    "settings": _settings,
}
