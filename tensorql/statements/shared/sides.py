"""Find what a report calls a statement's snapshots."""

from __future__ import annotations

from tensorql.answer.answer import Sides
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.statements.shared.alignment import spelled_source

_VERBS = ("diff", "why", "worst", "hist", "heatmap", "stats", "list", "watch")


def sides_of(statement: ast.Statement, binder: Binder) -> Sides | None:
    if isinstance(statement.source, ast.Statement):
        return sides_of(statement.source, binder)
    if statement.verb not in _VERBS or not statement.snapshots:
        return None
    words = [spelled_source(node, binder) for node in statement.snapshots]
    if statement.across:
        words.append(f"across {statement.across.name}")
    options = (option for option in statement.clauses.options if option.key not in ("base", "bins"))
    if written := [option.span.text for option in options if option.span]:
        words.append(f"with {', '.join(written)}")
    names = tuple(_name(node, binder) for node in statement.snapshots)
    return Sides(names, " ".join(words))


def _name(node: ast.Node, binder: Binder) -> str:
    while isinstance(node, ast.View):
        node = node.snapshot
    text = spelled_source(node, binder)
    return text[1:-1] if text[0] == text[-1] == "'" and text.count("'") == 2 else text.removeprefix("$")
