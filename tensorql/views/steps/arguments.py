"""Patterns and subscripts are read here from the nodes of a query."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType

from tensorql.language import ast, values
from tensorql.names.patterns import Pattern
from tensorql.views.operations.slice import Key


def pattern_of(node: ast.Node) -> Pattern:
    return Pattern(values.text(node, "a pattern"))


def subscript_key(nodes: Sequence[ast.Node]) -> Key:
    return tuple(_subscript(node) for node in nodes)


def _subscript(node: ast.Node) -> int | slice | EllipsisType:
    match node:
        case ast.AllAxes():
            return ...
        case ast.Slice(start, stop, step):
            return slice(*(bound and values.integer(bound, "a slice bound") for bound in (start, stop, step)))
    return values.integer(node, "an index")
