"""The measurements of `why`, through the scan engine, so that memory and workers behave as in `diff`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tensorql.aggregations import diff_metrics, stats_metrics
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.summary import Summary
from tensorql.core.boxes import SLAB, Box, Shape
from tensorql.core.dtypes import Array
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL
from tensorql.core.task import Task
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.localization import ErrorProfile, OutlierCriteria, Outliers
from tensorql.diagnose.evidence.sample import read_boxes
from tensorql.diagnose.hypothesis import Hypothesis, Outcome, Verdict
from tensorql.diagnose.match.search import Candidates, Probe, SearchTask
from tensorql.execution.scan.scanner import Scanner
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.slices import Mask
from tensorql.relational.join import Join

T = TypeVar("T")

_PROBES_PER_TASK = 64
_SMALL = 1 << 14
_RIVAL_IS_WITHIN = 2
_LEADERS = 3
"""How many of a family are searched one at a time, in the hope of a repair that suits the rest."""


@dataclass(frozen=True, eq=False)
class Match:
    """The reference of one row of the join, and the actual of the same row or of another."""

    ref: int
    act: int
    before: Outcome | None = None
    related: bool = True
    """Whether their names say that they belong together."""
    promising: bool = True
    """Whether a search that reads both tensors whole is worth its cost."""
    family: Hashable = None
    """Matches of one family are likely to need the same repair."""


def outcomes_of(measured: AggregateResults) -> list[Outcome]:
    norms = (np.ldexp(np.sqrt(measured[f"sum_{side}{side}"]), measured.power(side)) for side in "ra")
    counts = (measured[name].astype(np.int64) for name in ("n_compared", "n_mismatch", "worst_at"))
    columns = [measured.status, measured.rel_l2, diff_metrics.rmse(measured), *counts, *norms]
    columns += measured["max_r"], measured["max_a"], measured["max_d"]
    return [Outcome(*fields) for fields in zip(*(column.tolist() for column in columns))]


@dataclass(frozen=True)
class Verifier:
    comparison: Comparison
    measure: Callable[[Comparison, Sequence[Aggregation]], AggregateResults]
    scanner: Scanner
    aggregations: Sequence[Aggregation]
    """Those that `outcomes_of` reads."""

    @property
    def join(self) -> Join:
        return self.comparison.join

    def mask(self, row: int) -> Mask | None:
        return self.comparison.slices.masks.get(row) if self.comparison.slices else None

    def run(self, tasks: Sequence[Task[tuple[T, int]]], activity: str) -> list[T]:
        """Each task returns its result and the bytes that it read."""
        done = (
            list(self.scanner.executor.run(tasks, activity, sum(task.nbytes for task in tasks)))
            if tasks
            else []
        )
        self.scanner.bytes_read += sum(bytes_read for _, bytes_read in done)
        return [result for result, _ in done]

    def tensor(self, side: SideName, row: int) -> Tensor:
        snapshot, rows = self.join.side(side)
        return snapshot.tensor(int(rows[row]))

    def shape(self, side: SideName, row: int) -> Shape:
        snapshot, rows = self.join.side(side)
        return tuple(snapshot.catalog.shape[rows[row]])

    def name(self, side: SideName, row: int) -> str:
        snapshot, rows = self.join.side(side)
        return str(snapshot.catalog.name[rows[row]])

    def place(self, row: int) -> Hashable:
        """Its coordinates."""
        return tuple(column.item(row) for column in self.join.coordinates.values())

    def usable(self, side: SideName) -> Array:
        """For each row, whether that side has a tensor that holds numbers."""
        catalog = self.join.side(side)[0].catalog
        numbers = catalog.readable & catalog.by_dtype(lambda dtype: dtype.numeric) & (catalog.numel > 0)
        return self.join.of_side(side, numbers, False)

    def read(self, tensor: Tensor, boxes: Sequence[Box]) -> Array:
        """A row of float64 for each of a few small boxes."""
        values = read_boxes(tensor, boxes)
        self.scanner.bytes_read += values.size * tensor.dtype.itemsize
        return values

    def statistics(self, side: SideName, rows: Sequence[int]) -> Array:
        """The mean, standard deviation, minimum and maximum of each row: what no reordering changes."""
        if not rows:
            return np.zeros((0, 4))
        ascending, place = np.unique(rows, return_inverse=True)
        measured = self.measure(replace(self.comparison, rows=ascending, slices=None), [Summary(side)])
        wanted = stats_metrics.average("sum"), stats_metrics.std, *map(stats_metrics.field, ("min", "max"))
        found: Array = np.nan_to_num(np.column_stack([find(measured, side) for find in wanted]))[place]
        return found

    def profiles(self, criteria: Mapping[int, OutlierCriteria]) -> dict[int, ErrorProfile]:
        """Where the outliers of these rows of the join lie."""
        if not criteria:
            return {}
        rows, outliers = sorted(criteria), Outliers(criteria)
        state = self.measure(replace(self.comparison, rows=np.array(rows)), [outliers]).source(outliers)
        bounds = np.searchsorted(state.ids, np.arange(len(rows) + 1)).tolist()
        return {
            row: outliers.profile(state.take(slice(start, stop)), self.tensor("act", row).dtype)
            for row, start, stop in zip(rows, bounds, bounds[1:])
        }

    def of_join(self, join: Join) -> Verifier:
        return replace(self, comparison=Comparison.bind(join, Clauses(), self.comparison.options, []))

    def of_pairs(self, pairs: Sequence[tuple[int | Tensor, Tensor]]) -> Verifier:
        """With a row for each pair. A first item that is a row stands for its reference, with its mask."""
        ref, names = self.join.ref, [str(number) for number in range(len(pairs))]
        made = [first for first, _ in pairs if isinstance(first, Tensor)]
        places = iter(range(len(ref.catalog), len(ref.catalog) + len(made)))
        ref_rows = [
            next(places) if isinstance(first, Tensor) else self.join.ref_rows[first] for first, _ in pairs
        ]
        ref = Snapshot.concat([ref, Snapshot.of(names[: len(made)], made)]) if made else ref
        rows, act = np.arange(len(pairs)), Snapshot.of(names, [second for _, second in pairs])
        return self.of_join(Join(ref, act, np.array(ref_rows, np.int64), rows, {}, rows, "repaired"))

    def outcomes(self, rows: Array) -> list[Outcome]:
        return outcomes_of(self.measure(self.comparison.only(rows), self.aggregations)) if len(rows) else []

    def compare(self, pairs: Sequence[tuple[int | Tensor, Tensor]]) -> list[Outcome]:
        return self.of_pairs(pairs).outcomes(np.arange(len(pairs))) if pairs else []

    def repaired(self, ref: int, act: int, hypothesis: Hypothesis) -> tuple[int | Tensor, Tensor]:
        """The pair to compare, for the reference of one row and the actual of another."""
        theirs = hypothesis.expression().applied(self.tensor("act", act))
        return ref if hypothesis.fixes else hypothesis.expression(True).applied(
            self.tensor("ref", ref)
        ), theirs

    def examine(self, matches: Sequence[Match]) -> list[tuple[Verdict | None, Candidates]]:
        """The best proven repair of each match, if it has one."""
        results = self.examine_in_bulk(matches)
        rest = [match for match in matches if match not in results]
        results.update(zip(rest, self.examine_each(rest)))
        return [results[match] for match in matches]

    def examine_in_bulk(self, matches: Sequence[Match]) -> dict[Match, tuple[Verdict | None, Candidates]]:
        """Those that need no search of their own, and the few that were searched for the others."""
        # Small tensors are compared in bulk far faster than they are sampled, and most only changed name.
        small = [
            m for m in matches if m.ref != m.act and self.shape("ref", m.ref) == self.shape("act", m.act)
        ]
        small = [m for m in small if self.join.catalog.numel[m.ref] <= _SMALL]
        compared = zip(small, self.compare([(match.ref, self.tensor("act", match.act)) for match in small]))
        as_is = Hypothesis((), 0.0, 0.0, 0.0)
        results: dict[Match, tuple[Verdict | None, Candidates]] = {
            match: (Verdict(as_is, outcome), Candidates())
            for match, outcome in compared
            if outcome.status == EQUAL
        }
        for _ in range(_LEADERS):
            results |= self._follow_leaders([match for match in matches if match not in results])
        return results

    def _follow_leaders(self, matches: Sequence[Match]) -> dict[Match, tuple[Verdict | None, Candidates]]:
        """Searches one match of each family, and measures its repair on the others."""
        groups: dict[Hashable, list[Match]] = {}
        for match in (match for match in matches if match.family is not None):
            sides = self.tensor("ref", match.ref), self.tensor("act", match.act)
            groups.setdefault((match.family, *((t.shape, t.dtype) for t in sides)), []).append(match)
        leaders = {group[0]: group[1:] for group in groups.values() if len(group) > 1}
        results = dict(zip(leaders, self.examine_each(list(leaders))))
        trials = [
            (match, led)
            for leader, (led, _) in results.items()
            if led and led.hypothesis.fixes and "rounded" not in (r.cause for r in led.hypothesis.repairs)
            for match in leaders[leader]
        ]
        pairs = [self.repaired(match.ref, match.act, led.hypothesis) for match, led in trials]
        for (match, led), outcome in zip(trials, self.compare(pairs)):
            verdict = Verdict(led.hypothesis, outcome)
            # The leader's yardsticks carry over only between tensors that are spread around zero.
            as_good = led.hypothesis.chance > 1 and outcome.rel_l2 <= _RIVAL_IS_WITHIN * led.outcome.rel_l2
            if (verdict.exact or as_good) and verdict.proven(_before(match), match.related):
                results[match] = verdict, Candidates()
        return results

    def examine_each(self, matches: Sequence[Match]) -> list[tuple[Verdict | None, Candidates]]:
        candidates = self._search(matches, thorough=False)
        verdicts = self._verify(matches, candidates)
        again = [
            at
            for at, (match, verdict) in enumerate(zip(matches, verdicts))
            if match.promising and candidates[at].worth_more and not (verdict and verdict.final)
        ]
        unsolved = [matches[at] for at in again]
        for at, verdict in zip(again, self._verify(unsolved, self._search(unsolved, thorough=True))):
            first = verdicts[at]
            if verdict and (not first or verdict.outcome.rel_l2 * _RIVAL_IS_WITHIN < first.outcome.rel_l2):
                verdicts[at] = verdict
        return list(zip(verdicts, candidates))

    def _search(self, matches: Sequence[Match], thorough: bool) -> list[Candidates]:
        probes = [
            Probe(self.tensor("ref", m.ref), self.tensor("act", m.act), m.before, self.mask(m.ref))
            for m in matches
        ]
        tasks = [SearchTask(batch, thorough) for batch in _batches(probes, (1 if thorough else 8) * SLAB)]
        return [candidates for batch in self.run(tasks, "looking for causes") for candidates in batch]

    def _verify(self, matches: Sequence[Match], candidates: Sequence[Candidates]) -> list[Verdict | None]:
        tried = [(at, hypothesis) for at, found in enumerate(candidates) for hypothesis in found.hypotheses]
        pairs = [self.repaired(matches[at].ref, matches[at].act, hypothesis) for at, hypothesis in tried]
        proven: list[list[Verdict]] = [[] for _ in matches]
        for (at, hypothesis), outcome in zip(tried, self.compare(pairs)):
            verdict = Verdict(hypothesis, outcome)
            if verdict.proven(_before(matches[at]), matches[at].related):
                proven[at].append(verdict)
        return [_best(verdicts) if verdicts else None for verdicts in proven]


def _before(match: Match) -> float | None:
    return match.before.residual if match.before else None


def _batches(probes: Sequence[Probe], elements: int) -> Iterator[Sequence[Probe]]:
    start, held = 0, 0
    for stop, probe in enumerate(probes, 1):
        held += probe.act.numel
        if held >= elements or stop - start == _PROBES_PER_TASK or stop == len(probes):
            yield probes[start:stop]
            start, held = stop, 0


def _best(verdicts: list[Verdict]) -> Verdict:
    """The simplest of those that leave about the least error."""
    fixing = [verdict for verdict in verdicts if verdict.hypothesis.fixes] or verdicts
    bound = _RIVAL_IS_WITHIN * min(verdict.outcome.rel_l2 for verdict in fixing)
    level = [verdict for verdict in fixing if verdict.outcome.rel_l2 <= bound or verdict.outcome.matches]
    best = min(level, key=lambda v: (not v.outcome.matches, len(v.hypothesis.causes), v.outcome.rel_l2))
    causes = (verdict.hypothesis.causes for verdict in level if verdict is not best)
    rivals = (" and ".join(own) for own in causes if 0 < len(own) <= len(best.hypothesis.causes))
    return replace(best, rivals=tuple(rival for rival in dict.fromkeys(rivals) if rival != "rounded"))
