"""Once steps are paired, each side's runs can be put in the other's names and layouts."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorql.core.boxes import Shape, long_sizes
from tensorql.core.catalog import Catalog, objects
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.locate.axis_order import AxisOrder
from tensorql.trace.graph import TraceGraph, first_rows

_MOST = 0.9

_Target = tuple[str, AxisOrder | None]


@dataclass(frozen=True)
class StepPair:
    reference: str
    port: str
    layout: AxisOrder | None = None
    """None leaves both tensors as they are."""
    repeats: tuple[str, ...] = ()
    """At these steps the port computes the same thing again, so they must be replayed too."""
    is_certain: bool = False
    """`is_certain` says that it has a layout, and yet was not paired by its values."""
    of: str | None = None
    """A pair of gradients stands and falls with the pair of this step."""


def names_settle_it(
    reference: TraceGraph,
    port: TraceGraph,
    results: Sequence[set[str]],
    share_resembling: Callable[[], float],
) -> bool:
    """Tell whether steps of one name are the same step, and few others are left to pair.

    Names that are counted as they come, such as `mul@3`, all shift where one side has a step more. So either
    the graphs or the values must bear the names out.
    """
    n_ours, n_theirs = (len(set(graph.names) - names) for graph, names in zip((reference, port), results))
    names = [name for name in reference.names if name in port.index and name not in results[0]]
    shared = {reference.index[name]: port.index[name] for name in names}
    if len(shared) < _MOST * min(n_ours, n_theirs):
        return False
    for ours, theirs in shared.items():
        has_same_size = reference.sizes[ours] == port.sizes[theirs]
        has_same_axes = long_sizes(reference.shapes[ours]) == long_sizes(port.shapes[theirs])
        if has_same_size and not has_same_axes and reference.kinds[ours] != "input":
            return False
    if len(shared) == n_ours == n_theirs or not (reference.is_known and port.is_known):
        return True
    return _have_one_graph(reference, port, shared) or share_resembling() >= _MOST


def _have_one_graph(reference: TraceGraph, port: TraceGraph, shared: Mapping[int, int]) -> bool:
    of_reference = reference.nearest_among(shared)
    of_port = port.nearest_among(set(shared.values()))
    for ours, theirs in shared.items():
        parents = {shared[parent] for parent in of_reference[ours]}
        if reference.ops[ours] != port.ops[theirs] or parents != of_port[theirs]:
            return False
    return True


def for_replay(reference: Snapshot, port: Catalog, pairs: Sequence[StepPair]) -> Snapshot:
    """Return the reference's paired tensors, under the names and in the layouts of the port.

    A step of the port is in two pairs where the port leaves a step out, and then the later pair counts.
    """
    targets: dict[str, list[_Target]] = {}
    sources = {name: pair for pair in pairs for name in pair.repeats} | {pair.port: pair for pair in pairs}
    for name, pair in sources.items():
        targets.setdefault(pair.reference, []).append((name, pair.layout))
    return _converted(reference, targets, port, AxisOrder.as_port)


def as_reference(reference: Catalog, pairs: Sequence[StepPair], trace: Snapshot) -> Snapshot:
    """Return `trace` under the reference's names and layouts. Steps with no pair get `port:`."""
    renamed = {name: f"port:{name}" for name in trace.catalog.name}
    renamed |= {pair.port: pair.reference for pair in pairs}
    targets: dict[str, list[_Target]] = {}
    for pair in pairs:
        targets.setdefault(pair.port, []).append((pair.reference, pair.layout))
    catalog = trace.catalog
    for name in catalog.name:
        targets.setdefault(name, [(renamed.get(name, name), None)])
    inputs = [
        text and json.dumps([renamed.get(name, name) for name in json.loads(text)])
        for text in catalog.column("inputs").tolist()
    ]
    return _converted(trace.with_columns(inputs=inputs), targets, reference, AxisOrder.as_reference)


def _converted(
    trace: Snapshot,
    targets: Mapping[str, Sequence[_Target]],
    other: Catalog,
    convert: Callable[[AxisOrder, Tensor, Shape], Tensor],
) -> Snapshot:
    """Give a row for each of a tensor's new names, in the shape that this name has in `other` at its step."""
    found = [
        (row, *target) for row, name in enumerate(trace.catalog.name) for target in targets.get(name, ())
    ]
    trace = trace.take(np.array([row for row, _, _ in found], np.int64))
    names = [name for _, name, _ in found]
    firsts = first_rows(other)
    of_step = {key: row for row, key in enumerate(other.keys(["step"]))}
    steps = trace.catalog.column("step").tolist()
    changed = {}
    for row, (_, name, layout) in enumerate(found):
        if layout and trace.catalog.readable[row]:
            shape = other.shape[of_step.get((name, steps[row]), firsts[name])]
            if layout != AxisOrder() or long_sizes(shape) != long_sizes(trace.catalog.shape[row]):
                changed[row] = convert(layout, trace.tensor(row), shape)
    trace = replace(trace, catalog=replace(trace.catalog, name=objects(names)))
    return trace.with_tensors(changed) if changed else trace
