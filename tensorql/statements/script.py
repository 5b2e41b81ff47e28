"""The way through: parse a script, bind each statement, run it and finish its answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError, located
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.language.parser import parse
from tensorql.planner.binder import Context, Session
from tensorql.statements.explain import explained
from tensorql.statements.prepared import Prepared

# For each verb, the module of `tensorql.statements` that has `prepare_VERB` or `prepare`.
_MODULES = {
    "list": "listing",
    **dict.fromkeys(("stats", "diff"), "scanning"),
    **dict.fromkeys(("hist", "heatmap"), "drawing"),
    **dict.fromkeys(("let", "set", "show"), "admin"),
    **dict.fromkeys(("ingest", "drop", "verify", "vacuum"), "storing"),
    **{verb: verb for verb in ("why", "worst", "peek", "watch", "export")},
}
_SHARING_VERBS = ("stats", "diff", "watch")
_READING_VERBS = (*_SHARING_VERBS, "list", "why", "worst", "hist", "heatmap", "peek", "show")


@dataclass(frozen=True)
class Bound:
    statement: n.Statement
    context: Context
    prepared: Prepared
    label: str | None
    into: str | None
    seconds: float

    @property
    def has_effect(self) -> bool:
        return self.prepared.has_effect or self.into is not None

    def run(self) -> Answer:
        started = time.perf_counter()
        answer = self.prepared.run()
        answer.text = self.statement.span.text if self.statement.span else ""
        answer.label = self.label or answer.label
        answer.warnings = list(dict.fromkeys([*self.context.warnings, *answer.warnings]))
        answer.summary.setdefault("bytes_read", self.context.scanner.bytes_read)
        answer.summary["seconds"] = self.seconds + time.perf_counter() - started
        if self.into is not None:
            from tensorql.output.files import write_report

            write_report([answer], self.into)
            answer.written = self.into
        return answer

    def explain(self) -> Answer:
        return explained(self.prepared.price(), self.context.state.executor)


def statements_of(
    script: str, parameters: Mapping[str, object], origin: str | None = None
) -> list[n.Statement]:
    """Parsed whole and with every parameter found, so that a slip in the last line stops the first."""
    statements = [values.substitute(statement, parameters) for statement in parse(script, origin)]
    for node in (node for statement in statements for node in n.walk(statement)):
        if isinstance(node, n.Parameter):
            values.parameter_value(node, parameters)
    return statements


def bind(statement: n.Statement, script: Context) -> Bound:
    started, context = time.perf_counter(), replace(script, warnings=[])
    if isinstance(statement, n.Explain):
        return _bind_explain(statement, context)
    label, into = (
        values.text(node) if node else None for node in (statement.clauses.label, statement.clauses.into)
    )
    module = import_module(f"tensorql.statements.{_MODULES[statement.verb]}")
    prepare: Callable[[n.Statement, Context], Prepared] = (
        getattr(module, f"prepare_{statement.verb}", None) or module.prepare
    )
    prepared = prepare(statement, context)
    if into is not None:
        from tensorql.output.files import check_report_path

        with located(statement.clauses.written["into"]):
            check_report_path(into)
    return Bound(statement, context, prepared, label, into, time.perf_counter() - started)


def _bind_explain(statement: n.Explain, context: Context) -> Bound:
    inner = bind(statement.explained, context)

    def run() -> Answer:
        price = inner.prepared.price()
        return explained(price, context.state.executor, inner.run() if statement.analyze else None)

    prepared = Prepared(run, has_effect=statement.analyze and inner.has_effect)
    return Bound(statement, inner.context, prepared, None, None, inner.seconds)


def run_script(
    state: Session, statements: list[n.Statement], parameters: Mapping[str, object]
) -> Iterator[Answer]:
    """Each statement's answer, as it finishes."""
    state.cache.trim()
    script, ahead = Context(state, parameters), dict[int, Bound]()
    for number, statement in enumerate(statements):
        if statement.verb in _SHARING_VERBS and not ahead:
            ahead = _bind_ahead(statements, number, script)
        bound = ahead.pop(number, None) or bind(statement, script)
        if bound.prepared.has_effect and statement.verb != "let":
            script = Context(state, parameters)  # What is open may be out of date after this.
        elif not ahead:
            script = replace(script, announced=[])
        yield bound.run()


def _bind_ahead(statements: list[n.Statement], first: int, script: Context) -> dict[int, Bound]:
    """Bind the scans up to the next statement with an effect, so that the first can gather for them all."""
    ahead = {}
    for number, statement in enumerate(statements[first:], first):
        if statement.verb not in _READING_VERBS:
            break
        if statement.verb in _SHARING_VERBS:
            try:
                ahead[number] = bind(statement, script)
            except TensorQLError:
                break  # It is raised again in its turn, after the statements before it have run.
    for bound in ahead.values() if len(ahead) > 1 else ():
        if bound.prepared.announce:
            bound.prepared.announce()
    return ahead
