"""Find what a report calls a statement's snapshots."""

from __future__ import annotations

from tensorql.answer.answer import Sides
from tensorql.language import ast
from tensorql.language.unparse import unparse_option
from tensorql.planner.binder import Binder
from tensorql.planner.options import DIFF_OPTIONS, STATS_OPTIONS
from tensorql.statements.shared.standalone import spelled_source

_VERBS = ("diff", "why", "worst", "hist", "heatmap", "stats", "list", "watch")


def sides_of(statement: ast.Statement, binder: Binder) -> Sides | None:
    if isinstance(statement.source, ast.Statement):
        return sides_of(statement.source, binder)
    if statement.verb not in _VERBS or not statement.snapshots:
        return None
    is_pair = len(statement.snapshots) == 2 or statement.across is not None
    words = ["heatmap" if is_pair else "hist"]
    words += [spelled_source(node, binder) for node in statement.snapshots]
    if statement.across:
        words.append(f"across {statement.across.name}")
    accepted = (*DIFF_OPTIONS, "align") if is_pair else STATS_OPTIONS
    options = (option for option in statement.clauses.options if option.key in accepted)
    if written := list(map(unparse_option, options)):
        words.append(f"with {', '.join(written)}")
    names = tuple(_name(node, binder) for node in statement.snapshots)
    return Sides(names, " ".join(words))


def _name(node: ast.Node, binder: Binder) -> str:
    while isinstance(node, ast.View):
        node = node.snapshot
    text = spelled_source(node, binder)
    return text[1:-1] if text[0] == text[-1] == "'" and text.count("'") == 2 else text.removeprefix("$")
