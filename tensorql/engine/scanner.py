"""Serves requests for partials: from the cache where it can, else by one scan that also serves later ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from tensorql.boxes import ragged
from tensorql.catalog import NULL
from tensorql.dtypes import Array
from tensorql.engine.cache import Entry, PartialCache
from tensorql.engine.lowering import Job
from tensorql.engine.runner import Runner
from tensorql.engine.scan_task import Accumulator, Measure, Method, ScanTask
from tensorql.metrics.compiled import worthwhile
from tensorql.metrics.piece import SideName
from tensorql.metrics.reducer import Partials
from tensorql.plan.pairing import Pairing
from tensorql.plan.slicing import Slicing


@dataclass(frozen=True, eq=False)
class Request:
    """These measures of these rows. In the result, ids count the result rows of `rows` from 0."""

    pairing: Pairing
    rows: Array
    comparable: Array
    """For each row of the pairing, whether its two sides can be compared."""
    measures: tuple[Measure, ...]
    slicing: Slicing | None = None
    n_elements: int | None = None
    """Of the whole job, if this is a part of one. It decides between numpy and numba."""

    @cached_property
    def first_ids(self) -> Array:
        counts = self.slicing.counts if self.slicing else np.ones(len(self.pairing), np.int64)
        return np.cumsum(counts) - counts

    def applies(self, measure: Measure) -> Array:
        """For each of `rows`, whether the measure can be taken."""
        side = measure.reducer.only_side
        return (self.pairing.readable(side) if side else self.comparable)[self.rows]


@dataclass(frozen=True, eq=False)
class _Ledger:
    """Where one measure of a request is kept. Statistics belong to their snapshot, not to a pair."""

    key: Hashable
    entry: Entry
    own_rows: Array | None
    """From the pairing's rows to the snapshot's; None if the entry is the pairing's."""

    def rows(self, rows: Array) -> Array:
        return rows if self.own_rows is None else self.own_rows[rows]


