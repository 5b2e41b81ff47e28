"""Under `group by`, a bare metric is pooled over a group's elements, and an aggregate runs over its rows."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

import numpy as np

from tensorql.aggregations.batch import Segments
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.statuses import EQUAL
from tensorql.expr.evaluate import Columns, evaluate, numeric
from tensorql.expr.predicates import ranks
from tensorql.expr.vector import KNOWN, NULL_VALUE, UNKNOWN, Vector
from tensorql.language import ast
from tensorql.language.unparse import unparse
from tensorql.relational.columns import AGGREGATES, TensorColumns, name_of
from tensorql.relational.metric_columns import MetricColumns
from tensorql.relational.result_columns import tensor_rows

_SUMMED = ("numel", "nbytes")
_OF_ALL_ROWS = ("sum", "avg", "median")
"""One broken row makes these the worst that they can be."""


class GroupColumns(Columns):
    """The groups are in the order of their first rows."""

    def __init__(self, members: Columns, keys: tuple[ast.Node, ...]) -> None:
        self.members = members
        self.key_nodes = keys
        columns = {unparse(key): evaluate(key, members) for key in keys}
        if any(column.flavour == "prefix" for column in columns.values()):
            raise TensorQLError(
                "prefix is a test, not a value", keys[0].span, ["group by pattern, or by layer"]
            )
        codes = [np.zeros(members.n_rows)]
        codes += [np.where(column.blank, -1, _codes(column)) for column in columns.values()]
        _, first, group = np.unique(np.stack(codes, 1), axis=0, return_index=True, return_inverse=True)
        self.first_rows = np.sort(first)
        self.group_of_row = np.argsort(np.argsort(first))[group.reshape(-1)]
        self.n_rows = len(first)
        self.keys = {text: column.take(self.first_rows) for text, column in columns.items()}
        self.order = np.argsort(self.group_of_row, kind="stable")
        self.groups = Segments.of_equal(self.group_of_row[self.order])
        tensors = tensor_rows(members)
        self.metrics = self._pooled(*tensors) if tensors else None

    def _pooled(self, tensors: TensorColumns, rows: Array) -> MetricColumns:
        """Tensors that an inner statement left out make one more group, which is never shown."""
        group_of_tensor = np.full(tensors.n_rows, self.n_rows)
        group_of_tensor[rows] = self.group_of_row
        first_left_out = np.flatnonzero(group_of_tensor == self.n_rows)[:1]
        return tensors.metrics.pooled(
            group_of_tensor, np.concatenate([rows[self.first_rows], first_left_out])
        )

    def as_judged(self) -> GroupColumns:
        judged = copy(self)
        judged.members = self.members.as_judged()
        judged.keys = {}
        for node in self.key_nodes:
            states = evaluate(node, judged.members).state[self.order]
            judged.keys[unparse(node)] = replace(self.keys[unparse(node)], state=self.groups.max(states))
        return judged

    def names(self) -> list[str]:
        return [*self.keys, "count", *(self.metrics.names() if self.metrics else ())]

    def labels(self, rows: Array) -> list[str]:
        if not self.keys:
            return ["all"] * len(rows)
        keys = [[f"{text}={item}" for item in key.take(rows).to_list()] for text, key in self.keys.items()]
        return [", ".join(parts) for parts in zip(*keys)]

    def statuses(self) -> Array:
        return self.worst_of(self.members.statuses())

    def worst_of(self, member_statuses: Array) -> Array:
        worst = np.full(self.n_rows, EQUAL)
        np.minimum.at(worst, self.group_of_row, member_statuses)
        return worst

    def n_seen(self) -> float:
        return self.members.n_seen()

    def known(self, node: ast.Node) -> Vector | None:
        return self.keys.get(unparse(node))

    def column(self, node: ast.Name | ast.Call) -> Vector:
        name = name_of(node)
        arguments = node.arguments if isinstance(node, ast.Call) else None
        if name == "count" and not arguments:
            return Vector.of("number", self.groups.lengths)
        if name in AGGREGATES and arguments is not None:
            if len(arguments) != 1:
                raise TensorQLError(f"{name}() takes one argument")
            return self._aggregate(name, arguments[0])
        if self.metrics and name in self.metrics.names():
            return self.metrics.column(name, arguments).take(np.arange(self.n_rows))
        if name in _SUMMED:
            return self._aggregate("sum", node)
        if self.members.column(node).flavour == "status":
            return self._aggregate("min", node)
        raise TensorQLError(
            f"'{name}' varies within a group", hints=[f"add it to 'group by', or use min({name})"]
        )

    def _aggregate(self, function: str, argument: ast.Node) -> Vector:
        read = numeric if function in _OF_ALL_ROWS else evaluate
        column = read(argument, self.members).take(self.order)
        groups = self.groups
        present = column.state != NULL_VALUE
        if function == "count":
            counted = column.may_hold if column.kind == "truth" else ~column.blank
            return Vector.of("number", groups.sum(counted.astype(np.int64)))
        if function in ("min", "max"):
            place = ranks(column) * (-1.0 if function == "max" else 1.0)
            place = np.where(present & ~np.isnan(place), place, np.inf)
            result = column.take(_first_where(groups, present & (place == groups.spread(groups.min(place)))))
        elif function == "median":
            result = Vector.of("number", _medians(column, present, groups))
        else:
            total = groups.sum(np.where(present, column.values, 0))
            result = Vector.of("number", total / groups.sum(present * 1) if function == "avg" else total)
        undefined = groups.max(column.state == UNKNOWN) | (result.values != result.values)
        state = np.select([~groups.max(present), undefined], [NULL_VALUE, UNKNOWN], KNOWN)
        blank = result.blank | (state == NULL_VALUE)
        if function in _OF_ALL_ROWS:
            blank |= groups.max(column.blank & present)
        return replace(result, state=state, blank=blank)


class NoRowsColumns(Columns):
    """`select count(), max(x)` over nothing has one row, in which counts are 0 and all else is null."""

    n_rows = 1

    def __init__(self, groups: Columns) -> None:
        self.groups = groups

    def names(self) -> list[str]:
        return self.groups.names()

    def labels(self, rows: Array) -> list[str]:
        return ["all"] * len(rows)

    def n_seen(self) -> float:
        return 0

    def column(self, node: ast.Name | ast.Call) -> Vector:
        return Vector.of_list([0 if name_of(node) == "count" else None], self.groups.column(node).kind)


def _medians(column: Vector, present: Array, groups: Segments) -> Array:
    values = np.where(present, column.values, np.nan)
    counts = groups.sum(present * 1)
    ordered = values[np.lexsort([values, np.repeat(groups.starts, groups.lengths)])]
    low = ordered[groups.starts + (counts - 1).clip(min=0) // 2]
    high = ordered[groups.starts + counts // 2]
    broken = present & column.blank
    worst = groups.sum(np.where(broken, values, 0.0))
    return np.where(groups.max(broken), worst, np.where(low == high, low, low / 2 + high / 2))


def _first_where(groups: Segments, flags: Array) -> Array:
    return groups.first(flags) if len(flags) else groups.starts


def _codes(column: Vector) -> Array:
    return np.unique(ranks(replace(column, broken=None)), return_inverse=True)[1]
