"""The clauses that come after measuring: `group by`, `expect`, `having`, `order by`, `limit` and `select`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.core.answer import Table
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.expr.columns import TableColumns
from tensorql.expr.evaluate import FUNCTIONS, Columns, condition, evaluate
from tensorql.expr.group import GroupColumns
from tensorql.expr.predicates import sort_keys
from tensorql.expr.vector import Kind
from tensorql.io.limits import gc_paused
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.language.unparse import unparse

TABLE_CLAUSES = ("label", "having", "order by", "limit", "select", "into")
"""What every statement with rows takes."""


@dataclass(frozen=True)
class Presentation:
    clauses: n.Clauses
    """With the aliases and column numbers of `select` replaced by what they stand for."""
    columns: Mapping[str, n.Node]
    limit: int | None

    @staticmethod
    def bind(clauses: n.Clauses, default: Sequence[n.Node], every: Sequence[n.Node]) -> Presentation:
        """`default` are the columns without `select`, and `every` those of `select *`."""
        clauses = _resolve_aliases(clauses)
        if clauses.select:
            chosen = [
                (selection.alias, node)
                for selection in clauses.select
                for node in ([selection.expression] if selection.expression else every)
            ]
        else:
            mentions = [
                clauses.expect,
                clauses.having,
                *(ordering.expression for ordering in clauses.order_by),
            ]
            mentions = mentions if clauses.group_by is not None else [clauses.where, *mentions]
            named = (
                node for part in mentions if part for node in named_columns(part, clauses.group_by or ())
            )
            chosen = [(None, node) for node in (*default, *named) if unparse(node) != "prefix"]
        columns: dict[str, n.Node] = {}
        for alias, node in chosen:
            heading = alias or heading_of(node)
            if heading_of(columns.setdefault(heading, node)) != heading_of(node):
                raise TensorQLError(f"two columns are named '{heading}'", node.span)
        limit = values.integer(clauses.limit, "limit") if clauses.limit else None
        if limit is not None and limit < 0:
            raise TensorQLError("limit cannot be negative", clauses.written["limit"])
        return Presentation(clauses, columns, limit)

    @property
    def stops_early(self) -> bool:
        clauses = self.clauses
        return self.limit is not None and not (
            clauses.expect or clauses.order_by or clauses.group_by is not None
        )

    def grouped(self, frame: Columns) -> Columns:
        return frame if self.clauses.group_by is None else GroupColumns(frame, self.clauses.group_by)

    def kept(self, frame: Columns) -> Array:
        """Which rows `having` keeps."""
        having = self.clauses.having
        return condition(having, frame).may_hold if having else np.ones(frame.n_rows, bool)

    def shown_rows(self, frame: Columns, candidates: Array | None = None) -> Array:
        rows = np.flatnonzero(self.kept(frame) if candidates is None else self.kept(frame) & candidates)
        keys = [
            key
            for ordering in reversed(self.clauses.order_by)
            for key in sort_keys(evaluate(ordering.expression, frame).take(rows), ordering.descending)
        ]
        return (rows[np.lexsort(keys)] if keys else rows)[: self.limit]

    def table(self, frame: Columns, rows: Array) -> Table:
        table = {}
        for heading, node in self.columns.items():
            column = evaluate(node, frame)
            if column.flavour == "prefix":
                raise TensorQLError(
                    "prefix is a test, not a value", node.span, ["use it as in prefix = 'model.'"]
                )
            with gc_paused():
                table[heading] = column.take(rows).to_list()
        return table

    def steps(self) -> list[str]:
        """For `explain`."""
        clauses = self.clauses
        orderings = [unparse(o.expression) + " desc" * o.descending for o in clauses.order_by]
        steps = [
            clauses.group_by is not None and f"group by {', '.join(map(unparse, clauses.group_by)) or '()'}",
            clauses.expect and f"expect {unparse(clauses.expect)}",
            clauses.having and f"having {unparse(clauses.having)}",
            orderings and f"order by {', '.join(orderings)}",
            self.limit is not None
            and f"limit {self.limit}{', which may stop the scan early' * self.stops_early}",
            f"select {', '.join(self.columns)}",
        ]
        return [step for step in steps if isinstance(step, str)]


@dataclass(frozen=True)
class TablePresentation:
    """`having`, `order by`, `limit` and `select` for a statement that builds its own table."""

    presentation: Presentation
    kinds: Mapping[str, Kind]

    @staticmethod
    def bind(clauses: n.Clauses, kinds: Mapping[str, Kind]) -> TablePresentation:
        """`kinds` lists the table's columns. Mistakes in the clauses surface here, before any scan."""
        columns = names(*kinds)
        if (keys := Presentation.bind(clauses, (), ()).clauses.group_by) is not None:
            columns = [*keys, n.Name("count")]
        bound = TablePresentation(Presentation.bind(replace(clauses, where=None), columns, columns), kinds)
        nothing: Table = {name: [] for name in kinds}
        bound.apply(nothing)
        if expect := bound.presentation.clauses.expect:
            condition(expect, bound.presentation.grouped(TableColumns(nothing, kinds)))
        return bound

    @property
    def limit(self) -> int | None:
        return self.presentation.limit

    def unlimited(self) -> TablePresentation:
        return replace(self, presentation=replace(self.presentation, limit=None))

    def apply(self, table: Table) -> Table:
        frame = self.presentation.grouped(TableColumns(table, self.kinds))
        return self.presentation.table(frame, self.presentation.shown_rows(frame))


def names(*columns: str) -> list[n.Node]:
    return [n.Name(column) for column in columns]


def heading_of(node: n.Node) -> str:
    return "count" if node == n.Call("count", ()) else unparse(node)


def named_columns(node: n.Node, keys: tuple[n.Node, ...] = ()) -> Iterator[n.Node]:
    """The columns, metric calls and aggregates in an expression, apart from group keys."""
    if unparse(node) in map(unparse, keys) if keys else False:
        return
    if isinstance(node, n.Name):
        yield from [node] * (node.name.lower() not in values.NAMED_NUMBERS)
    elif isinstance(node, n.Call) and node.function not in FUNCTIONS:
        yield node
    else:
        yield from (found for child in n.children(node) for found in named_columns(child, keys))


def _resolve_aliases(clauses: n.Clauses) -> n.Clauses:
    """An alias that is also a column in its own expression, as in `max(rmse) as rmse`, stays that column."""
    aliases = {
        item.alias.lower(): item.expression
        for item in clauses.select
        if item.alias and item.expression and item.alias.lower() not in map(unparse, n.walk(item.expression))
    }

    def resolve(node: n.Node) -> n.Node:
        if isinstance(node, n.Name) and node.name.lower() in aliases:
            if node.name.lower() in reserved:
                raise TensorQLError(
                    f"'{node.name}' is both a column and an alias", node.span, ["rename the alias"]
                )
            return aliases[node.name.lower()]
        return n.map_children(node, resolve)

    def by_number(node: n.Node) -> n.Node:
        if not isinstance(node, n.Literal):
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
