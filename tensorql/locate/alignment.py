"""An alignment says which step of the port is which step of the reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorql.core.catalog import Catalog
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import NONFINITE
from tensorql.locate.anchors import Anchors
from tensorql.locate.results import ResultPairs
from tensorql.locate.runs import Run, Runner
from tensorql.locate.shared_steps import renumbered_steps
from tensorql.locate.step_pairs import StepPair, as_reference, for_replay, names_settle_it
from tensorql.locate.step_search import StepSearch
from tensorql.locate.tape import Plan, rows_where
from tensorql.locate.weight_pairs import WeightPair
from tensorql.runtimes.runtime import Runtime
from tensorql.trace.graph import TraceGraph

RESEMBLING = 0.5
"""Two free runs are on the same course while no step is further off than this."""


@dataclass(frozen=True, eq=False)
class Alignment:
    reference: Catalog
    port: Catalog
    pairs: tuple[StepPair, ...]

    @cached_property
    def guessed(self) -> set[str]:
        """Name the steps that were paired by their values."""
        return {pair.reference for pair in self.pairs if pair.layout is not None and not pair.is_certain}

    @cached_property
    def port_names(self) -> dict[str, str]:
        return {pair.reference: pair.port for pair in self.pairs}

    @cached_property
    def gradients(self) -> set[str]:
        return set(self.reference.name[self.reference.column("kind") == "grad"].tolist())

    def without(self, names: Collection[str]) -> Alignment:
        """Take away the pairs of these steps of the reference."""
        gone = set(names)
        return replace(
            self, pairs=tuple(pair for pair in self.pairs if gone.isdisjoint((pair.reference, pair.of)))
        )

    def as_reference(self, trace: Snapshot) -> Snapshot:
        """Put a run of the port under the reference's names and layouts. Steps with no pair get `port:`."""
        return as_reference(self.reference, self.pairs, trace)

    def for_reference(self, values: Snapshot) -> Snapshot:
        """Return those of the values, which have the reference's names, that the reference can be fed.

        Where one step of an engine does the work of several in a row, only the last of those is.
        """
        last = {pair.port: pair for pair in self.pairs}
        fed = {pair.reference for pair in self.pairs if last[pair.port] is pair or not pair.is_certain}
        return rows_where(values, (name in fed for name in values.catalog.name))

    def for_port(self, values: Snapshot) -> Snapshot:
        return for_replay(values, self.port, self.pairs)


def align(
    runner: Runner,
    run: Run,
    port_run: Run,
    runtime: Runtime,
    results: ResultPairs,
    weights: Sequence[WeightPair],
) -> Alignment:
    """Pair the steps of two free runs: by these weights, by name, or else by value, in more runs."""
    reference = run.trace
    port = port_run.trace
    ours = TraceGraph(reference.catalog)
    theirs = TraceGraph(port.catalog)
    of_results = [StepPair(name, partner) for name, partner in results.port_names.items()]
    reserved = (
        {*results.port_names, *results.unpaired[0]},
        {*results.port_names.values(), *results.unpaired[1]},
    )
    has_steps = all(set(graph.names) - names for graph, names in zip((ours, theirs), reserved))
    if not has_steps:
        pairs = []
    elif weights and (anchors := Anchors((run, port_run), weights, reserved)).are_enough():
        pairs = anchors.pairs()
    elif names_settle_it(ours, theirs, reserved, lambda: _share_resembling(runner, run.values, port)):
        # Steps such as an expert's come and go with the routing, so the reference's own run may lack them.
        unpaired = {*reserved[0], *reserved[1], *renumbered_steps(reference.catalog, port.catalog)}
        pairs = [StepPair(name, name) for name in theirs.names if name not in unpaired]
    else:
        sizes = set(ours.sizes)
        comparable = {name for name, size in zip(theirs.names, theirs.sizes) if size in sizes}

        def run_port(feed: Snapshot) -> Snapshot:
            return runner.record(runtime, "pairing steps", Plan(feed, comparable.__contains__)).trace

        pairs = StepSearch(run.values, port, (ours, theirs), run_port, results.port_names, reserved).pairs()
    flags = _flags(reference.catalog) | _flags(port.catalog)
    steps = [pair for pair in pairs if pair.reference not in flags]
    return Alignment(reference.catalog, port.catalog, (*steps, *of_results))


def _flags(catalog: Catalog) -> set[str]:
    """Name the options of a call, such as `use_cache`. They may differ on purpose, and their effects show."""
    return {
        name for name, shape in zip(catalog.name, catalog.shape) if name.startswith("input:") and not shape
    }


def _share_resembling(runner: Runner, reference: Snapshot, port: Snapshot) -> float:
    _, found = runner.compare(reference, port)
    errors = found.rel_l2[found.status > NONFINITE]
    return float(np.mean(errors < RESEMBLING)) if len(errors) else 0.0
