"""Find the paths that a script names as sources from its syntax alone, and so before any is opened."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from tensorql.core.snapshot import Snapshot
from tensorql.language import ast
from tensorql.planner.binder import Let
from tensorql.planner.nodes import LogicalFile


def paths_in(node: ast.Node, parameters: Mapping[str, object]) -> Iterator[str]:
    """Snapshots' names are among them, since a name may be a path that lacks its quotes."""
    for source in _sources_in(node):
        match source:
            case ast.Parameter(name):
                yield from _paths_of(parameters.get(name))
            case ast.Literal(str() as text) if text.startswith("$") and text[1:] in parameters:
                yield from _paths_of(parameters[text[1:]])
            case ast.Literal(str() as text) | ast.Name(text):
                yield text


def paths_of_lets(lets: Iterable[Let]) -> Iterator[str]:
    """Yield their paths, and those of the earlier definitions that they build on."""
    waiting = list(lets)
    seen: set[int] = set()
    while waiting:
        let = waiting.pop()
        if id(let) in seen:
            continue
        seen.add(id(let))
        waiting += let.lets.values()
        yield from paths_in(let.node, let.parameters)
        if let.result:  # It does not keep its parameters.
            yield from (node.path for node in let.result.root.walk() if isinstance(node, LogicalFile))


def possible_paths(script: str, parameters: Mapping[str, object]) -> list[str]:
    """Guess for a script that does not parse: each word, whatever lies between quotes, and each parameter."""
    words = re.split(r"""[\s'",;()|]+""", script)
    between_quotes = re.split("""['"\n]""", script)
    given = [path for value in parameters.values() for path in _paths_of(value)]
    return list(dict.fromkeys([*words, *between_quotes, *given]))


def _sources_in(root: ast.Node) -> Iterator[ast.Node | None]:
    """Yield the nodes that stand where a snapshot is wanted."""
    yield root
    for node in ast.walk(root):
        match node:
            case ast.Statement():
                yield from (*node.snapshots, node.against, node.source)
            case ast.View(inner) | ast.Pinned(inner) | ast.Option("base", inner):
                yield inner
            case ast.Runs(members):
                yield from members
            case ast.Step("sort_like" | "merge", arguments):
                yield arguments[-1]
            case ast.Call("tensor"):
                yield from ast.walk(node)


def _paths_of(given: object) -> tuple[str, ...]:
    if isinstance(given, str | os.PathLike):
        return (os.fsdecode(given),)
    opened = getattr(given, "_snapshot", given)  # As `db[PATH]` holds one.
    return opened.inputs if isinstance(opened, Snapshot) else ()
