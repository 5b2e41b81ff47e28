"""The scanner turns a request into the stages that it still needs, given the cache, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.differences import Differences
from tensorql.aggregations.results import AggregateResults
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.execution.cache import CacheEntry, CacheSlot, StateCache
from tensorql.execution.executors.executor import Executor
from tensorql.execution.scan.merge_tree import MergeTree
from tensorql.execution.scan.stage import Stage, needs_tiles
from tensorql.execution.scan.task import ScanResult, ScanSpec, merge_results
from tensorql.jit.policy import compiles_job
from tensorql.planner.comparison import Comparison
from tensorql.planner.request import AggregateCall, Request

Claims = dict[CacheEntry, Array]
"""Claims flag, for each entry of the cache, the rows that it holds or that a planned stage will give it."""

States = dict[Aggregation, AggregateState]


@dataclass(frozen=True, eq=False)
class PhysicalScan:
    """A `PhysicalScan` is a request, the stages that must run for it, and where their states are kept."""

    request: Request
    stages: Sequence[Stage]
    slots: Mapping[AggregateCall, CacheSlot]

    def gather(self) -> States:
        """Return states whose ids count the request's result rows from 0, once the stages have run."""
        request = self.request
        states = {}
        place, ids = request.result_ids()
        for call in request.calls:
            slot = self.slots[call]
            aggregation = call.aggregation
            wanted = np.where(request.applies(call)[place], slot.rows(ids), NULL)
            state = (slot.entry.state or aggregation.merge([])).gather(wanted)
            states[aggregation] = state
            if isinstance(aggregation, Differences):
                fields = aggregation.fields(state.data)
                self._check_coverage(place[state.ids], fields["n_compared"] + fields["n_masked"])
        return states

    def _check_coverage(self, places: Array, counts: Array) -> None:
        """An element that a fault in the engine lost would otherwise look like one that agrees."""
        rows = self.request.rows
        expected = self.request.join.catalog.numel[rows] * self.request.comparable[rows]
        if (np.bincount(places, counts, len(rows)) != expected).any():
            raise RuntimeError("the scan did not cover every element exactly once")


@dataclass
class Scanner:
    executor: Executor
    cache: StateCache
    shortcuts: bool = True
    bytes_read: int = 0

    def lower(
        self,
        request: Request,
        claims: Claims,
        *,
        skips_by_digest: bool,
        shared: Sequence[Request] = (),
        rows_to_read: Array | None = None,
    ) -> PhysicalScan:
        """`shared` are other statements' requests, which are served too where a tensor is read anyway."""
        read = request if rows_to_read is None else replace(request, rows=rows_to_read)
        slots = self._slots(request)
        stages = list[Stage]()
        if request.join.one_sided and shared and _lacking(read, slots, {}, dict(claims)).any():
            # A scan of a pair yields either side's statistics too, but not the other way round.
            for other in shared:
                if other.join.compares(request.join.ref):
                    stages += self._plan(other, self._slots(other), [*shared, read], claims, skips_by_digest)
        stages += self._plan(read, slots, shared, claims, skips_by_digest)
        for call, slot in slots.items():
            if slot.entry.earlier is not None:
                wanted = slot.rows(request.rows[request.applies(call)])
                self.cache.was_reused |= bool(slot.entry.earlier[wanted].any())
        return PhysicalScan(request, stages, slots)

    def run(self, scan: PhysicalScan) -> States:
        for stage in scan.stages:
            if not stage.is_stored:
                result = self._run_stage(stage)
                self.bytes_read += result.bytes_read
                stage.store(result.states)
        return scan.gather()

    def _run_stage(self, stage: Stage) -> ScanResult:
        """The tasks run on the executor's workers, and each merge runs here as soon as its inputs are in."""
        in_pairs = any(call.aggregation.scratch for call in stage.spec.calls)
        tree = MergeTree[ScanResult](lambda results: merge_results(stage.spec, *results), in_pairs)
        with closing(self.executor.run(stage.tasks(), "scanning", stage.nbytes)) as results:
            for result in results:
                tree.add(result)
        return tree.root()

    def follow_up(self, request: Request) -> PhysicalScan:
        """Plan a scan that depends on what an earlier one found, and so cannot be planned ahead."""
        return self.lower(request, {}, skips_by_digest=self.shortcuts)

    def aggregate(
        self, comparison: Comparison, aggregations: Iterable[Aggregation], n_elements: int | None = None
    ) -> AggregateResults:
        """Plan and run a follow-up scan. `n_elements` are those of the whole statement."""
        request = comparison.request(aggregations)
        states = self.run(self.follow_up(replace(request, n_elements=n_elements or request.n_elements)))
        return comparison.results(source_of(states))

    def _plan(
        self,
        request: Request,
        slots: Mapping[AggregateCall, CacheSlot],
        shared: Sequence[Request],
        claims: Claims,
        skips_by_digest: bool,
    ) -> list[Stage]:
        foreign_calls = {}
        if shared and _lacking(request, slots, {}, dict(claims)).any():
            foreign_calls = self._calls_of_others(request, shared)
        slots = {**slots, **{call: self._slot(request, call) for call in foreign_calls}}
        lacking = _lacking(request, slots, foreign_calls, claims)
        compiled = compiles_job(self.executor.kernel, request.n_elements)
        choices = compiled, skips_by_digest, self.executor.kernel
        return [
            Stage(request, rows, ScanSpec(calls, *choices), [slots[call] for call in calls])
            for rows, calls in _passes(request, list(slots), lacking)
        ]

    def _slots(self, request: Request) -> dict[AggregateCall, CacheSlot]:
        return {call: self._slot(request, call) for call in request.calls}

    def _slot(self, request: Request, call: AggregateCall) -> CacheSlot:
        side = call.aggregation.only_side
        shareable = call.aggregation.SHAREABLE
        what: Hashable
        if side and shareable and not request.slices:
            snapshot, own_rows = request.join.side(side)
            identity = snapshot.identity
            n_rows = len(snapshot.catalog)
            what = call.on_side("ref")
        else:
            identity = request.join.identity
            n_rows = len(request.join)
            own_rows = None
            what = call, request.slices and request.slices.identity
        cache = self.cache if self.shortcuts and shareable and identity is not None else StateCache()
        return CacheSlot(cache.entry((identity, what), n_rows), own_rows)

    def _calls_of_others(self, request: Request, others: Sequence[Request]) -> dict[AggregateCall, Array]:
        """Return the further calls that `others` want of the request's tensors, with a flag for each row."""
        foreign_calls: dict[AggregateCall, Array] = {}
        for other in others:
            for call, theirs in self._slots(other).items():
                wanted = np.zeros(len(theirs.entry.done) + 1, bool)  # The last stands for an absent side.
                wanted[theirs.rows(other.rows[other.applies(call)])] = True
                for ours in {call.on_side(side): None for side in request.join.sides}:
                    slot = self._slot(request, ours)
                    if slot.entry is theirs.entry and ours not in request.calls:
                        foreign_calls[ours] = foreign_calls.get(ours, False) | wanted[slot.rows(request.rows)]
        return foreign_calls


