"""The way through: parse, bind, optimise, lower and execute."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError, located
from tensorql.execution.operators import Command, execute
from tensorql.execution.physical import lower
from tensorql.execution.session import Session
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.language.parser import parse
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import LogicalPlan
from tensorql.planner.rules import optimize
from tensorql.statements.caveats import add_caveats
from tensorql.statements.explain import analyzed, explain

_READING_VERBS = ("list", "stats", "diff", "why", "worst", "hist", "heatmap", "peek", "watch", "show")


def run_script(
    session: Session, statements: Sequence[n.Statement], parameters: Mapping[str, object]
) -> Iterator[Answer]:
    """Each statement's answer, as it finishes."""
    session.cache.trim()
    binder, done, fresh = session.binder(parameters), 0, set[bytes]()
    while done < len(statements):
        plans = optimize(_bind_until_an_effect(statements, done, binder), session.settings)
        done += len(plans)
        session.cache.refresh_for_gates(plans, fresh)
        for plan in plans:
            if has_effect(plan) and plan.verb != "let":
                binder = session.binder(parameters)  # What is open may be out of date after this.
            yield _run(plan, session)


def run(plan: LogicalPlan, session: Session) -> Answer:
    """A statement that is no part of a script."""
    session.cache.refresh_for_gates([plan], set())
    return _run(plan, session)


def _run(plan: LogicalPlan, session: Session) -> Answer:
    started, scanner = time.perf_counter(), session.scanner()
    answer = (
        plan.root.run(session) if isinstance(plan.root, Command) else execute(lower(plan, scanner), scanner)
    )
    add_caveats(answer, plan)
    answer.text, answer.label = plan.text, plan.label or answer.label
    answer.warnings = list(dict.fromkeys([*plan.warnings, *answer.warnings]))
    answer.summary.setdefault("bytes_read", scanner.bytes_read)
    answer.summary["seconds"] = plan.seconds + time.perf_counter() - started
    if plan.into is not None:
        from tensorql.output.files import write_report

        write_report([answer], plan.into)
        answer.written = plan.into
    return answer


def statements_of(
    script: str, parameters: Mapping[str, object], origin: str | None = None
) -> list[n.Statement]:
    """Parsed whole and with every parameter found, so that a slip in the last line stops the first."""
    return [with_parameters(statement, parameters) for statement in parse(script, origin)]


def with_parameters(statement: n.Statement, parameters: Mapping[str, object]) -> n.Statement:
    statement = values.substitute(statement, parameters)
    for node in n.walk(statement):
        if isinstance(node, n.Parameter):
            values.parameter_value(node, parameters)
    return statement


def bind(statement: n.Statement, script: Binder) -> LogicalPlan:
    started, binder = time.perf_counter(), replace(script, warnings=[])
    text = statement.span.text if statement.span else ""
    if isinstance(statement, n.Explain):
        inner = bind(statement.explained, binder)
        root = LogicalExplain(inner, statement.analyze)
        return LogicalPlan(statement.verb, text, root, inner.warnings, seconds=inner.seconds)
    clauses = statement.clauses
    label, into = (values.text(node) if node else None for node in (clauses.label, clauses.into))
    root = import_module(f"tensorql.statements.{statement.verb}").bind(statement, binder)
    if into is not None:
        from tensorql.output.files import check_report_path

        with located(clauses.written["into"]):
            check_report_path(into)
    seconds = time.perf_counter() - started
    return LogicalPlan(statement.verb, text, root, binder.warnings, label, into, seconds)


def has_effect(plan: LogicalPlan) -> bool:
    return plan.into is not None or (isinstance(plan.root, Command) and plan.root.has_effect)


def _bind_until_an_effect(statements: Sequence[n.Statement], first: int, binder: Binder) -> list[LogicalPlan]:
    """One statement, or a run of those that only read: optimised together, they can share their scans."""
    plans = [bind(statements[first], binder)]
    for statement in statements[first + 1 :] if statements[first].verb in _READING_VERBS else []:
        if statement.verb not in _READING_VERBS:
            break
        try:
            plans.append(bind(statement, binder))
        except TensorQLError:
            break  # It is raised again in its turn, after the statements before it have run.
    return plans


@dataclass(frozen=True, eq=False)
class LogicalExplain(Command):
    plan: LogicalPlan
    analyze: bool

    @property
    def has_effect(self) -> bool:
        return self.analyze and has_effect(self.plan)

    def describe(self) -> str:
        return "Explain"

    def run(self, session: Session) -> Answer:
        (plan,) = optimize([self.plan], session.settings)
        explained = explain(plan, session)
        return analyzed(explained, run(plan, session)) if self.analyze else explained
