"""A script goes through five steps: parse, bind, optimise, lower and execute."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorql.answer.answer import Answer
from tensorql.answer.summary import AnswerSummary
from tensorql.core.errors import TensorQLError, located
from tensorql.core.records import dataclass
from tensorql.execution.operators import Command, execute_rows
from tensorql.execution.physical import lower
from tensorql.execution.session import Session
from tensorql.jit.policy import compiler_warnings, kernel_setting
from tensorql.language import ast, values
from tensorql.language.grammar import QUERY_VERBS
from tensorql.output.redaction import redacted
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import LogicalPlan, LogicalTokens, PlanNode
from tensorql.planner.results import LogicalFrom
from tensorql.planner.rules import optimize
from tensorql.relational.relation import Relation
from tensorql.statements.dispatch import bind_verb
from tensorql.statements.outputs import check_outputs
from tensorql.statements.shared.caveats import add_caveats
from tensorql.statements.shared.sides import sides_of
from tensorql.statements.shared.standalone import Scope
from tensorql.statements.verbs.let import LogicalLetResult
from tensorql.statements.verbs.plot import add_charts
from tensorql.statements.verbs.subquery import LogicalResult, verb_of

_READING_VERBS = (*QUERY_VERBS, "from", "show")


def run_script(
    session: Session,
    statements: Sequence[ast.Statement],
    parameters: Mapping[str, object],
    *,
    script_file: str | None = None,
    may_reuse: bool = False,
) -> Iterator[Answer]:
    """Yield each statement's answer, as it finishes. With `may_reuse`, the caller reports any reuse."""
    check_outputs(session, statements, parameters, script_file)
    session.cache.begin(keeps_files=may_reuse and all(map(_is_only_looked_at, statements)))
    binder = session.binder(parameters)
    done = 0
    while done < len(statements):
        plans = optimize(_bind_until_an_effect(statements[done:], binder, session), session.settings)
        done += len(plans)
        for plan in plans:
            if has_effect(plan) and plan.verb != "let":
                binder = session.binder(parameters)  # What is open may be out of date after this.
            if session.executor.memory is not None:
                session.cache.trim()  # Else the states of a script's statements would add up.
            yield _run(plan, session)


def run(plan: LogicalPlan, session: Session) -> Answer:
    """Run a statement that is no part of a script."""
    session.cache.begin()
    return _run(plan, session)


