"""Apply the steps of a view. Each sees the result of the one before, and reads no values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from tensorql.core.errors import TensorQLError, located, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.language import ast, values
from tensorql.names.hints import name_hints
from tensorql.names.patterns import Pattern
from tensorql.names.wildcards import Captures
from tensorql.quantization.step import dequantize
from tensorql.views.operations.sort import RowOrder, sorted_rows
from tensorql.views.steps import expressions, restructure
from tensorql.views.steps.arguments import pattern_of
from tensorql.views.steps.draft import ViewDraft, latest_seq, making
from tensorql.views.steps.expressions import SUBJECT
from tensorql.views.steps.functions import Reference
from tensorql.views.steps.identity import view_identity

Others = Callable[[str], ViewDraft]
"""Such a function gives the snapshots that `tensor(…, snapshot=…)` names."""


def apply_steps(
    snapshot: Snapshot, steps: Sequence[ast.Step], resolve: Callable[[str], Snapshot]
) -> Snapshot:
    """`resolve` opens the snapshots that `merge` and `tensor(…, snapshot=…)` name."""
    parents = [snapshot]

    @cache
    def parent(name: str) -> Snapshot:
        parents.append(resolve(name))
        return parents[-1]

    @cache
    def others(name: str) -> ViewDraft:
        return ViewDraft(parent(name))

    edits: dict[str, Callable[..., None]] = dict(
        _EDITS,
        map=partial(_map, others),
        derive=partial(_derive, others),
        sort_like=partial(_sort_like, others),
    )
    rebuilds: dict[str, Callable[..., Snapshot]] = dict(_REBUILDS, merge=partial(_merge, parent))
    view = snapshot
    draft = None
    for step in steps:
        with located(step.span):
            if step.verb in edits:
                draft = ViewDraft(view) if draft is None else draft
                edits[step.verb](draft, *step.arguments)
            else:
                before = view if draft is None else draft.snapshot()
                view = rebuilds[step.verb](before, *step.arguments)
                draft = None
    view = view if draft is None else draft.snapshot()
    return replace(
        view,
        picked=snapshot.picked or view.picked,
        inputs=tuple(dict.fromkeys(path for part in (*parents, view) for path in part.inputs)),
        warnings=tuple(dict.fromkeys(text for part in (*parents, view) for text in part.warnings)),
        identity=view_identity(parents, tuple(steps)),
    )


def _rename(draft: ViewDraft, pattern_node: ast.Node, template: ast.Node) -> None:
    pattern = pattern_of(pattern_node)
    fill = pattern.filler(values.text(template, "a template"))
    draft.rename({row: fill(captures) for row, captures in draft.matches("rename", pattern).items()})


def name_from_node(node: str) -> str:
    return node.strip("/").replace("/", ".")


def _rename_by_node(draft: ViewDraft, pattern: ast.Node) -> None:
    nodes = {row: draft.value(row, "node") for row in draft.matches("rename", pattern_of(pattern))}
    nodeless = [draft.names[row] for row, node in nodes.items() if not node]
    if len(nodeless) == len(nodes):
        raise TensorQLError(f"no tensor that matches has a node to be named after: {some_of(nodeless)}")
    if nodeless:
        draft.warnings.append(f"not renamed, for lack of a node: {some_of(nodeless)}")
    draft.rename({row: name_from_node(node) for row, node in nodes.items() if node})


def _matching_any(draft: ViewDraft, verb: str, patterns: Sequence[ast.Node]) -> set[int]:
    return {row for pattern in patterns for row in draft.matches(verb, pattern_of(pattern))}


def _keep(draft: ViewDraft, *patterns: ast.Node) -> None:
    kept = _matching_any(draft, "keep", patterns)
    draft.remove([row for row in draft.rows() if row not in kept])


def _skip(draft: ViewDraft, *patterns: ast.Node) -> None:
    draft.remove(_matching_any(draft, "skip", patterns))


class _Recipe:
    """A recipe is an expression whose `tensor(…)` names are filled from the matches of one pattern."""

    def __init__(
        self, own: ViewDraft, others: Others, expression: expressions.Expression, pattern: Pattern
    ) -> None:
        self.own = own
        self.others = others
        self.expression = expression
        named = (found for found in expressions.references(expression) if found != SUBJECT)
        self.fillers = {reference: pattern.filler(reference.name) for reference in named}

    def source(self, reference: Reference) -> ViewDraft:
        return self.others(reference.snapshot) if reference.snapshot else self.own

    def rows(self, captures: Captures, at: Mapping[str, Any]) -> dict[Reference, int]:
        rows = {}
        for reference, fill in self.fillers.items():
            place = f" in '{reference.snapshot}'" if reference.snapshot else ""
            rows[reference] = self.source(reference).find(fill(captures), at, place)
        return rows

    def tensor(self, rows: Mapping[Reference, int]) -> Tensor:
        found = {reference: self.source(reference).tensor(row) for reference, row in rows.items()}
        return expressions.build(self.expression, found)


def _map(others: Others, draft: ViewDraft, pattern_node: ast.Node, node: ast.Node) -> None:
    pattern = pattern_of(pattern_node)
    expression = expressions.bind(node)
    recipe = _Recipe(draft, others, expression, pattern)
    uses_subject = SUBJECT in expressions.references(expression)
    changed: dict[int, Tensor] = {}
    for row, captures in draft.matches("map", pattern).items():
        with making(partial(draft.label, row)):
            rows = recipe.rows(captures, draft.coordinates_at(row))
            changed[row] = recipe.tensor({SUBJECT: row, **rows} if uses_subject else rows)
    draft.set_tensors(changed)


def _derive(others: Others, draft: ViewDraft, template: ast.Node, node: ast.Node) -> None:
    """The input with the most wildcards decides which tensors are made; the others must then exist."""
    expression = expressions.bind(node)
    inputs = list(expressions.references(expression))
    if SUBJECT in inputs:
        raise TensorQLError("derive has no x", node.span, ["name each input: tensor('layers.{n}.weight')"])
    driver = max(inputs, key=lambda found: (len(Pattern(found.name).wildcards), found.snapshot is None))
    pattern = Pattern(driver.name)
    recipe = _Recipe(draft, others, expression, pattern)
    source = recipe.source(driver)
    fill = pattern.filler(values.text(template, "a template"))
    made = []
    for row, captures in source.matches("derive from", pattern).items():
        at = source.coordinates_at(row)
        with making(partial(fill, captures)):
            rows = recipe.rows(captures, at)
            tensor = recipe.tensor(rows)
        seq = latest_seq(draft, [own for reference, own in rows.items() if reference.snapshot is None])
        made.append((fill(captures), tensor, {**at, "kind": source.value(row, "kind"), "seq": seq}))
    first_new = len(draft.names)

    def hint(row: int) -> str:
        exists = row < first_new
        return "to change a tensor, use map" if exists else "use each wildcard of the inputs in the new name"

    for name, tensor, columns in made:
        draft.add(name, tensor, columns, hint)


def _sort_like(others: Callable[[str], ViewDraft], draft: ViewDraft, *nodes: ast.Node) -> None:
    _sort(draft, *nodes[:-1], like=others(values.text(nodes[-1], "a snapshot")))


def _sort(draft: ViewDraft, *nodes: ast.Node, like: ViewDraft | None = None) -> None:
    """Every match takes the order that its key had before this step, even if the key is sorted too."""
    *patterns, key_node = nodes

    @cache
    def order_of(key: int) -> RowOrder:
        if like is None:
            return RowOrder(draft.tensor(key))
        model = like.tensor(like.find(draft.names[key], draft.coordinates_at(key)))
        return RowOrder(draft.tensor(key), like=RowOrder(model))

    changed: dict[int, Tensor] = {}
    for pattern in map(pattern_of, patterns):
        fill = pattern.filler(values.text(key_node, "the key"))
        for row, captures in draft.matches("sort", pattern).items():
            with making(partial(draft.label, row)):
                order = order_of(draft.find(fill(captures), draft.coordinates_at(row)))
                changed[row] = sorted_rows(draft.tensor(row), order)
    draft.set_tensors(changed)


def _pick(snapshot: Snapshot, node: ast.Node) -> Snapshot:
    """`ref['name']` is that tensor alone, at each of its coordinates."""
    catalog = snapshot.catalog
    name = values.text(node, "a tensor's name")
    if not len(rows := np.flatnonzero(catalog.name == name)):
        raise TensorQLError(f"there is no tensor '{name}'", hints=name_hints(name, catalog))
    return replace(snapshot.take(rows), picked=True, plain_values={})


_EDITS: dict[str, Callable[..., None]] = {
    "rename": _rename,
    "rename_by_node": _rename_by_node,
    "keep": _keep,
    "skip": _skip,
    "gather": restructure.gather,
    "split": restructure.split,
    "stack": restructure.stack,
    "unstack": restructure.unstack,
    "sort": _sort,
}
_REBUILDS: dict[str, Callable[..., Snapshot]] = {"pick": _pick, "dequantize": dequantize}
"""These steps make a new snapshot from the whole of the one before."""


def _merge(resolve: Callable[[str], Snapshot], base: Snapshot, adapter: ast.Node) -> Snapshot:
    from tensorql.views.steps.merge import merge  # Few views have this step, and start-up counts.

    return merge(resolve, base, adapter)