def source_of(states: States) -> Callable[[Aggregation], AggregateState]:
    def source(aggregation: Aggregation) -> AggregateState:
        if aggregation not in states:
            raise LookupError(f"a metric reads {aggregation}, but does not list it in its `needs`")
        return states[aggregation]

    return source


def _lacking(
    request: Request,
    slots: Mapping[AggregateCall, CacheSlot],
    foreign_calls: Mapping[AggregateCall, Array],
    claims: Claims,
) -> Array:
    """Flag what is still to compute, with a row for each of the request's rows and a column for each slot."""
    lacking = np.zeros((len(request.rows), len(slots)), bool)
    for column, (call, slot) in enumerate(slots.items()):
        wanted = request.applies(call)
        if call in foreign_calls:  # Another statement's call is served only where reading happens anyway.
            wanted &= foreign_calls[call] & lacking[:, : len(request.calls)].any(axis=1)
        at = np.flatnonzero(wanted)
        # Across steps or ranks a tensor is in several pairs, and must be aggregated in only one.
        own, first = np.unique(slot.rows(request.rows[at]), return_index=True)
        claimed = claims.get(slot.entry, slot.entry.done).copy()
        claims[slot.entry] = claimed
        lacking[at[first[~claimed[own]]], column] = True
        claimed[own] = True
    return lacking


def _passes(
    request: Request, calls: Sequence[AggregateCall], lacking: Array
) -> Iterator[tuple[Array, tuple[AggregateCall, ...]]]:
    """Yield rows that lack the same calls, with those of the calls that one pass over them can serve."""
    comparable = request.comparable[request.rows]
    tiled = np.full(len(request.rows), bool(request.slices))
    if any(call.aggregation.NEEDS_BLOCKS for call in calls):
        tiled[comparable] |= needs_tiles(request, request.rows[comparable], request.join.sides)
    packed = np.packbits(np.column_stack([lacking, comparable, tiled]), axis=1)
    kinds = packed.view(f"V{packed.shape[1]}").reshape(-1)
    _, firsts, kind_of_row = np.unique(kinds, return_index=True, return_inverse=True)
    for kind, first in enumerate(firsts.tolist()):
        passes: dict[Hashable, list[AggregateCall]] = {}
        for call in compress(calls, lacking[first]):
            aggregation = call.aggregation
            together = comparable[first] and not (aggregation.NEEDS_BLOCKS and tiled[first])
            key = None if together else (aggregation.only_side, aggregation.NEEDS_BLOCKS)
            passes.setdefault(key, []).append(call)
        for group in passes.values():
            yield request.rows[kind_of_row == kind], tuple(group)
