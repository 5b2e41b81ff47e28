"""`group by`: a bare metric is pooled over a group's elements, and an aggregate runs over its rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorql.aggregations.batch import Segments
from tensorql.aggregations.results import EQUAL
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.expr.columns import AGGREGATES, TensorColumns, name_of
from tensorql.expr.evaluate import Columns, evaluate, numeric
from tensorql.expr.predicates import ranks
from tensorql.expr.vector import KNOWN, NULL_VALUE, UNKNOWN, Vector
from tensorql.language import ast as n
from tensorql.language.unparse import unparse

_SUMMED = ("numel", "nbytes")


class GroupColumns(Columns):
    """Groups in the order of their first rows."""

    def __init__(self, members: Columns, keys: tuple[n.Node, ...]) -> None:
        self.members, self.key_nodes = members, keys
        columns = {unparse(key): evaluate(key, members) for key in keys}
        if any(column.flavour == "prefix" for column in columns.values()):
            raise TensorQLError(
                "prefix is a test, not a value", keys[0].span, ["group by pattern, or by layer"]
            )
        codes = [np.zeros(members.n_rows), *(np.where(c.blank, -1, _codes(c)) for c in columns.values())]
        _, first, group = np.unique(np.stack(codes, 1), axis=0, return_index=True, return_inverse=True)
        self.first_rows = np.sort(first)
        self.group_of_row = np.argsort(np.argsort(first))[group.reshape(-1)]
        self.n_rows = len(first)
        self.keys = {text: column.take(self.first_rows) for text, column in columns.items()}
        self.order = np.argsort(self.group_of_row, kind="stable")
        self.groups = Segments.of_equal(self.group_of_row[self.order])
        measured = members.metrics if isinstance(members, TensorColumns) else None
        self.metrics = measured and measured.pooled(self.group_of_row, self.first_rows)

    def names(self) -> list[str]:
        return [*self.keys, "count", *(self.metrics.names() if self.metrics else ())]

    def labels(self, rows: Array) -> list[str]:
        if not self.keys:
            return ["all"] * len(rows)
        keys = [[f"{text}={item}" for item in key.take(rows).to_list()] for text, key in self.keys.items()]
        return [", ".join(parts) for parts in zip(*keys)]

    def statuses(self) -> Array:
        worst = np.full(self.n_rows, EQUAL)
        np.minimum.at(worst, self.group_of_row, self.members.statuses())
        return worst

    def n_seen(self) -> float:
        return self.members.n_seen()

    def known(self, node: n.Node) -> Vector | None:
        return self.keys.get(unparse(node))

    def column(self, node: n.Name | n.Call) -> Vector:
        name, arguments = name_of(node), node.arguments if isinstance(node, n.Call) else None
        if name == "count" and not arguments:
            return Vector.of("number", self.groups.lengths)
        if name in AGGREGATES and arguments is not None:
            if len(arguments) != 1:
                raise TensorQLError(f"{name}() takes one argument")
            return self._aggregate(name, arguments[0])
        if self.metrics and name in self.metrics.names():
            return self.metrics.column(name, arguments)
        if name in _SUMMED:
            return self._aggregate("sum", node)
        if self.members.column(node).flavour == "status":
            return self._aggregate("min", node)
        raise TensorQLError(
            f"'{name}' varies within a group", hints=[f"add it to 'group by', or use min({name})"]
        )

    def _aggregate(self, function: str, argument: n.Node) -> Vector:
        read = numeric if function in ("sum", "avg") else evaluate
        column, groups = read(argument, self.members).take(self.order), self.groups
        present = column.state != NULL_VALUE
        if function == "count":
            counted = column.may_hold if column.kind == "truth" else ~column.blank
            return Vector.of("number", groups.sum(counted.astype(np.int64)))
        if function in ("min", "max"):
            place = ranks(column) * (-1.0 if function == "max" else 1.0)
            place = np.where(present & ~np.isnan(place), place, np.inf)
            result = column.take(_first_where(groups, present & (place == groups.spread(groups.min(place)))))
        else:
            total = groups.sum(np.where(present, column.values, 0))
            result = Vector.of("number", total / groups.sum(present * 1) if function == "avg" else total)
        undefined = groups.max(column.state == UNKNOWN) | (result.values != result.values)
        state = np.where(~groups.max(present), NULL_VALUE, np.where(undefined, UNKNOWN, KNOWN))
        blank = result.blank | (state == NULL_VALUE)
        if function in ("sum", "avg"):
            blank |= groups.max(column.blank & present)
        return replace(result, state=state, blank=blank)


def _first_where(groups: Segments, flags: Array) -> Array:
    return groups.first(flags) if len(flags) else groups.starts


def _codes(column: Vector) -> Array:
    return np.unique(ranks(replace(column, broken=None)), return_inverse=True)[1]
