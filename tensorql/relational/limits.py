"""A gate's condition sets limits, such as `max_abs < 1e-3`. Charts show them with each row's value."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorql.aggregations.results import is_broken
from tensorql.answer.answer import Limit
from tensorql.core.dtypes import Array
from tensorql.core.statuses import STATUSES
from tensorql.expr.evaluate import Columns, evaluate
from tensorql.expr.vector import UNKNOWN
from tensorql.language import ast
from tensorql.language.unparse import unparse


def limits_of(expect: ast.Node, columns: Columns, statuses: Array) -> list[Limit]:
    limits = []
    for comparison, must_hold in _comparisons(expect):
        sides = [comparison.left, comparison.right]
        if not any(isinstance(node, ast.Name) for node in ast.walk(comparison.left)):
            sides.reverse()
        quantity, bound = (evaluate(side, columns) for side in sides)
        if quantity.kind != "number" or bound.kind != "number":
            continue
        values = quantity.to_list()
        bounds = bound.to_list()
        if any(isinstance(number, complex) for number in (*values, *bounds)):
            continue
        # A value that the gate could not judge is no point on the scale.
        for row in np.flatnonzero(is_broken(statuses) | (quantity.state == UNKNOWN)).tolist():
            values[row] = None
        outcomes = evaluate(comparison, columns).to_list()
        is_met = [value is not None and outcome is must_hold for value, outcome in zip(values, outcomes)]
        words = [STATUSES[code] for code in statuses.tolist()]
        limits.append(Limit(unparse(sides[0]), values, bounds, words, is_met))
    return limits


def _comparisons(node: ast.Node, must_hold: bool = True) -> Iterator[tuple[ast.Binary, bool]]:
    if isinstance(node, ast.Unary):
        yield from _comparisons(node.operand, not must_hold)
    elif isinstance(node, ast.Binary) and node.operator in ("and", "or"):
        yield from _comparisons(node.left, must_hold)
        yield from _comparisons(node.right, must_hold)
    elif isinstance(node, ast.Binary) and _sets_a_limit(node, must_hold):
        yield node, must_hold


def _sets_a_limit(node: ast.Binary, must_hold: bool) -> bool:
    """`n_nan = 0` does, and `layer = 0` does not."""
    if node.operator != "=":
        return node.operator in ("<", "<=", ">", ">=")
    is_count = isinstance(node.left, ast.Name) and "n" in node.left.name.lower().split("_")
    return must_hold and is_count and isinstance(node.right, ast.Literal) and node.right.value == 0
