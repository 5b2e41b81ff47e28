"""A step's declared precision is what the runtimes and the user can tell of its arithmetic."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorql.capture.recorder import GRADIENT, NOISE, WEIGHTS
from tensorql.core.boxes import long_sizes
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.locate.sides import Sides
from tensorql.relational.join import Join
from tensorql.trace.parts import width_of
from tensorql.trace.precision import (
    EXACT,
    FLOAT8,
    INT8,
    INTEGER_RANGE,
    Precision,
    precision_named,
    precision_of,
)


@dataclass(frozen=True)
class Declared:
    types: Precision
    """`types` is the coarsest type that the step's inputs, values and weights have. It sets the floor."""
    arithmetic: Precision
    """`arithmetic` adds what a scheme and the user declare. It bounds noise, but no smooth error."""
    is_known: bool
    """`is_known` says whether either side tells what feeds the step."""
    n_terms: int = 1
    """A gradient may be a plain sum over this many rows, which torch takes in the gradient's own type."""


def declared_precisions(sides: Sides, join: Join) -> list[Declared]:
    """Return one for each row of a join of the two sides."""
    paired = set(sides.alignment.port_names)
    unproven = sides.weights.unproven
    of_weights = {
        step: max((unproven or {}).get(name, EXACT) for name in names)
        for step, names in _facts(sides, WEIGHTS)
    }
    # Unless the steps name their weights, any of them may use the coarsest that is unproven.
    everywhere = max(unproven.values()) if unproven and not of_weights else EXACT
    floors = _coarsest(join, paired, of_weights)
    noises = dict(_facts(sides, NOISE))
    of_kernels = _coarsest(join, paired, noises) if noises else floors
    has_inputs = [
        join.of_side(side, join.side(side)[0].catalog.column("inputs"), None) for side in join.sides
    ]
    # One step of the port may stand for several of the reference, of which the first has the weight.
    steps = [sides.alignment.port_names.get(name, name) for name in join.catalog.name]
    nodes = zip(steps, join.catalog.column("node"))
    schemes = {step: sides.weights.schemes[node] for step, node in nodes if node in sides.weights.schemes}
    lookups = {sides.alignment.port_names.get(name) for name in _lookups(sides)} if schemes else set()
    n_terms = _n_terms(sides)
    declared = []
    for row, types in enumerate(floors):
        if unproven is not None and types.epsilon:
            types = max(types, everywhere, sides.declared)
        arithmetic = max(types, of_kernels[row], sides.declared) if types.epsilon else types
        if scheme := schemes.get(steps[row]):
            # Kernels for quantised weights round their inputs too, but to no fewer than 8 bits.
            arithmetic = max(arithmetic, FLOAT8 if scheme is FLOAT8 else INT8)
            if steps[row] in lookups:
                # Decoding rounds at the size of a group's largest value, and no nudge can measure that.
                types = Precision(types.epsilon * INTEGER_RANGE, types.name)
        is_known = any(side[row] is not None for side in has_inputs)
        declared.append(Declared(types, arithmetic, is_known, n_terms.get(join.catalog.name[row], 1)))
    return declared


def _n_terms(sides: Sides) -> dict[str, int]:
    """A matrix's gradient is a product, which kernels sum in float32, unless it is an embedding's."""
    graph = sides.graphs[0]
    lookups = _lookups(sides) if sides.results.gradients else set()
    found = {}
    for (name, _), facts in sides.reference_run.facts.items():
        if name in sides.results.gradients:
            n_columns = next(iter(graph.shapes[graph.index[name]]), 1)
            above = [graph.index[each] for each in facts[GRADIENT].above if each in graph.index]
            steps = {graph.names[at].removesuffix(":grad") for at in above}
            if len(long_sizes(graph.shapes[graph.index[name]])) > 1 and steps.isdisjoint(lookups):
                continue
            counts = (graph.sizes[at] // max(1, min(n_columns, width_of(graph.shapes[at]))) for at in above)
            found[name] = sum(counts)
    return found


def _coarsest(join: Join, paired: set[str], of_steps: Mapping[str, Precision]) -> list[Precision]:
    sides = (join.of_side(side, _types(join.side(side)[0], paired, of_steps), EXACT) for side in join.sides)
    return list(map(max, *sides))


def _lookups(sides: Sides) -> set[str]:
    """Name the steps of the reference that no float feeds, such as an embedding."""
    catalog = sides.reference_run.trace.catalog
    floats = set(catalog.name[catalog.by_dtype(lambda dtype: dtype.inexact)].tolist())
    inputs = zip(catalog.name.tolist(), catalog.column("inputs").tolist())
    return {name for name, text in inputs if text is not None and floats.isdisjoint(json.loads(text))}


def _facts(sides: Sides, fact: str) -> Iterator[tuple[str, Any]]:
    """Yield each step of either side that has this fact, under the name that it has in a join."""
    ours: dict[str, list[str]] = {}
    for pair in sides.alignment.pairs:
        ours.setdefault(pair.port, []).append(pair.reference)
    for run in (sides.reference_run, sides.port_run):
        for (name, _), facts in run.facts.items():
            names = ours.get(name, [f"port:{name}"]) if run is sides.port_run else [name]
            yield from ((each, facts[fact]) for each in names if fact in facts)


def _types(trace: Snapshot, paired: set[str], of_steps: Mapping[str, Precision]) -> Array:
    """Return the coarsest type on the way to each row, from the paired steps that feed it on."""
    catalog = trace.catalog
    named = catalog.column("precision")
    inputs = catalog.column("inputs")
    found = [EXACT] * len(catalog)
    passed_on: dict[str, Precision] = {}
    previous = EXACT
    for row in catalog.default_order.tolist():
        name = catalog.name[row]
        stored = precision_of(catalog.dtype(row))
        own = precision_named(named[row]) if named[row] else stored
        feeding = (
            [previous]
            if inputs[row] is None
            else [passed_on.get(each, EXACT) for each in json.loads(inputs[row])]
        )
        found[row] = max(stored, own, of_steps.get(name, EXACT), *feeding)
        previous = stored if name in paired and stored.epsilon else found[row]
        passed_on[name] = previous
    return objects(found)
