"""Every statement shares the clauses `group by`, `expect`, `having`, `order by`, `limit` and `select`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.core.errors import TensorQLError
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.headings import all_of, conjuncts, heading_of, named_columns
from tensorql.language import ast, values
from tensorql.language.unparse import unparse
from tensorql.planner.nodes import (
    LogicalFilter,
    LogicalGate,
    LogicalGroup,
    LogicalLimit,
    LogicalProject,
    LogicalSort,
    LogicalSource,
    RowNode,
)
from tensorql.relational.columns import split_side

TABLE_CLAUSES = ("label", "having", "order by", "limit", "select", "into")
"""Every statement with rows takes these."""


def accept_only(statement: ast.Statement, clauses: Collection[str]) -> None:
    """Refuse the clauses, named by their keywords, that mean nothing to this statement."""
    for keywords, span in statement.clauses.written.items():
        if keywords not in clauses:
            hint = f"it takes {', '.join(clauses)}"
            raise TensorQLError(f"'{statement.verb}' does not take '{keywords}'", span, [hint])


def add_clauses(source: LogicalSource, written: ast.Clauses) -> LogicalProject:
    """Put the clauses over `source` as nodes, in their documented order. Mistakes surface before a read."""
    clauses = resolve_aliases(written)
    limit = limit_of(written)
    node: RowNode = source
    if clauses.group_by is not None:
        node = LogicalGroup(node, clauses.group_by, clauses.total)
    if clauses.expect:
        node = LogicalGate(node, clauses.expect)
    if clauses.having:
        node = LogicalFilter(node, clauses.having)
    if clauses.order_by:
        node = LogicalSort(node, clauses.order_by)
    if limit is not None:
        node = LogicalLimit(node, limit)
    root = LogicalProject(node, _projection(source, clauses), bool(clauses.select))
    with np.errstate(all="ignore"):
        root.empty()
    return root


def limit_of(clauses: ast.Clauses) -> int | None:
    limit = values.integer(clauses.limit, "limit") if clauses.limit else None
    if limit is not None and limit < 0:
        raise TensorQLError("limit cannot be negative", clauses.written["limit"])
    return limit


def split_where(where: ast.Node | None) -> tuple[ast.Node | None, list[ast.Node]]:
    """Return what the catalog decides, and the tests that must wait for the values."""
    tests = conjuncts(where)
    early = [test for test in tests if _is_of_catalog(test)]
    later = [test for test in tests if not _is_of_catalog(test)]
    return all_of(early), later


def _is_of_catalog(test: ast.Node) -> bool:
    names = (column.name.lower() if isinstance(column, ast.Name) else "" for column in named_columns(test))
    return all(split_side(name)[1] in CATALOG_COLUMNS for name in names)


def _projection(source: LogicalSource, clauses: ast.Clauses) -> dict[str, ast.Node]:
    """Return the expression under each heading.

    Without `select`, the columns that other clauses name are added.
    """
    keys = clauses.group_by
    chosen: list[tuple[str | None, ast.Node]] = []
    for selection in clauses.select:
        expressions = [selection.expression] if selection.expression else source.every_column(keys)
        chosen += [(selection.alias, expression) for expression in expressions]
    if not clauses.select:
        shown = [*source.default_columns(keys), *_mentioned(clauses, source.shows_where_columns)]
        chosen = [(None, node) for node in shown if unparse(node) != "prefix"]
    columns: dict[str, ast.Node] = {}
    for alias, node in chosen:
        heading = alias or heading_of(node)
        if heading_of(columns.setdefault(heading, node)) != heading_of(node):
            raise TensorQLError(f"two columns are named '{heading}'", node.span)
    return columns


def _mentioned(clauses: ast.Clauses, with_where: bool) -> Sequence[ast.Node]:
    parts = [clauses.expect, clauses.having, *(ordering.expression for ordering in clauses.order_by)]
    if with_where and clauses.group_by is None:
        parts.insert(0, clauses.where)
    return [node for part in parts if part for node in named_columns(part, clauses.group_by or ())]


def resolve_aliases(clauses: ast.Clauses) -> ast.Clauses:
    """An alias that is also a column in its own expression, as in `max(rmse) as rmse`, stays that column."""
    aliases = {
        item.alias.lower(): item.expression
        for item in clauses.select
        if item.alias
        and item.expression
        and item.alias.lower() not in map(unparse, ast.walk(item.expression))
    }

    def resolve(node: ast.Node) -> ast.Node:
        if isinstance(node, ast.Name) and node.name.lower() in aliases:
            if node.name.lower() in reserved:
                raise TensorQLError(
                    f"'{node.name}' is both a column and an alias", node.span, ["rename the alias"]
                )
            return aliases[node.name.lower()]
        return ast.map_children(node, resolve)

    def by_number(node: ast.Node) -> ast.Node:
        if not isinstance(node, ast.Literal):
            return resolve(node)
        number = node.value if type(node.value) is int else 0
        if not 1 <= number <= len(clauses.select) or not all(item.expression for item in clauses.select):
            raise TensorQLError(
                "this must be an expression, or the number of a column in 'select'", node.span
            )
        return clauses.select[number - 1].expression or node

    reserved = {"status", *DIFF_METRICS}  # A gate on one of these must mean the metric.
    return replace(
        clauses,
        group_by=clauses.group_by and tuple(map(by_number, clauses.group_by)),
        expect=clauses.expect and resolve(clauses.expect),
        having=clauses.having and resolve(clauses.having),
        order_by=tuple(replace(item, expression=by_number(item.expression)) for item in clauses.order_by),
    )
