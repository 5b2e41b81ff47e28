"""Noise is measured on the port itself.

Both sides take the values x, then x + δ, then x - δ. A bug's error is a smooth function of the input, and
rounding is not. So the second difference of the three errors is the step's own noise, whatever arithmetic it
uses, and what they have in common is its bug.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.locate.perturbation import Nudge, is_continuous, nudged
from tensorql.locate.runs import Change
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Key, Plan, tensors_by_key
from tensorql.trace.parts import ErrorProfile, Scale, difference

_PURPOSE = "measuring the port's noise"


@dataclass(frozen=True)
class Measurement:
    noise: ErrorProfile
    persistent: ErrorProfile
    """`persistent` is the part of the error that is there whichever way the inputs were nudged."""
    response: ErrorProfile
    """`response` is what the first nudge does to the reference."""


def nudged_steps(
    sides: Sides, values: Snapshot, fed: Collection[str], keys: Collection[Key], nudge: Nudge
) -> dict[Key, list[Tensor]]:
    """Return each step of the reference and of the port on x + δ, and then on x - δ."""
    names = {name for name, _ in keys}
    inputs = inputs_of(sides, names, fed)
    catalog = values.catalog
    rows = [row for row, name in enumerate(catalog.name) if name in inputs and catalog.readable[row]]
    rows = [row for row in rows if is_continuous(values.tensor(row))]
    runs = []
    for sign in (1, -1):
        changed = {}
        for row in rows:
            tensor = values.tensor(row)
            changed[row] = sides.runner.tape.append(tensor.dtype, tensor.shape, nudged(tensor, nudge, sign))
        plan = Plan(values.with_tensors(changed) if changed else values, names.__contains__)
        for run in (sides.run_reference, sides.run_port):
            runs.append(tensors_by_key(run(_PURPOSE, plan, _nudging(nudge, sign))))
    return {key: [run[key] for run in runs] for key in keys if all(key in run for run in runs)}


def inputs_of(sides: Sides, names: Collection[str], fed: Collection[str]) -> set[str]:
    """Name the paired steps that feed these, or all if that is not known.

    A step that was used before it could be `fed` passes on its own inputs.
    """
    paired = set(sides.alignment.port_names)
    inputs: set[str] = set()
    for graph in (graph for graph in sides.graphs if graph.is_known):
        steps = [graph.index[name] for name in names if name in graph.index]
        if not all(graph.has_inputs[step] for step in steps):
            return paired
        stops = {graph.index[name] for name in fed if name in graph.index}
        inputs.update(graph.names[step] for step in graph.upstream(steps, stops))
    return inputs & paired if any(graph.is_known for graph in sides.graphs) else paired


def _nudging(nudge: Nudge, sign: int) -> Change:
    def change(tensor: Tensor) -> Array | None:
        if not is_continuous(tensor):
            return None
        stored = np.concatenate(list(nudged(tensor, nudge, sign)))
        return tensor.dtype.to_numpy(stored).reshape(tensor.shape)

    return change


def measure(scale: Scale, port: Tensor, nudges: Sequence[Tensor]) -> Measurement:
    """`nudges` holds the four tensors that `nudged_steps` gives, for each of one or more δ."""

    def errors(reference: Array, actual: Array, *blocks: Array) -> tuple[Array, Array, Array]:
        error = difference(actual, reference)
        persistent = error
        squares = np.zeros_like(error)
        for mean in _means(blocks):
            # A nudge that leads to an overflow, or out of a function's domain, tells nothing.
            mean = np.where(np.isfinite(mean), mean, error)
            squares += np.square(mean - error)
            persistent = np.clip(persistent, np.minimum(mean, 0), np.maximum(mean, 0))
        response = np.nan_to_num(difference(blocks[0], blocks[2]), posinf=0, copy=False) / 2
        # The mean of two errors less a third has 1.5 times the variance of one.
        return np.sqrt(squares / (1.5 * len(blocks) / 4)), persistent, response

    return Measurement(*scale.profiles([port, *nudges], errors))


def _means(blocks: Sequence[Array]) -> Iterator[Array]:
    for at in range(0, len(blocks), 4):
        ours_above, theirs_above, ours_below, theirs_below = blocks[at : at + 4]
        yield (difference(theirs_above, ours_above) + difference(theirs_below, ours_below)) / 2
