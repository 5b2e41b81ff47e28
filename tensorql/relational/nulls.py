"""A negation drops the rows in which a value is null. A gate says how many it did not judge for that."""

from __future__ import annotations

from dataclasses import replace

from tensorql.core.dtypes import Array
from tensorql.core.units import counted
from tensorql.expr.evaluate import Columns, condition
from tensorql.language import ast


def count_lost_to_null(predicate: ast.Node, columns: Columns, rows: Array) -> int:
    """Count the rows that the predicate would keep, if only a negated test of a null were true."""
    lenient = _with_false_for_null(predicate)
    if lenient == predicate:
        return 0
    lost = condition(lenient, columns).may_hold & ~condition(predicate, columns).may_hold
    return int(lost[rows].sum())


def lost_to_null_warning(n_lost: int) -> str:
    return (
        f"the gate does not judge {counted(n_lost, 'row')}, left out only because a negated test met a null; "
        "to keep such rows, add 'or COLUMN is null'"
    )


def _with_false_for_null(node: ast.Node) -> ast.Node:
    match node:
        case ast.Unary("not", operand):
            return ast.Unary("not", _false_if_null(_with_false_for_null(operand)))
        case ast.Binary("!="):
            equality = replace(node, operator="=")
            return ast.Binary("or", node, ast.Unary("not", _false_if_null(equality)))
        case ast.Binary("and" | "or"):
            return ast.map_children(node, _with_false_for_null)
    return node


def _false_if_null(test: ast.Node) -> ast.Node:
    return ast.Case((test,), (ast.Literal(True),), ast.Literal(False))