@dataclass
class Scanner:
    runner: Runner
    cache: PartialCache
    kernel: str = "auto"
    shortcuts: bool = True
    announced: list[Request] = field(default_factory=list)
    """What later statements of the script will ask for."""
    bytes_read: int = 0

    def measure(self, request: Request) -> dict[Measure, Partials]:
        if request.pairing.one_sided and self._jobs(request, self._ledgers(request), {}):
            # A scan of a pair yields either side's statistics too, but not the other way round.
            identity = request.pairing.ref.identity
            for later in self.announced:
                if not later.pairing.one_sided and identity in (
                    later.pairing.ref.identity,
                    later.pairing.act.identity,
                ):
                    self._fill(later, [*self.announced, request])
        ledgers = self._fill(request, self.announced)
        owner, within = ragged(
            np.ones_like(request.rows) if not request.slicing else request.slicing.counts[request.rows]
        )
        ids = request.first_ids[request.rows][owner] + within
        found = {}
        for measure in request.measures:
            partials = ledgers[measure].entry.partials or measure.reducer.merge([])
            found[measure] = partials.gather(
                np.where(request.applies(measure)[owner], ledgers[measure].rows(ids), NULL)
            )
        return found

    def tasks(self, request: Request) -> Iterator[ScanTask]:
        """The tasks that `measure` would run."""
        return (task for job in self._jobs(request, self._ledgers(request), {}) for task in job.tasks())

    def _ledger(self, request: Request, measure: Measure) -> _Ledger:
        side, pairing = measure.reducer.only_side, request.pairing
        identity: Hashable | None = pairing.identity
        own_rows, n_rows, what = None, len(pairing), (measure, request.slicing and request.slicing.identity)
        if side and not request.slicing and measure.reducer.SHAREABLE:
            snapshot, own_rows = pairing.side(side)
            identity, n_rows, what = (
                snapshot.identity,
                len(snapshot.catalog),
                (_on_side(measure, "ref"), None),
            )
        keep = self.shortcuts and identity is not None and measure.reducer.SHAREABLE
        cache = self.cache if keep else PartialCache()
        return _Ledger(
            (identity, what) if keep else object(), cache.entry((identity, what), n_rows), own_rows
        )

    def _ledgers(self, request: Request) -> dict[Measure, _Ledger]:
        return {measure: self._ledger(request, measure) for measure in request.measures}

    def _wishes(
        self, request: Request, others: list[Request], ledgers: dict[Measure, _Ledger]
    ) -> dict[Measure, Array]:
        """Measures that others want of rows of this pairing, with those rows. Adds their ledgers."""
        wishes: dict[Measure, Array] = {}
        for other in others if self.shortcuts else ():
            for measure, theirs in self._ledgers(other).items():
                wanted = np.zeros(len(theirs.entry.done) + 1, bool)
                wanted[theirs.rows(other.rows[other.applies(measure)])] = True
                sides: list[SideName] = ["ref"] if request.pairing.one_sided else ["ref", "act"]
                for ours in (
                    [_on_side(measure, side) for side in sides] if measure.reducer.only_side else [measure]
                ):
                    if (ledger := ledgers.get(ours) or self._ledger(request, ours)).key == theirs.key:
                        ledgers[ours] = ledger
                        wishes[ours] = wishes.get(ours, False) | wanted[ledger.rows(request.rows)]
        return wishes

    def _jobs(
        self, request: Request, ledgers: dict[Measure, _Ledger], wishes: dict[Measure, Array]
    ) -> list[Job]:
        """One job for each set of measures that some rows lack."""
        measures, rows, pairing = list(ledgers), request.rows, request.pairing
        lacking = np.zeros((len(rows), len(measures)), bool)
        claimed: dict[Hashable, Array] = {}
        for column, (measure, ledger) in enumerate(ledgers.items()):
            wanted = request.applies(measure) & (measure in request.measures or wishes[measure])
            if measure not in request.measures:
                wanted &= lacking[:, : len(request.measures)].any(
                    axis=1
                )  # Only where reading happens anyway.
            done = claimed.setdefault(ledger.key, ledger.entry.done.copy())
            at = np.flatnonzero(wanted)
            own, first = np.unique(
                ledger.rows(rows[at]), return_index=True
            )  # A tensor can be in several pairs.
            lacking[at[first[~done[own]]], column] = True
            done[own] = True
        n_elements = request.n_elements or int(pairing.catalog.numel[rows].sum())
        jobs = []
        kinds = np.packbits(np.column_stack([lacking, request.comparable[rows]]), axis=1)
        for first in np.unique(kinds.view(f"V{kinds.shape[1]}"), return_index=True)[1].tolist():
            chosen, alike = (
                [m for m, lacks in zip(measures, lacking[first]) if lacks],
                (kinds == kinds[first]).all(1),
            )
            together = request.comparable[rows[first]]

            def pass_of(measure: Measure, together: bool = together) -> str:
                apart = not together or (measure.reducer.NEEDS_BLOCKS and request.slicing is not None)
                return str(measure.reducer.only_side) + str(measure.reducer.NEEDS_BLOCKS) if apart else ""

            for _, group in groupby(sorted(chosen, key=pass_of), pass_of):
                method = Method(tuple(group), worthwhile(self.kernel, n_elements), self.shortcuts)
                looked_at = {measure.reducer.only_side for measure in method.measures}
                sides: tuple[SideName, ...] = tuple(s for s in ("ref", "act") if looked_at & {s, None})
                jobs.append(Job(pairing, rows[alike], sides, method, request.slicing, request.first_ids))
        return jobs

    def _fill(self, request: Request, others: list[Request]) -> dict[Measure, _Ledger]:
        ledgers = self._ledgers(request)
        wishes = self._wishes(request, others, ledgers)
        for job in self._jobs(request, ledgers, wishes):
            accumulators = [Accumulator(measure.reducer) for measure in job.method.measures]
            for scanned in self.runner.run(job.tasks(), "scanning", job.nbytes):
                self.bytes_read += scanned.bytes_read
                for accumulator, partials in zip(accumulators, scanned.partials):
                    accumulator.add(partials)
            for measure, accumulator in zip(job.method.measures, accumulators):
                ledger, partials = ledgers[measure], accumulator.result()
                ledger.entry.add(ledger.rows(job.rows), Partials(ledger.rows(partials.ids), partials.data))
        return ledgers


def _on_side(measure: Measure, side: SideName) -> Measure:
    return replace(measure, reducer=replace(measure.reducer, side=side))  # type: ignore[type-var]
