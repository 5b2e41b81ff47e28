"""A long list of constants is one node. A program may write thousands of names, and each row looks up one."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.language import ast

SHORTEST_FOLDED = 32
"""A shorter list keeps a node for each item, so that an error can point at it."""


def folded(listed: ast.ListOf) -> ast.Node:
    """Return what follows `in` as `Constants`, if it is long and is all text or all numbers."""
    items = listed.items
    if len(items) == 1 and isinstance(items[0], ast.ListOf):
        items = items[0].items  # `in $list` arrives as a list inside the list.
    if len(items) < SHORTEST_FOLDED:
        return listed
    constants = [item.value for item in items if isinstance(item, ast.Literal)]
    types = set(map(type, constants))
    if len(constants) < len(items) or not (types == {str} or types <= {int, float}):
        return listed
    kind = "text" if types == {str} else "number"
    return ast.Constants(kind, tuple(constants), span=listed.span)


def with_lists(operator: str, operands: Sequence[ast.Node]) -> list[ast.Node]:
    """Put `in` for many `name = '…'` among the operands of an `or`, and `not in` under an `and`."""
    comparison = "=" if operator == "or" else "!="
    columns = [_column_compared(operand, comparison) for operand in operands]
    texts: dict[ast.Name, list[ast.Node]] = {}
    for column, operand in zip(columns, operands):
        if column and isinstance(operand, ast.Binary):
            texts.setdefault(column, []).append(operand.right)
    long = {column: items for column, items in texts.items() if len(items) >= SHORTEST_FOLDED}
    merged = []
    for column, operand in zip(columns, operands):
        if column not in long:
            merged.append(operand)
        elif column in texts:
            listed = ast.ListOf(tuple(texts.pop(column)), span=operand.span)
            test = ast.Binary("in", column, folded(listed), span=operand.span)
            merged.append(test if operator == "or" else ast.Unary("not", test, span=operand.span))
    return merged


def _column_compared(test: ast.Node, comparison: str) -> ast.Name | None:
    match test:
        case ast.Binary(symbol, ast.Name() as column, ast.Literal(str())) if symbol == comparison:
            return column
    return None
