"""Find which columns an expression names, and what their headings are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorql.language import ast, values
from tensorql.language.functions import FUNCTIONS
from tensorql.language.unparse import unparse


def names(*columns: str) -> list[ast.Node]:
    return [ast.Name(column) for column in columns]


def heading_of(node: ast.Node) -> str:
    return "count" if node == ast.Call("count", ()) else unparse(node)


def named_columns(node: ast.Node, keys: tuple[ast.Node, ...] = ()) -> Iterator[ast.Node]:
    """Yield the columns, metric calls and aggregates in an expression, apart from group keys."""
    if any(unparse(node) == unparse(key) for key in keys):
        return
    if isinstance(node, ast.Name):
        if node.name.lower() not in values.NAMED_NUMBERS:
            yield node
    elif isinstance(node, ast.Call) and node.function not in FUNCTIONS:
        yield node
    else:
        for child in ast.children(node):
            yield from named_columns(child, keys)


def columns_in(node: ast.Node) -> set[str]:
    return {heading_of(column) for column in named_columns(node)}


def conjuncts(node: ast.Node | None) -> list[ast.Node]:
    """Return the conditions that `and` joins."""
    if isinstance(node, ast.Binary) and node.operator == "and":
        return [*conjuncts(node.left), *conjuncts(node.right)]
    return [] if node is None else [node]


def all_of(conditions: Sequence[ast.Node]) -> ast.Node | None:
    """Undo `conjuncts`, and make a shallow tree."""
    if len(conditions) < 2:
        return conditions[0] if conditions else None
    left = all_of(conditions[: len(conditions) // 2])
    right = all_of(conditions[len(conditions) // 2 :])
    assert left is not None and right is not None
    return ast.Binary("and", left, right, span=left.span)
