"""Find what a report calls a statement's snapshots."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace

from tensorql.answer.answer import Sides
from tensorql.language import ast
from tensorql.language.unparse import unparse_option
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import LogicalJoin, PlanNode
from tensorql.planner.options import DIFF_OPTIONS, STATS_OPTIONS
from tensorql.statements.shared.standalone import spelled_source

_VERBS = ("diff", "why", "worst", "hist", "heatmap", "stats", "list", "watch")
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*\"""")


def sides_of(statement: ast.Statement, binder: Binder, root: PlanNode) -> Sides | None:
    if isinstance(statement.source, ast.Statement):
        return sides_of(statement.source, binder, root)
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
    return Sides(names, " ".join(words), _identity(root, written))


def _identity(root: PlanNode, options: list[str]) -> Hashable | None:
    """Names will not do, since `let` and `ingest` can give one another meaning."""
    join = next((node for node in root.walk() if isinstance(node, LogicalJoin)), None)
    if join is None:
        return None
    sources = tuple(source.snapshot.identity for source in join.sources)
    return None if None in sources else (sources, join.across, *options)


def _name(node: ast.Node, binder: Binder) -> str:
    while isinstance(node, ast.View):
        node = node.snapshot
    if isinstance(node, ast.Name) and (let := binder.lets.get(node.name)) and not let.result:
        return _name(let.node, replace(binder, parameters=let.parameters, lets=let.lets))
    text = spelled_source(node, binder)
    if _QUOTED.fullmatch(text):
        return text[1:-1].replace(text[0] * 2, text[0])
    return text.removeprefix("$")
