"""A relation holds the rows that pass from one node of a plan to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorql.answer.answer import Gate, Table
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.expr.evaluate import Columns, condition, evaluate
from tensorql.expr.predicates import sort_keys
from tensorql.expr.vector import NULL_VALUE
from tensorql.io.limits import gc_paused
from tensorql.language import ast
from tensorql.relational.columns import TableColumns
from tensorql.relational.gate import judge
from tensorql.relational.group import GroupColumns
from tensorql.relational.health import with_status_if_hidden
from tensorql.relational.nulls import count_lost_to_null, lost_to_null_warning
from tensorql.relational.result_columns import ResultColumns


@dataclass(frozen=True, eq=False)
class Relation:
    """A relation is columns, and which of their rows are left, in order. Broken values stay broken."""

    columns: Columns
    rows: Array
    gate: Gate | None = None
    unprojected: Relation | None = None
    """After `project`, `unprojected` holds the same rows with every column that they had before."""
    n_lost_to_null: int = 0
    """`n_lost_to_null` counts the rows that filters left out only because a negated test met a null."""
    health: Array | None = None
    """`health` holds the status of each row of `columns`, with the NaN and infinities that `stats` found."""

    @staticmethod
    def of(columns: Columns) -> Relation:
        return Relation(columns, np.arange(columns.n_rows))

    def _statuses(self) -> Array:
        return self.columns.statuses() if self.health is None else self.health

    def _with_columns(self, columns: Columns, health: Array | None) -> Relation:
        """Return every row of other columns, which were made from these."""
        return replace(self, columns=columns, rows=np.arange(columns.n_rows), health=health, unprojected=None)

    def group(self, keys: tuple[ast.Node, ...]) -> Relation:
        assert len(self.rows) == self.columns.n_rows, "grouping comes before any filter"
        groups = GroupColumns(self.columns, keys)
        return self._with_columns(groups, None if self.health is None else groups.worst_of(self.health))

    def judge(self, expect: ast.Node) -> Relation:
        """Return the rows that fail the gate, with its verdict."""
        gate, failed = judge(expect, self.columns)
        if self.n_lost_to_null:
            gate = replace(gate, warnings=(*gate.warnings, lost_to_null_warning(self.n_lost_to_null)))
        return replace(self, rows=self.rows[failed[self.rows]], gate=gate)

    def filter(self, predicate: ast.Node) -> Relation:
        """A row for which the predicate is unknown is kept. One for which it is null is not."""
        test = condition(predicate, self.columns)
        meets_null = (test.state == NULL_VALUE).any()
        n_lost = count_lost_to_null(predicate, self.columns, self.rows) if meets_null else 0
        kept = self.rows[test.may_hold[self.rows]]
        return replace(self, rows=kept, n_lost_to_null=self.n_lost_to_null + n_lost)

    def sort(self, orderings: Sequence[ast.Ordering]) -> Relation:
        keys: list[Array] = []
        for ordering in reversed(orderings):
            column = evaluate(ordering.expression, self.columns).take(self.rows)
            keys += sort_keys(column, ordering.descending)
        return replace(self, rows=self.rows[np.lexsort(keys)])

    def limit(self, count: int) -> Relation:
        return replace(self, rows=self.rows[:count])

    def project(self, expressions: Mapping[str, ast.Node]) -> Relation:
        vectors = {}
        for heading, node in expressions.items():
            column = evaluate(node, self.columns)
            if column.flavour == "prefix":
                hints = ["use it as in prefix = 'model.'"]
                raise TensorQLError("prefix is a test, not a value", node.span, hints)
            vectors[heading] = column.take(self.rows)
        shown = with_status_if_hidden(vectors, self._statuses()[self.rows])
        projected = TableColumns(shown, self.columns.statuses()[self.rows], len(self.rows))
        return Relation(projected, np.arange(len(self.rows)), self.gate, self)

    def as_result(self, expressions: Mapping[str, ast.Node], selected: bool) -> Relation:
        """Return the rows that are left as a new whole, which can be grouped and judged again."""
        by_heading = {heading.lower(): node for heading, node in expressions.items()}
        result = ResultColumns(self.columns, self.rows, by_heading, selected)
        return self._with_columns(result, None if self.health is None else self.health[self.rows])

    def to_table(self) -> Table:
        assert isinstance(self.columns, TableColumns), "a plan ends with its projection"
        with gc_paused():
            return {name: column.take(self.rows).to_list() for name, column in self.columns.vectors.items()}

    def types(self) -> dict[str, type]:
        assert isinstance(self.columns, TableColumns), "a plan ends with its projection"
        return {name: column.python_type for name, column in self.columns.vectors.items()}
