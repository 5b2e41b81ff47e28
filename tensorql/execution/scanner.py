"""Serves requests for partials: from the cache where it can, else by one scan that also serves later ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.compiled import worthwhile
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.execution.cache import Entry, StateCache
from tensorql.execution.executor import Executor
from tensorql.execution.request import Request
from tensorql.execution.scan_task import Accumulator, AggregateCall, ScanSpec, ScanTask
from tensorql.execution.stage import Stage


@dataclass(frozen=True, eq=False)
class _Ledger:
    """Where one measure of a request is kept. Statistics belong to their snapshot, not to a pair."""

    entry: Entry
    own_rows: Array | None
    """From the pairing's rows to the snapshot's; None if the entry is the pairing's."""

    def rows(self, rows: Array) -> Array:
        return rows if self.own_rows is None else self.own_rows[rows]


@dataclass
class Scanner:
    executor: Executor
    cache: StateCache
    kernel: str = "auto"
    shortcuts: bool = True
    announced: list[Request] = field(default_factory=list)
    """What later statements of the script will ask for."""
    bytes_read: int = 0

    def measure(self, request: Request) -> dict[AggregateCall, AggregateState]:
        """Partials whose ids count the request's result rows from 0."""
        if request.join.one_sided and self.shortcuts and _lacking(request, self._ledgers(request), {}).any():
            # A scan of a pair yields either side's statistics too, but not the other way round.
            for later in self.announced:
                if later.join.compares(request.join.ref):
                    self._fill(later, [*self.announced, request])
        ledgers, found = self._fill(request, self.announced), {}
        place, ids = request.result_ids()
        for measure in request.measures:
            wanted = np.where(request.applies(measure)[place], ledgers[measure].rows(ids), NULL)
            found[measure] = (ledgers[measure].entry.state or measure.aggregation.merge([])).gather(wanted)
        return found

    def tasks(self, request: Request) -> Iterator[ScanTask]:
        """The tasks that `measure` would run."""
        jobs = self._jobs(request, request.measures, _lacking(request, self._ledgers(request), {}))
        return (task for job in jobs for task in job.tasks())

    def _fill(self, request: Request, others: Sequence[Request]) -> dict[AggregateCall, _Ledger]:
        ledgers = self._ledgers(request)
        lacking = _lacking(request, ledgers, {})
        if lacking.any() and (wishes := self._wishes(request, others)):
            ledgers |= {measure: self._ledger(request, measure) for measure in wishes}
            lacking = _lacking(request, ledgers, wishes)
        for job in self._jobs(request, list(ledgers), lacking):
            accumulators = [Accumulator(measure.aggregation) for measure in job.method.measures]
            for scanned in self.executor.run(job.tasks(), "scanning", job.nbytes):
                self.bytes_read += scanned.bytes_read
                for accumulator, state in zip(accumulators, scanned.state):
                    accumulator.add(state)
            for measure, accumulator in zip(job.method.measures, accumulators):
                ledger, state = ledgers[measure], accumulator.result()
                ledger.entry.add(ledger.rows(job.rows), AggregateState(ledger.rows(state.ids), state.data))
        return ledgers

    def _ledgers(self, request: Request) -> dict[AggregateCall, _Ledger]:
        return {measure: self._ledger(request, measure) for measure in request.measures}

    def _ledger(self, request: Request, measure: AggregateCall) -> _Ledger:
        side, shareable = measure.aggregation.only_side, measure.aggregation.SHAREABLE
        what: Hashable
        if side and shareable and not request.slices:
            snapshot, own_rows = request.join.side(side)
            identity, n_rows, what = snapshot.identity, len(snapshot.catalog), measure.on_side("ref")
        else:
            identity, n_rows, own_rows = request.join.identity, len(request.join), None
            what = measure, request.slices and request.slices.identity
        cache = self.cache if self.shortcuts and shareable and identity is not None else StateCache()
        return _Ledger(cache.entry((identity, what), n_rows), own_rows)

    def _wishes(self, request: Request, others: Sequence[Request]) -> dict[AggregateCall, Array]:
        """The further measures that `others` want of the request's tensors, each with a flag for each row."""
        wishes: dict[AggregateCall, Array] = {}
        for other in others:
            for measure, theirs in self._ledgers(other).items():
                wanted = np.zeros(len(theirs.entry.done) + 1, bool)  # The last stands for an absent side.
                wanted[theirs.rows(other.rows[other.applies(measure)])] = True
                for ours in {measure.on_side(side): None for side in request.join.sides}:
                    ledger = self._ledger(request, ours)
                    if ledger.entry is theirs.entry and ours not in request.measures:
                        wishes[ours] = wishes.get(ours, False) | wanted[ledger.rows(request.rows)]
        return wishes

    def _jobs(self, request: Request, measures: Sequence[AggregateCall], lacking: Array) -> Iterator[Stage]:
        """One job for each set of measures that some rows lack."""
        n_elements = request.n_elements or int(request.join.catalog.numel[request.rows].sum())
        compiled, comparable = worthwhile(self.kernel, n_elements), request.comparable[request.rows]
        packed = np.packbits(np.column_stack([lacking, comparable]), axis=1)
        kinds = packed.view(f"V{packed.shape[1]}").reshape(-1)
        _, firsts, kind_of_row = np.unique(kinds, return_index=True, return_inverse=True)
        for kind, first in enumerate(firsts.tolist()):
            passes: dict[Hashable, list[AggregateCall]] = {}
            for measure in compress(measures, lacking[first]):
                aggregation = measure.aggregation
                together = comparable[first] and not (aggregation.NEEDS_BLOCKS and request.slices)
                passes.setdefault(
                    None if together else (aggregation.only_side, aggregation.NEEDS_BLOCKS), []
                ).append(measure)
            for group in passes.values():
                yield Stage(
                    request,
                    request.rows[kind_of_row == kind],
                    ScanSpec(tuple(group), compiled, self.shortcuts),
                )


def _lacking(
    request: Request, ledgers: Mapping[AggregateCall, _Ledger], wishes: Mapping[AggregateCall, Array]
) -> Array:
    """A row for each of the request's rows and a column for each ledger: whether that is still to measure."""
    lacking = np.zeros((len(request.rows), len(ledgers)), bool)
    claimed = {ledger.entry: ledger.entry.done.copy() for ledger in ledgers.values()}
    for column, (measure, ledger) in enumerate(ledgers.items()):
        wanted, done = request.applies(measure), claimed[ledger.entry]
        if measure in wishes:  # Granted only where reading happens anyway.
            wanted &= wishes[measure] & lacking[:, : len(request.measures)].any(axis=1)
        at = np.flatnonzero(wanted)
        # Across steps or ranks a tensor is in several pairs, and must be measured in only one.
        own, first = np.unique(ledger.rows(request.rows[at]), return_index=True)
        lacking[at[first[~done[own]]], column] = True
        done[own] = True
    return lacking
