"""`let`, `set` and `show`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.core.answer import Answer, Table
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.units import counted
from tensorql.execution.budget import default_workers
from tensorql.formats.registry import formats
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.planner.binder import MAX_LET_DEPTH, Context, Let, Session
from tensorql.planner.settings import SETTINGS
from tensorql.statements.prepared import Prepared


def prepare_let(statement: n.Statement, context: Context) -> Prepared:
    assert statement.target is not None
    state, node, name = (
        context.state,
        statement.snapshots[0],
        values.text(statement.target, "a snapshot's name"),
    )
    n_tensors = len(context.snapshot(node).catalog)
    spoken = {part.name for part in n.walk(node) if isinstance(part, n.Name)}
    spoken |= {part.value for part in n.walk(node) if isinstance(part, n.Literal)}
    spoken |= {value for value in context.parameters.values() if isinstance(value, str)}
    seen = {key: let for key, let in state.lets.items() if key in spoken}
    depth = 1 + max((let.depth for let in seen.values()), default=0)
    if depth > MAX_LET_DEPTH:
        raise TensorQLError(f"this builds on more than {MAX_LET_DEPTH} other names, which is the limit")
    if name in state.store:
        context.warnings.append(f"'{name}' now means this, not the stored snapshot of that name")

    def run() -> Answer:
        state.lets[name] = Let(node, dict(context.parameters), seen, depth)
        return Answer("let", message=f"{name} names {counted(n_tensors, 'tensor')}")

    return Prepared(run, has_effect=True)


def prepare_set(statement: n.Statement, context: Context) -> Prepared:
    assert statement.target is not None and statement.value is not None
    key = values.text(statement.target).lower()
    if key not in SETTINGS:
        hints = did_you_mean(key, SETTINGS) or [f"the settings are {', '.join(SETTINGS)}"]
        raise TensorQLError(f"unknown setting '{key}'", statement.target.span, hints)
    with located(statement.value.span):
        value = SETTINGS[key].read(statement.value)

    def run() -> Answer:
        context.state.change(key, value)
        return Answer("set", message=f"{key} = {'null' if value is None else str(value).lower()}")

    return Prepared(run, has_effect=True)


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    return {column: [row[at] for row in rows] for at, column in enumerate(columns)}


def _snapshots(state: Session) -> Table:
    table = state.store.describe()
    for name, let in sorted(state.lets.items()):
        known = {"name": name, "source": f"let {let.node.span.text if let.node.span else ''}"}
        for column, items in table.items():
            items.append(known.get(column))
    return table


def _metrics(state: Session) -> Table:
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


def _formats(state: Session) -> Table:
    return _table(("name", "extra", "description"), [(f.name, f.extra, f.description) for f in formats()])


def _settings(state: Session) -> Table:
    current = state.settings | {"workers": state.settings["workers"] or default_workers()}
    rows = [(key, current[key], setting.description) for key, setting in SETTINGS.items()]
    return _table(
        ("name", "value", "description"),
        [*rows, ("store", str(state.store.location), "fixed when connecting")],
    )


TOPICS: dict[str, Callable[[Session], Table]] = {
    "snapshots": _snapshots,
    "metrics": _metrics,
    "formats": _formats,
    "settings": _settings,
}


def prepare_show(statement: n.Statement, context: Context) -> Prepared:
    assert statement.target is not None
    topic = values.text(statement.target).lower()
    if topic not in TOPICS:
        hints = did_you_mean(topic, TOPICS) or [f"show {', '.join(TOPICS)}"]
        raise TensorQLError(f"cannot show '{topic}'", statement.target.span, hints)
    return Prepared(lambda: Answer("show", TOPICS[topic](context.state)))
