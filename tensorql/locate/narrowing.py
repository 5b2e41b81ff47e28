"""A fault that only the compiled model shows is narrowed to the smallest modules that show it by themselves.

The modules of one level are compiled one by one, and judged against their own uncompiled form. The search
goes on inside those that fail.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from tensorql.capture.names import ROOT
from tensorql.locate.rows import Finding
from tensorql.names.layers import name_patterns
from tensorql.runtimes.runtime import Runtime
from tensorql.runtimes.torch.compiled import Compiler
from tensorql.runtimes.torch.parts import PartsRuntime, called_children

Judge = Callable[[Runtime, Runtime], list[Finding]]
"""A `Judge` gives the origins between a reference and a port."""


def narrowed(whole: Runtime, departure: Finding, judge: Judge) -> list[Finding]:
    compilers = dict(whole.compiled)
    wrong = {ROOT: departure} if ROOT in compilers else _wrong_alone(whole, compilers, judge)
    if not wrong:
        return []
    smallest: dict[str, Finding] = {}
    while wrong:
        children = {path: list(called_children(whole, path)) for path in wrong}
        level = {child: compilers[path] for path in wrong for child in children[path]}
        compilers |= level
        inner = _wrong_alone(whole, level, judge) if level else {}
        smallest |= {
            path: finding for path, finding in wrong.items() if inner.keys().isdisjoint(children[path])
        }
        wrong = inner
    changes: dict[str, str] = {}
    found = []
    for (path, finding), pattern in zip(smallest.items(), name_patterns(smallest)):
        if pattern not in changes:
            changes[pattern] = _change(whole, path, compilers[path], judge)
        name = finding.name if path == ROOT else path
        found.append(replace(finding, name=name, port_name=name, port_node=path, change=changes[pattern]))
    places = {path: place for place, path in enumerate(_in_order(whole, ROOT))}
    return sorted(found, key=lambda finding: places.get(finding.port_node or ROOT, 0))


def _in_order(whole: Runtime, path: str) -> Iterator[str]:
    yield path
    for child in called_children(whole, path):
        yield from _in_order(whole, child)


def _origins(
    whole: Runtime, watched: Sequence[str], compilers: Mapping[str, Compiler], judge: Judge
) -> list[Finding]:
    with closing(PartsRuntime(whole, watched, compilers)) as port, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return judge(PartsRuntime(whole, watched, {}), port)


def _wrong_alone(whole: Runtime, compilers: Mapping[str, Compiler], judge: Judge) -> dict[str, Finding]:
    origins = _origins(whole, list(compilers), compilers, judge)
    return {
        each.port_node: each for each in reversed(origins) if each.port_node and each.port_node in compilers
    }


def _change(whole: Runtime, path: str, compiler: Compiler, judge: Judge) -> str:
    """Compile only the module's own code, between its children, to see where in it the error is born."""
    children = list(called_children(whole, path))
    if not children:
        return "it is sound uncompiled, and wrong when it is compiled"
    subject = "the whole model" if path == ROOT else "the whole module"
    try:
        origins = _origins(whole, [path, *children], {path: compiler}, judge)
    except RuntimeError:  # With `fullgraph`, the graph may not be cut at the children.
        return "it is wrong when compiled, though each module inside it is sound when compiled by itself"
    if not origins:
        return (
            f"only {subject} is wrong when compiled; each module inside it is sound when compiled by itself"
        )
    following = origins[0].port_node
    place = (
        f"before {following.removeprefix(f'{path}.')}"
        if following and following in children
        else "at its end"
    )
    return f"its own code is wrong when it is compiled, {place}; each module inside it is sound"
