"""Both sides are run here on the same values, and their steps come back under the same names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorql.capture.recorder import UNDEFINED_ROWS, Row
from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.locate.alignment import Alignment
from tensorql.locate.results import ResultPairs
from tensorql.locate.runs import Change, Run, Runner
from tensorql.locate.settings import Setting
from tensorql.locate.tape import Key, Plan
from tensorql.locate.weights import WeightProof
from tensorql.runtimes.runtime import Runtime
from tensorql.trace.graph import TraceGraph
from tensorql.trace.precision import Precision
from tensorql.trace.tokens.alignment import TokenAlignment


@dataclass(frozen=True, eq=False)
class Sides:
    runner: Runner
    reference: Runtime | None
    """`reference` is None for a recorded snapshot, which cannot be run."""
    port: Runtime
    reference_run: Run
    port_run: Run
    """These two are the free runs, in which each side has its own weights and its own values."""
    alignment: Alignment
    results: ResultPairs
    weights: WeightProof
    declared: Precision
    """`declared` is what the user gave as `precision`."""
    settings: Sequence[Setting] = ()
    """`settings` holds those that differ."""
    tokens: TokenAlignment | None = None
    """`tokens` is set if the sides hold the same tokens in other shapes. Both runs are then joined."""

    @cached_property
    def port_trace(self) -> Snapshot:
        """Return the port's free run under the reference's names."""
        return self.alignment.as_reference(self.port_run.trace)

    @cached_property
    def graphs(self) -> tuple[TraceGraph, TraceGraph]:
        """Both have the reference's names."""
        return TraceGraph(self.reference_run.trace.catalog), TraceGraph(self.port_trace.catalog)

    def unpaired_before(self, graph: TraceGraph, name: str) -> list[int]:
        """Return the steps of one side that lie between a step and the paired ones that feed it."""
        paired = {graph.index[each] for each in self.alignment.port_names if each in graph.index}
        return sorted(graph.upstream([graph.index[name]], paired) - paired) if name in graph.index else []

    def undefined_rows(self, key: Key, shape: Shape) -> Array | None:
        """Flag the rows of a step that the masks of both sides make meaningless."""
        name, number = key
        ours = self.reference_run.facts.get(key, {}).get(UNDEFINED_ROWS)
        port_key = self.alignment.port_names.get(name, ""), number
        theirs = self.port_run.facts.get(port_key, {}).get(UNDEFINED_ROWS)
        if ours is None or theirs is None or not ours.shape == theirs.shape == shape[:-1]:
            return None
        return np.ravel(ours & theirs) if 1 < shape[-1] <= BLOCK else None

    def without(self, names: Collection[str]) -> Sides:
        return replace(self, alignment=self.alignment.without(names))

    def traces_on(self, values: Snapshot, unfed: Collection[str] = ()) -> tuple[Snapshot, Snapshot]:
        """Return both sides' steps, where each step takes these values, but for those that are `unfed`.

        A side whose own free run the values are need not run again.
        """
        fed = self.alignment.without(unfed)
        ours = values
        theirs = values
        is_of_port = values is self.port_trace
        if self.reference and (is_of_port or self.reference in self.weights.borrowers):
            plan = Plan(fed.for_reference(values), expected=frozenset(self.alignment.port_names))
            ours = self.runner.record(self.reference, "replaying the reference", plan).trace
            # A step that the reference used before it could take its value stays the port's own too.
            fed = fed.without(ours.catalog.name[np.equal(ours.catalog.column("replayed"), np.array(None))])
        if not is_of_port or self.port in self.weights.borrowers:
            plan = Plan(fed.for_port(values), expected=frozenset(self.alignment.port_names.values()))
            theirs = self.alignment.as_reference(
                self.runner.record(self.port, "replaying the port", plan).trace
            )
        if values is ours or values is theirs:
            return ours, theirs
        return _with_own_mark(ours), _with_own_mark(theirs)

    def run_reference(self, purpose: str, plan: Plan, change: Change | None = None) -> Snapshot:
        assert self.reference is not None
        feed = plan.feed and self.alignment.for_reference(plan.feed)
        expected = frozenset(self.alignment.port_names)
        return self.runner.record(
            self.reference, purpose, replace(plan, feed=feed, expected=expected), change
        ).trace

    def run_port(self, purpose: str, plan: Plan, change: Change | None = None) -> Snapshot:
        """The plan and the trace that is returned have the reference's names."""
        ours = {pair.port: pair.reference for pair in self.alignment.pairs}
        kept = {pair.port for pair in self.alignment.pairs if plan.keeps(pair.reference)}

        def shake(row: Row) -> float | Array:
            return plan.shake(replace(row, name=ours.get(row.name, f"port:{row.name}")))

        def keeps(name: str) -> bool:
            return name in kept or (name not in ours and plan.keeps(f"port:{name}"))

        feed = plan.feed and self.alignment.for_port(plan.feed)
        own = replace(plan, feed=feed, keeps=keeps, shake=shake, expected=frozenset(ours))
        return self.alignment.as_reference(self.runner.record(self.port, purpose, own, change).trace)

    def run_either(self, purpose: str, plan: Plan, change: Change | None = None) -> Snapshot:
        """Run the reference if it can be run, since it has no fault, and otherwise the port."""
        run = self.run_reference if self.reference else self.run_port
        return run(purpose, plan, change)


def _with_own_mark(trace: Snapshot) -> Snapshot:
    """Where both sides were fed a third run's values, a step counts as replayed only if both took them."""
    return trace.with_columns(replayed=[mark and "fed" for mark in trace.catalog.column("replayed")])
