"""The steps of a view. Each makes a new snapshot from the one before, and reads no values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensorql.core.catalog import COORDINATES, NULL
from tensorql.core.errors import TensorQLError, located, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import counted
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.views import expressions
from tensorql.views.concat import concatenated
from tensorql.views.expressions import SUBJECT
from tensorql.views.functions import Reference
from tensorql.views.lookup import Lookup, coordinates_at, name_hints, tensor_at
from tensorql.views.patterns import Captures, Pattern

_STEPS_PER_FLATTENING = 32


def apply_steps(snapshot: Snapshot, steps: Sequence[n.Step], resolve: Callable[[str], Snapshot]) -> Snapshot:
    """`resolve` opens the snapshots that `tensor(…, snapshot=…)` names."""
    others: dict[str, Snapshot] = {}

    def resolve_once(name: str) -> Snapshot:
        if name not in others:
            others[name] = resolve(name)
        return others[name]

    view = snapshot
    for count, step in enumerate(steps, 1):
        with located(step.span):
            view = _STEPS[step.verb](Lookup(view, resolve_once), *step.arguments)
        if count % _STEPS_PER_FLATTENING == 0:  # Each step wraps `tensor` again, and the stack is finite.
            view = replace(view, tensor=[view.tensor(row) for row in range(len(view.catalog))].__getitem__)
    parents = [snapshot, *others.values()]
    return replace(
        view,
        picked=snapshot.picked or view.picked,
        inputs=tuple(dict.fromkeys(path for parent in parents for path in parent.inputs)),
        warnings=tuple(dict.fromkeys(text for part in (*parents, view) for text in part.warnings)),
    ).derived_from(parents, tuple(steps))


def _matches(snapshot: Snapshot, verb: str, pattern: Pattern) -> tuple[dict[int, Captures], list[str]]:
    """The rows that match, and the warning if there are none."""
    catalog = snapshot.catalog
    found = dict(pattern.matches(catalog.name.tolist()))
    if found:
        return found, []
    hints = name_hints(pattern.text, catalog) or [f"it has {some_of(catalog.name.tolist()) or 'none'}"]
    return {}, [f"{verb} {values.quoted(pattern.text)} matches no tensor; {hints[0]}"]


def _pattern(node: n.Node) -> Pattern:
    return Pattern(values.text(node, "a pattern"))


@contextmanager
def _making(label: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except TensorQLError as error:
        raise TensorQLError(f"for '{label()}': {error.message}", error.span, error.hints) from None


def _rename(lookup: Lookup, pattern_node: n.Node, template: n.Node) -> Snapshot:
    pattern = _pattern(pattern_node)
    fill = pattern.filler(values.text(template, "a template"))
    found, warnings = _matches(lookup.own, "rename", pattern)
    return _renamed(lookup.own, {row: fill(captures) for row, captures in found.items()}).warning(*warnings)


def name_from_node(node: str) -> str:
    return node.strip("/").replace("/", ".")


def _rename_by_node(lookup: Lookup, pattern: n.Node) -> Snapshot:
    catalog = lookup.own.catalog
    found, warnings = _matches(lookup.own, "rename", _pattern(pattern))
    nodes = catalog.column("node")
    if nodeless := [catalog.name[row] for row in found if not nodes[row]]:
        warnings.append(f"not renamed, for lack of a node: {some_of(nodeless)}")
    return _renamed(lookup.own, {row: name_from_node(nodes[row]) for row in found if nodes[row]}).warning(
        *warnings
    )


def _renamed(snapshot: Snapshot, new_names: Mapping[int, str]) -> Snapshot:
    before = snapshot.catalog
    names = before.name.copy()
    for row, name in new_names.items():
        if not name:
            raise TensorQLError(f"'{before.label(row)}' would be left with an empty name")
        names[row] = name
    catalog = replace(before, name=names)
    if (rows := catalog.collision()) is not None:
        first, second = (before.label(row) for row in rows)
        raise TensorQLError(
            f"'{first}' and '{second}' would both be named '{names[rows[0]]}'",
            hints=["skip one of them first, or narrow the pattern"],
        )
    return replace(snapshot, catalog=catalog)


def _filtered(snapshot: Snapshot, verb: str, patterns: Sequence[n.Node]) -> Snapshot:
    matched = np.zeros(len(snapshot.catalog), bool)
    for pattern in patterns:
        found, warnings = _matches(snapshot, verb, _pattern(pattern))
        matched[list(found)] = True
        snapshot = snapshot.warning(*warnings)
    return snapshot.take(np.flatnonzero(matched == (verb == "keep")))


class _Recipe:
    """An expression whose `tensor(…)` names are filled from the matches of one pattern."""

    def __init__(self, lookup: Lookup, expression: expressions.Expression, pattern: Pattern) -> None:
        self.lookup, self.expression = lookup, expression
        named = (found for found in expressions.references(expression) if found != SUBJECT)
        self.fillers = {reference: pattern.filler(reference.name) for reference in named}

    def rows(self, captures: Captures, at: Mapping[str, int]) -> dict[Reference, int]:
        return {ref: self.lookup.row(ref.snapshot, fill(captures), at) for ref, fill in self.fillers.items()}

    def tensor(self, rows: Mapping[Reference, int]) -> Tensor:
        found = {ref: tensor_at(self.lookup.snapshot(ref.snapshot or None), row) for ref, row in rows.items()}
        return expressions.build(self.expression, found)


def _map(lookup: Lookup, pattern_node: n.Node, node: n.Node) -> Snapshot:
    snapshot, pattern, expression = lookup.own, _pattern(pattern_node), expressions.bind(node)
    recipe = _Recipe(lookup, expression, pattern)
    uses_subject = SUBJECT in expressions.references(expression)
    found, warnings = _matches(snapshot, "map", pattern)
    changed: dict[int, Tensor] = {}
    for row, captures in found.items():
        with _making(lambda: snapshot.catalog.label(row)):  # noqa: B023
            rows = recipe.rows(captures, coordinates_at(snapshot.catalog, row))
            changed[row] = recipe.tensor({SUBJECT: row, **rows} if uses_subject else rows)
    return (snapshot.with_tensors(changed) if changed else snapshot).warning(*warnings)


def _derive(lookup: Lookup, template: n.Node, node: n.Node) -> Snapshot:
    """The input with the most wildcards decides which tensors are made; the others must then exist."""
    snapshot, expression = lookup.own, expressions.bind(node)
    inputs = list(expressions.references(expression))
    if SUBJECT in inputs:
        raise TensorQLError("derive has no x", node.span, ["name each input: tensor('layers.{n}.weight')"])
    driver = max(inputs, key=lambda found: (len(Pattern(found.name).wildcards), found.snapshot is None))
    pattern, source = Pattern(driver.name), lookup.snapshot(driver.snapshot)
    recipe, fill = _Recipe(lookup, expression, pattern), pattern.filler(values.text(template, "a template"))
    found, warnings = _matches(source, "derive from", pattern)
    if not found:
        return snapshot.warning(*warnings)
    names, tensors, seq = [fill(captures) for captures in found.values()], [], []
    order = snapshot.catalog.column("seq")
    for name, (row, captures) in zip(names, found.items()):
        with _making(lambda: name):  # noqa: B023
            rows = recipe.rows(captures, coordinates_at(source.catalog, row))
            tensors.append(recipe.tensor(rows))
        own = [order[at] for reference, at in rows.items() if reference.snapshot is None]
        seq.append(max(own) if own else order.max(initial=NULL))
    drivers = source.catalog.take(np.array(list(found)))
    columns = {key: drivers.optional.get(key) for key in (*COORDINATES, "kind")}
    result = Snapshot.concat([snapshot, Snapshot.of(names, tensors, seq=seq, **columns)])
    if (clash := result.catalog.collision()) is not None:
        exists = clash[0] < len(snapshot.catalog)
        hint = "to change a tensor, use map" if exists else "use each wildcard of the inputs in the new name"
        raise TensorQLError(f"two tensors would be named '{result.catalog.label(clash[1])}'", hints=[hint])
    if "" in names:
        raise TensorQLError("a derived tensor would have an empty name", template.span)
    return result


def _gather(lookup: Lookup, pattern: n.Node, axis_node: n.Node) -> Snapshot:
    """A joined tensor takes the lowest rank, beside the replicated tensors that `[rank=0]` then picks."""
    snapshot, catalog, axis = lookup.own, lookup.own.catalog, values.integer(axis_node, "the axis")
    found, warnings = _matches(snapshot, "gather", _pattern(pattern))
    if not found:
        return snapshot.warning(*warnings)
    if "rank" not in catalog.coordinates:
        hint = "open the shards as one snapshot, as in 'rank{rank}.safetensors'"
        raise TensorQLError("gather joins shards over rank, and this snapshot has no rank", hints=[hint])
    ranks = catalog.optional["rank"].copy()
    keys = catalog.keys([key for key in catalog.coordinates if key != "rank"])
    shards: dict[Hashable, list[int]] = {}
    for row in sorted(found, key=ranks.__getitem__):
        shards.setdefault(keys[row], []).append(row)
    present = np.unique(ranks[ranks != NULL])
    if partial := [catalog.name[rows[0]] for rows in shards.values() if len(rows) < len(present)]:
        warnings.append(f"gathered from fewer than all {counted(len(present), 'rank')}: {some_of(partial)}")
    joined, kept = {}, np.ones(len(catalog), bool)
    for rows in shards.values():
        with _making(lambda: catalog.name[rows[0]]):  # noqa: B023
            parts = [tensor_at(snapshot, row) for row in rows]
            joined[rows[0]] = expressions.over(lambda parts: concatenated(parts, axis), parts)
        kept[rows[1:]], ranks[rows[0]] = False, present[0]
    result = snapshot.with_tensors(joined).with_columns(rank=ranks if len(found) < len(catalog) else None)
    return result.take(np.flatnonzero(kept)).warning(*warnings)


def _pick(lookup: Lookup, node: n.Node) -> Snapshot:
    """`ref['name']`: that tensor alone, at each of its coordinates."""
    catalog, name = lookup.own.catalog, values.text(node, "a tensor's name")
    if not len(rows := np.flatnonzero(catalog.name == name)):
        raise TensorQLError(f"there is no tensor '{name}'", hints=name_hints(name, catalog))
    return replace(lookup.own.take(rows), picked=True, plain_values={})


_STEPS: dict[str, Callable[..., Snapshot]] = {
    "rename": _rename,
    "rename_by_node": _rename_by_node,
    "keep": lambda lookup, *patterns: _filtered(lookup.own, "keep", patterns),
    "skip": lambda lookup, *patterns: _filtered(lookup.own, "skip", patterns),
    "map": _map,
    "derive": _derive,
    "gather": _gather,
    "pick": _pick,
}