def _is_only_looked_at(statement: ast.Statement) -> bool:
    """Tell whether its rows go to the screen alone. Those of `let` may meet a gate later."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Clauses) and (node.expect or node.into):
            return False
    if isinstance(statement, ast.Explain):
        return _is_only_looked_at(statement.explained)
    return statement.verb in (*_READING_VERBS, "set")


def _run(plan: LogicalPlan, session: Session) -> Answer:
    started = time.perf_counter()
    scanner = session.scanner()
    if isinstance(plan.root, Command):
        with kernel_setting(session.settings["kernel"]):
            answer = plan.root.run(session)
    else:
        with kernel_setting(session.settings["kernel"]):
            answer, relation = execute_rows(lower(plan, scanner), scanner)
        if any(isinstance(node, LogicalFrom) for node in plan.root.walk()):
            answer.figures = ()  # They show the inner statement's rows, not these.
        answer.types = relation.types()
        add_charts(answer, plan, relation)
    add_caveats(answer, _first_plan(plan))
    answer.text = plan.text
    answer.label = plan.label or answer.label
    answer.sides = plan.sides
    answer.standalone = plan.standalone
    answer.warnings = list(dict.fromkeys([*plan.warnings, *answer.warnings, *compiler_warnings()]))
    summary = answer.summary
    n_read = scanner.bytes_read if summary.bytes_read is None else summary.bytes_read
    summary.bytes_read = plan.bytes_read + n_read
    summary.aligned = plan.aligned or summary.aligned
    by_token = next((node for node in plan.root.walk() if isinstance(node, LogicalTokens)), None)
    if by_token and summary.trace and summary.origins:
        summary.trace = replace(summary.trace, reason=by_token.place_of(summary.origins[0]))
    summary.seconds = plan.seconds + time.perf_counter() - started
    answer = redacted(answer)
    if plan.into is not None:
        from tensorql.output.files import write_report

        write_report([answer], plan.into)
        answer.written = plan.into
    return answer


def _named_plan(plan: LogicalPlan) -> LogicalPlan:
    return plan.root.plan if isinstance(plan.root, LogicalLetResult) else plan


def _first_plan(plan: LogicalPlan) -> LogicalPlan:
    """Return the plan that opened the snapshots, whose caveats hold for every query of its rows."""
    plan = _named_plan(plan)
    root = plan.root
    while named := next((node for node in root.walk() if isinstance(node, LogicalResult)), None):
        root = named.result.root
    return replace(plan, root=root, verb=verb_of(plan.root, plan.verb))


def statements_of(
    script: str, parameters: Mapping[str, object], origin: str | None = None
) -> list[ast.Statement]:
    """Parse it whole and find every parameter, so that a slip in the last line stops the first."""
    from tensorql.language.parser import parse

    return [with_parameters(statement, parameters) for statement in parse(script, origin)]


def with_parameters(statement: ast.Statement, parameters: Mapping[str, object]) -> ast.Statement:
    statement = values.substitute(statement, parameters)
    for node in ast.walk(statement):
        if isinstance(node, ast.Parameter):
            values.parameter_value(node, parameters)
    return statement


def bind(statement: ast.Statement, script: Binder, session: Session | None = None) -> LogicalPlan:
    """Subqueries after `in` are run in `session`. Without one, their rows are unknown."""
    started = time.perf_counter()
    binder = replace(script, warnings=[], summary=AnswerSummary())
    text = statement.span.text if statement.span else ""
    if isinstance(statement, ast.Explain):
        inner = bind(statement.explained, binder, session if statement.analyze else None)
        root: PlanNode = LogicalExplain(inner, statement.analyze)
        return LogicalPlan(statement.verb, text, root, inner.warnings, seconds=inner.seconds)
    written = statement
    clauses = statement.clauses
    scanner = session.scanner() if session else None

    def run_subquery(verb: str, root: PlanNode) -> Relation:
        assert scanner is not None
        (plan,) = optimize([LogicalPlan(verb, "", root)], binder.settings)
        answer, relation = execute_rows(lower(plan, scanner), scanner)
        binder.warnings += answer.warnings
        return relation

    if any(isinstance(node, ast.Subquery) for node in ast.walk(statement)):
        from tensorql.statements.membership import with_members

        with kernel_setting(binder.settings["kernel"]):
            statement = with_members(statement, binder, run_subquery if session else None)
    label_node = _label_of(statement)
    label = values.text(label_node) if label_node else None
    into = values.text(clauses.into) if clauses.into else None
    with kernel_setting(binder.settings["kernel"]):  # Some views and options read values as they are bound.
        root = bind_verb(statement, binder)
    if into is not None:
        from tensorql.output.files import check_report_path

        with located(clauses.written["into"]):
            check_report_path(into)
    seconds = time.perf_counter() - started
    n_read = scanner.bytes_read if scanner else 0
    return LogicalPlan(
        statement.verb,
        text,
        root,
        binder.warnings,
        label,
        into,
        seconds,
        n_read,
        statement.plot,
        binder.summary.aligned,
        sides_of(statement, binder, root),
        Scope.of(written, binder).standalone,
    )


def _label_of(statement: ast.Statement) -> ast.Node | None:
    inner = statement.source
    return statement.clauses.label or (_label_of(inner) if isinstance(inner, ast.Statement) else None)


def has_effect(plan: LogicalPlan) -> bool:
    return plan.into is not None or (isinstance(plan.root, Command) and plan.root.has_effect)


def _bind_until_an_effect(
    statements: Sequence[ast.Statement], binder: Binder, session: Session
) -> list[LogicalPlan]:
    """Bind one statement, or a run of those that only read.

    Optimised together, they can share their scans.
    """
    plans = [bind(statements[0], binder, session)]
    for statement in statements[1:] if statements[0].verb in _READING_VERBS else []:
        if statement.verb not in _READING_VERBS:
            break
        try:
            plans.append(bind(statement, binder, session))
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
        from tensorql.statements.verbs.explain import analyzed, explain

        explained = explain(plan, session)
        return analyzed(explained, _run(plan, session)) if self.analyze else explained
