"""A negation drops the rows in which a value is null. A gate says how many it did not judge for that."""

from __future__ import annotations

from dataclasses import replace

from tensorql.core.dtypes import Array
from tensorql.core.units import counted
from tensorql.expr.evaluate import Columns, condition
from tensorql.language import ast as n


def count_lost_to_null(predicate: n.Node, columns: Columns, rows: Array) -> int:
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


def _with_false_for_null(node: n.Node) -> n.Node:
    match node:
        case n.Unary("not", operand):
            return n.Unary("not", _false_if_null(_with_false_for_null(operand)))
        case n.Binary("!="):
            equality = replace(node, operator="=")
            return n.Binary("or", node, n.Unary("not", _false_if_null(equality)))
        case n.Binary("and" | "or"):
            return n.map_children(node, _with_false_for_null)
    return node


def _false_if_null(test: n.Node) -> n.Node:
    return n.Case((test,), (n.Literal(True),), n.Literal(False))
