"""`name in (STATEMENT)` and `name in bad` decide which tensors are read, so they are answered first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tensorql.core.errors import TensorQLError
from tensorql.execution.executors.budget import BudgetError
from tensorql.expr.evaluate import evaluate
from tensorql.expr.vector import KNOWN, NULL_VALUE, UNKNOWN
from tensorql.language import ast
from tensorql.language.unparse import unparse
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import LogicalGate, LogicalProject
from tensorql.relational.relation import Relation
from tensorql.statements.dispatch import bind_rows, refusal_before
from tensorql.statements.verbs.subquery import check_nested

RunRows = Callable[[str, LogicalProject], Relation]
"""Such a function runs the plan of a statement with this verb, and gives its projected rows."""


def with_members(statement: ast.Statement, binder: Binder, run: RunRows | None) -> ast.Statement:
    """Put the values of each subquery in its place. Without `run`, only named results are known."""

    def visit(node: ast.Node) -> ast.Node:
        node = ast.map_children(node, visit)
        if isinstance(node, ast.Binary) and isinstance(node.right, ast.Subquery):
            return replace(node, right=_members(node.left, node.right, binder, run))
        return node

    try:
        return ast.map_children(statement, visit)
    except BudgetError as error:
        raise refusal_before(with_members(statement, binder, None), binder, error) from None


def _members(subject: ast.Node, subquery: ast.Subquery, binder: Binder, run: RunRows | None) -> ast.Members:
    source = subquery.source
    text = unparse(subquery)
    if named := binder.result(source):
        root = named.root
        rows = named.relation
    elif isinstance(source, ast.Statement):
        check_nested(source)
        root = bind_rows(source, binder)
        if any(isinstance(node, LogicalGate) for node in root.walk()):
            hint = "name it with 'let', which gives its verdict, or write 'having not (…)'"
            raise TensorQLError("a gate's verdict would be lost inside 'in'", source.span, [hint])
        rows = root.input.empty()
    else:
        hints = [f"for a snapshot's names, write: in (list {text})"] if text in binder.names() else []
        raise TensorQLError(
            f"there is no result named {text}", source.span, hints or [f"let {text} = diff …"]
        )
    column = _column_for(subject, root, rows, subquery)
    if not named and run:
        assert isinstance(source, ast.Statement)
        rows = run(source.verb, root).unprojected or rows
    elif not named:
        binder.warnings.append("explain runs no subquery, so its figures are the most that can be read")
    result = rows.as_result(root.columns, root.selected)
    found = evaluate(column, result.columns)
    is_whole = bool(named or run) and not (found.state == UNKNOWN).any()
    members = frozenset(found.values[found.state == KNOWN].tolist())
    has_null = bool((found.state == NULL_VALUE).any())
    return ast.Members(text, found.kind, members, is_whole, has_null, span=subquery.span)


def _column_for(subject: ast.Node, root: LogicalProject, rows: Relation, subquery: ast.Subquery) -> ast.Name:
    """Choose the only column, or else the one that is named like the subject, or else `name`."""
    if len(root.columns) == 1:
        return ast.Name(next(iter(root.columns)))
    present = rows.as_result(root.columns, root.selected).columns.names()
    same_name = unparse(subject)
    for name in ("name",) if same_name.endswith("_name") else (same_name, "name"):
        if name in present:
            return ast.Name(name)
    message = f"{unparse(subquery)} has no 'name' column, and more than one other"
    raise TensorQLError(message, subquery.span, ["choose one: in (select COLUMN from …)"])
