"""Find the file that binds a statement, after putting SQL's habits into the language's own terms."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.core.errors import TensorQLError
from tensorql.execution.executors.budget import BudgetError
from tensorql.execution.operators import LARGEST_TASK
from tensorql.expr.headings import all_of, conjuncts, named_columns
from tensorql.language import ast
from tensorql.language.unparse import unparse
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import split_where
from tensorql.planner.footprint import held_memory
from tensorql.planner.nodes import LogicalPlan, LogicalProject, PlanNode
from tensorql.relational.columns import AGGREGATES, split_side
from tensorql.statements.shared.alignment import aligned

_MODULES = {"from": "subquery"}
_WITH_METRICS = ("stats", "diff", "why", "worst", "hist", "heatmap", "peek", "watch")
_OF_THE_SCAN = ("with", "allow", "per axis")


def bind_verb(statement: ast.Statement, binder: Binder) -> PlanNode:
    binder = replace(binder, stand_ins={}, may_be_gated=binder.may_be_gated or bool(statement.clauses.expect))
    try:
        statement = aligned(statement, binder)
    except BudgetError as error:
        options = tuple(option for option in statement.clauses.options if option.key != "align")
        unaligned = replace(statement, clauses=replace(statement.clauses, options=options))
        raise refusal_before(unaligned, binder, error) from None
    statement = replace(statement, clauses=ast.map_children(statement.clauses, _with_avg))
    statement = _with_groups(statement)
    statement = _with_where_split(statement)
    module = import_module(f"tensorql.statements.verbs.{_MODULES.get(statement.verb, statement.verb)}")
    root: PlanNode = module.bind(statement, binder)
    return root


def refusal_before(statement: ast.Statement, binder: Binder, error: BudgetError) -> BudgetError:
    """Binding read values, and was refused. The budget that is named must also do for what follows."""
    plan = LogicalPlan(statement.verb, "", bind_verb(statement, binder))
    return error.covering(LARGEST_TASK, error.held + held_memory(plan))


def bind_rows(statement: ast.Statement, binder: Binder) -> LogicalProject:
    root = bind_verb(statement, binder)
    assert isinstance(root, LogicalProject), "the grammar nests only statements that have rows"
    return root


def _with_avg(node: ast.Node) -> ast.Node:
    """`mean` is a statistic, but `mean(x)` can only be the aggregate."""
    if isinstance(node, ast.Call) and node.function == "mean" and len(node.arguments) == 1:
        return replace(node, function="avg")
    return ast.map_children(node, _with_avg)


def _with_groups(statement: ast.Statement) -> ast.Statement:
    """`group by all` groups by what `select` names, apart from aggregates and metrics, which are pooled."""
    clauses = statement.clauses
    if [unparse(key) for key in clauses.group_by or ()] != ["all"] or not clauses.select:
        return _with_one_group(statement)
    expressions = [item.expression for item in clauses.select if item.expression]
    keys = [node for node in expressions if not any(map(_is_pooled, named_columns(node)))]
    group_by = tuple(key for key in keys if any(named_columns(key)))
    return replace(statement, clauses=replace(clauses, group_by=group_by))


def _is_pooled(column: ast.Node) -> bool:
    return not isinstance(column, ast.Name) or _is_metric(column.name.lower())


def _is_metric(name: str) -> bool:
    return name in DIFF_METRICS or split_side(name)[1] in STATS_METRICS


def _with_one_group(statement: ast.Statement) -> ast.Statement:
    """`select count(), max(x)` with no `group by` is one row about everything."""
    clauses = statement.clauses
    has_star = any(item.expression is None for item in clauses.select)
    if clauses.group_by is not None or statement.verb == "peek" or has_star:
        return statement
    columns = [column for item in clauses.select for column in named_columns(item.expression or item)]
    if not columns or not all(isinstance(item, ast.Call) and item.function in AGGREGATES for item in columns):
        return statement
    written = {**clauses.written, "group by": clauses.written["select"]}
    return replace(statement, clauses=replace(clauses, group_by=(), total=True, written=written))


def _with_where_split(statement: ast.Statement) -> ast.Statement:
    """What `where` says of the catalog still saves reads. The rest waits for the rows."""
    clauses = statement.clauses
    early, later = split_where(clauses.where)
    if not later or statement.verb not in _WITH_METRICS:
        return statement
    span = clauses.written["where"]
    if clauses.expect:
        _refuse_in_a_gate(later)
        return statement
    if clauses.group_by is None:
        having = all_of([*later, *conjuncts(clauses.having)])
        written = {"having": span, **clauses.written}
        return replace(statement, clauses=replace(clauses, where=early, having=having, written=written))
    if statement.verb in ("hist", "worst"):  # Their groups are of values, which only their scans see.
        return statement
    of_scan = {key: place for key, place in clauses.written.items() if key in ("where", *_OF_THE_SCAN)}
    inner = ast.Clauses(early, clauses.options, clauses.allow, clauses.per_axis, written=of_scan)
    rest = {key: place for key, place in clauses.written.items() if key not in _OF_THE_SCAN}
    outer = replace(clauses, where=all_of(later), options=(), allow=(), per_axis=(), written=rest)
    return ast.Statement("from", clauses=outer, source=replace(statement, clauses=inner), span=statement.span)


def _refuse_in_a_gate(tests: list[ast.Node]) -> None:
    for column in (column for test in tests for column in named_columns(test)):
        name = column.name.lower() if isinstance(column, ast.Name) else ""
        if _is_metric(name) or name == "status":
            message = f"'{name}' is a metric, and a gate's 'where' takes only catalog columns"
            hint = "a row left out for its values would never be judged; put the test in 'expect' or 'having'"
            raise TensorQLError(message, column.span, [hint])
