"""Patterns and subscripts are read here from the nodes of a query."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType

from tensorql.language import ast as n
from tensorql.language import values
from tensorql.names.patterns import Pattern
from tensorql.views.operations.slice import Key


def pattern_of(node: n.Node) -> Pattern:
    return Pattern(values.text(node, "a pattern"))


def subscript_key(nodes: Sequence[n.Node]) -> Key:
    return tuple(_subscript(node) for node in nodes)


def _subscript(node: n.Node) -> int | slice | EllipsisType:
    match node:
        case n.AllAxes():
            return ...
        case n.Slice(start, stop, step):
            return slice(*(bound and values.integer(bound, "a slice bound") for bound in (start, stop, step)))
    return values.integer(node, "an index")
