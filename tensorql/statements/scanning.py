"""`stats` and `diff`: bind, measure, judge and present."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorql.answer import Answer, Heatmap, Histogram
from tensorql.boxes import BLOCK
from tensorql.engine.scanner import Scanner
from tensorql.language import nodes as n
from tensorql.metrics.measured import Measured
from tensorql.metrics.reducer import Partials, Reducer
from tensorql.metrics.summary import Summary
from tensorql.plan.comparison import Comparison
from tensorql.plan.expressions import evaluate
from tensorql.plan.options import DIFF_OPTIONS, STATS_OPTIONS
from tensorql.plan.presenting import TABLE_CLAUSES, Presentation
from tensorql.statements import measuring, summaries
from tensorql.statements.context import Context
from tensorql.statements.default_columns import plain_metrics, presentation_of
from tensorql.statements.gates import judge
from tensorql.statements.prepared import Prepared, Price, accept_only

_CLAUSES = ("where", "with", "per axis", "group by", "expect", *TABLE_CLAUSES)
_FIRST_STRIDE, _LONGEST_STRIDE = BLOCK // 2, 2048 * BLOCK


def prepare_stats(statement: n.Statement, context: Context) -> Prepared:
    accept_only(statement, _CLAUSES)
    return _prepare(statement, context, measuring.bind_comparison(statement, context, STATS_OPTIONS))


def prepare_diff(statement: n.Statement, context: Context) -> Prepared:
    accept_only(statement, ("allow", *_CLAUSES))
    return _prepare(statement, context, measuring.bind_comparison(statement, context, DIFF_OPTIONS))


def _prepare(statement: n.Statement, context: Context, comparison: Comparison) -> Prepared:
    against = statement.against
    baseline = comparison.against(context.snapshot(against), context.warnings) if against else None
    presentation = presentation_of(statement.clauses, comparison, baseline is not None)
    query = _Query(context.scanner, comparison, baseline, presentation)
    wanted = query.bind(context.state.settings["eager_metrics"])
    uses_growth = "growth" in (
        node.name.lower() for node in n.walk(statement.clauses) if isinstance(node, n.Name)
    )
    finds_first = presentation.stops_early and not comparison.pairing.one_sided
    if (uses_growth or finds_first) and not comparison.pairing.ref.catalog.ordered:
        context.warnings.append(
            "the reference records no execution order, so 'first' and 'earlier' mean by name"
        )
    return Prepared(
        partial(query.run, wanted),
        partial(query.price, wanted),
        announce=None if presentation.stops_early else partial(query.announce, wanted),
    )


@dataclass(frozen=True)
class _Query:
    scanner: Scanner
    comparison: Comparison
    baseline: Comparison | None
    presentation: Presentation

    def bind(self, eager: bool) -> list[Reducer]:
        """The reducers that the answer needs, found by working it out for no rows."""
        nothing = self.comparison.only(self.comparison.rows[:0])

        def use(measured: Measured) -> None:
            if self.baseline:
                measured.baseline = nothing.measured(lambda reducer: reducer.merge([]))
            self.answer(nothing, measured)
            for name in plain_metrics(nothing) if eager else ():
                evaluate(n.Name(name), nothing.frame(measured))

        reducers = measuring.reducers_used(nothing, use)
        if eager and not nothing.pairing.one_sided:
            reducers += [Summary("ref"), Summary("act")]
        measuring.request_for(nothing, reducers)
        return reducers

    def work(self, reducers: Sequence[Reducer]) -> list[tuple[Comparison, Sequence[Reducer]]]:
        floor = [(self.baseline, [self.comparison.options.differences])] if self.baseline else []
        return [(self.comparison, reducers), *floor]

    def price(self, reducers: Sequence[Reducer]) -> Price:
        return measuring.price(self.scanner, self.work(reducers), self.presentation.steps())

    def announce(self, reducers: Sequence[Reducer]) -> None:
        self.scanner.announced.extend(measuring.request_for(*work) for work in self.work(reducers))

    def run(self, reducers: Sequence[Reducer]) -> Answer:
        with np.errstate(all="ignore"):
            if self.presentation.stops_early:
                return self.answer(*self._until_limit(reducers))
            found = [measuring.measure(self.scanner, *work) for work in self.work(reducers)]
            return self.answer(self.comparison, self._measured(self.comparison, found))

    def _measured(self, part: Comparison, found: Sequence[dict[Reducer, Partials]]) -> Measured:
        measured = part.measured(found[0].__getitem__)
        if self.baseline:
            measured.baseline = self.baseline.only(part.rows).measured(found[1].__getitem__)
        return measured

    def _until_limit(self, reducers: Sequence[Reducer]) -> tuple[Comparison, Measured]:
        """Measure the rows in order, in doubling strides, until `having` has kept enough of them."""
        rows, limit = self.comparison.rows, self.presentation.limit or 0
        through = np.cumsum(self.comparison.pairing.catalog.numel[rows])
        found = [{reducer: reducer.merge([]) for reducer in wanted} for _, wanted in self.work(reducers)]
        done, stride = 0, _FIRST_STRIDE
        while True:
            part = self.comparison.only(rows[:done])
            measured = self._measured(part, found)
            n_kept = int(self.presentation.kept(part.frame(measured)).sum())
            if n_kept >= limit or done == len(rows):
                return part, measured
            stop = int(np.searchsorted(through, (through[done - 1] if done else 0) + stride, "right"))
            stop = max(stop, done + 1) if self.presentation.clauses.having else done + limit - n_kept
            for so_far, (comparison, wanted) in zip(found, self.work(reducers)):
                new = measuring.measure(
                    self.scanner, comparison.only(rows[done:stop]), wanted, int(through[-1])
                )
                for reducer, partials in new.items():
                    ids = np.concatenate([so_far[reducer].ids, partials.ids + measured.n_rows])
                    so_far[reducer] = Partials(ids, np.concatenate([so_far[reducer].data, partials.data]))
            done, stride = min(stop, len(rows)), min(2 * stride, _LONGEST_STRIDE)

    def answer(self, part: Comparison, measured: Measured) -> Answer:
        """`part` holds the rows that were measured."""
        presentation, members = self.presentation, part.frame(measured)
        frame, expect = presentation.grouped(members), presentation.clauses.expect
        gate, failed = judge(expect, frame) if expect else (None, None)
        shown = presentation.shown_rows(frame, failed)
        n_counted = measured.n_rows
        if presentation.stops_early and len(shown) == presentation.limit:
            n_counted = int(shown[-1]) + 1 if len(shown) else 0
        verb = "stats" if part.pairing.one_sided else "diff"
        answer = Answer(verb, presentation.table(frame, shown), gate=gate)
        if gate and gate.vacuous:
            answer.warnings.append("the gate fails because nothing was compared")
        summaries.summarise(answer, self.comparison, part, measured, n_counted)
        if verb == "diff":
            answer.details = partial(self._details, part, measured)
        return answer

    def _details(self, part: Comparison, measured: Measured) -> Sequence[Histogram | Heatmap]:
        from tensorql.statements.drawing import worst_tensors_drawn

        return worst_tensors_drawn(self.scanner, part, measured)
