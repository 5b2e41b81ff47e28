"""A step's declared precision is what the runtimes and the user can tell of its arithmetic."""

from __future__ import annotations

import json
from dataclasses import dataclass

from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.snapshot import Snapshot
from tensorql.locate.sides import Sides
from tensorql.relational.join import Join
from tensorql.trace.precision import EXACT, FLOAT8, INT8, Precision, precision_named, precision_of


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
    of_sides = [join.of_side(side, _types(join.side(side)[0], paired), EXACT) for side in join.sides]
    has_inputs = [
        join.of_side(side, join.side(side)[0].catalog.column("inputs"), None) for side in join.sides
    ]
    unproven = sides.weights.unproven
    nodes = join.catalog.column("node")
    declared = []
    for row, types in enumerate(map(max, *of_sides)):
        if unproven is not None and types.epsilon:
            types = max(types, unproven, sides.declared)
        arithmetic = max(types, sides.declared) if types.epsilon else types
        if scheme := sides.weights.schemes.get(nodes[row]):
            # Kernels for quantised weights round their inputs too, but to no fewer than 8 bits.
            arithmetic = max(arithmetic, FLOAT8 if scheme is FLOAT8 else INT8)
        declared.append(Declared(types, arithmetic, any(side[row] is not None for side in has_inputs)))
    return declared


def _types(trace: Snapshot, paired: set[str]) -> Array:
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
        found[row] = max(stored, own, *feeding)
        previous = stored if name in paired and stored.epsilon else found[row]
        passed_on[name] = previous
    return objects(found)
