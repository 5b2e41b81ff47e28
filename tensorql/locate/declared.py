"""A step's declared precision is what the runtimes and the user can tell of its arithmetic."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from tensorql.capture.recorder import WEIGHTS
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.snapshot import Snapshot
from tensorql.locate.sides import Sides
from tensorql.relational.join import Join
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


def declared_precisions(sides: Sides, join: Join) -> list[Declared]:
    """Return one for each row of a join of the two sides."""
    paired = set(sides.alignment.port_names)
    unproven = sides.weights.unproven
    of_steps = _of_unproven_weights(sides)
    # Unless the steps name their weights, any of them may use the coarsest that is unproven.
    everywhere = max(unproven.values(), default=EXACT) if unproven and of_steps is None else EXACT
    of_sides = [
        join.of_side(side, _types(join.side(side)[0], paired, of_steps or {}), EXACT) for side in join.sides
    ]
    has_inputs = [
        join.of_side(side, join.side(side)[0].catalog.column("inputs"), None) for side in join.sides
    ]
    # One step of the port may stand for several of the reference, of which the first has the weight.
    steps = [sides.alignment.port_names.get(name, name) for name in join.catalog.name]
    nodes = zip(steps, join.catalog.column("node"))
    schemes = {step: sides.weights.schemes[node] for step, node in nodes if node in sides.weights.schemes}
    lookups = {sides.alignment.port_names.get(name) for name in _lookups(sides)} if schemes else set()
    declared = []
    for row, types in enumerate(map(max, *of_sides)):
        if unproven is not None and types.epsilon:
            types = max(types, everywhere, sides.declared)
        arithmetic = max(types, sides.declared) if types.epsilon else types
        if scheme := schemes.get(steps[row]):
            # Kernels for quantised weights round their inputs too, but to no fewer than 8 bits.
            arithmetic = max(arithmetic, FLOAT8 if scheme is FLOAT8 else INT8)
            if steps[row] in lookups:
                # Decoding rounds at the size of a group's largest value, and no nudge can measure that.
                types = Precision(types.epsilon * INTEGER_RANGE, types.name)
        declared.append(Declared(types, arithmetic, any(side[row] is not None for side in has_inputs)))
    return declared


def _lookups(sides: Sides) -> set[str]:
    """Name the steps of the reference that no float feeds, such as an embedding."""
    catalog = sides.reference_run.trace.catalog
    floats = set(catalog.name[catalog.by_dtype(lambda dtype: dtype.inexact)].tolist())
    inputs = zip(catalog.name.tolist(), catalog.column("inputs").tolist())
    return {name for name, text in inputs if text is not None and floats.isdisjoint(json.loads(text))}


def _of_unproven_weights(sides: Sides) -> dict[str, Precision] | None:
    """Return the coarsest such scheme that each step uses, or None if no step names its weights."""
    unproven = sides.weights.unproven or {}
    ours = {pair.port: pair.reference for pair in sides.alignment.pairs}
    found = {}
    for run in (sides.reference_run, sides.port_run):
        for (name, _), facts in run.facts.items():
            if WEIGHTS in facts:
                step = ours.get(name, f"port:{name}") if run is sides.port_run else name
                found[step] = max(unproven.get(weight, EXACT) for weight in facts[WEIGHTS])
    return found or None


def _types(trace: Snapshot, paired: set[str], of_weights: Mapping[str, Precision]) -> Array:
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
        found[row] = max(stored, own, of_weights.get(name, EXACT), *feeding)
        previous = stored if name in paired and stored.epsilon else found[row]
        passed_on[name] = previous
    return objects(found)
