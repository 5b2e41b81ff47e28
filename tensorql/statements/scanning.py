"""`stats` and `diff`: bind, measure, judge and present."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.summary import Summary
from tensorql.core.answer import Answer, Heatmap, Histogram
from tensorql.core.boxes import BLOCK
from tensorql.execution.scanner import Scanner
from tensorql.expr.evaluate import evaluate
from tensorql.expr.gate import judge
from tensorql.language import ast as n
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, Presentation
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import DIFF_OPTIONS, STATS_OPTIONS
from tensorql.statements import measuring, summaries
from tensorql.statements.default_columns import plain_metrics, presentation_of
from tensorql.statements.prepared import CostEstimate, Prepared, accept_only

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
    finds_first = presentation.stops_early and not comparison.join.one_sided
    if (uses_growth or finds_first) and not comparison.join.ref.catalog.ordered:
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

    def bind(self, eager: bool) -> list[Aggregation]:
        """The reducers that the answer needs, found by working it out for no rows."""
        nothing = self.comparison.only(self.comparison.rows[:0])

        def use(measured: AggregateResults) -> None:
            if self.baseline:
                measured.baseline = nothing.measured(lambda aggregation: aggregation.merge([]))
            self.answer(nothing, measured)
            for name in plain_metrics(nothing) if eager else ():
                evaluate(n.Name(name), nothing.frame(measured))

        aggregations = measuring.reducers_used(nothing, use)
        if eager and not nothing.join.one_sided:
            aggregations += [Summary("ref"), Summary("act")]
        measuring.request_for(nothing, aggregations)
        return aggregations

    def work(self, aggregations: Sequence[Aggregation]) -> list[tuple[Comparison, Sequence[Aggregation]]]:
        floor = [(self.baseline, [self.comparison.options.differences])] if self.baseline else []
        return [(self.comparison, aggregations), *floor]

    def price(self, aggregations: Sequence[Aggregation]) -> CostEstimate:
        return measuring.price(self.scanner, self.work(aggregations), self.presentation.steps())

    def announce(self, aggregations: Sequence[Aggregation]) -> None:
        self.scanner.announced.extend(measuring.request_for(*work) for work in self.work(aggregations))

    def run(self, aggregations: Sequence[Aggregation]) -> Answer:
        with np.errstate(all="ignore"):
            if self.presentation.stops_early:
                return self.answer(*self._until_limit(aggregations))
            found = [measuring.measure(self.scanner, *work) for work in self.work(aggregations)]
            return self.answer(self.comparison, self._measured(self.comparison, found))

    def _measured(
        self, part: Comparison, found: Sequence[dict[Aggregation, AggregateState]]
    ) -> AggregateResults:
        measured = part.measured(found[0].__getitem__)
        if self.baseline:
            measured.baseline = self.baseline.only(part.rows).measured(found[1].__getitem__)
        return measured

    def _until_limit(self, aggregations: Sequence[Aggregation]) -> tuple[Comparison, AggregateResults]:
        """Measure the rows in order, in doubling strides, until `having` has kept enough of them."""
        rows, limit = self.comparison.rows, self.presentation.limit or 0
        through = np.cumsum(self.comparison.join.catalog.numel[rows])
        found = [
            {aggregation: aggregation.merge([]) for aggregation in wanted}
            for _, wanted in self.work(aggregations)
        ]
        done, stride = 0, _FIRST_STRIDE
        while True:
            part = self.comparison.only(rows[:done])
            measured = self._measured(part, found)
            n_kept = int(self.presentation.kept(part.frame(measured)).sum())
            if n_kept >= limit or done == len(rows):
                return part, measured
            stop = int(np.searchsorted(through, (through[done - 1] if done else 0) + stride, "right"))
            stop = max(stop, done + 1) if self.presentation.clauses.having else done + limit - n_kept
            for so_far, (comparison, wanted) in zip(found, self.work(aggregations)):
                new = measuring.measure(
                    self.scanner, comparison.only(rows[done:stop]), wanted, int(through[-1])
                )
                for aggregation, state in new.items():
                    ids = np.concatenate([so_far[aggregation].ids, state.ids + measured.n_rows])
                    so_far[aggregation] = AggregateState(
                        ids, np.concatenate([so_far[aggregation].data, state.data])
                    )
            done, stride = min(stop, len(rows)), min(2 * stride, _LONGEST_STRIDE)

    def answer(self, part: Comparison, measured: AggregateResults) -> Answer:
        """`part` holds the rows that were measured."""
        presentation, members = self.presentation, part.frame(measured)
        frame, expect = presentation.grouped(members), presentation.clauses.expect
        gate, failed = judge(expect, frame) if expect else (None, None)
        shown = presentation.shown_rows(frame, failed)
        n_counted = measured.n_rows
        if presentation.stops_early and len(shown) == presentation.limit:
            n_counted = int(shown[-1]) + 1 if len(shown) else 0
        verb = "stats" if part.join.one_sided else "diff"
        answer = Answer(verb, presentation.table(frame, shown), gate=gate)
        if gate and gate.vacuous:
            answer.warnings.append("the gate fails because nothing was compared")
        summaries.summarise(answer, self.comparison, part, measured, n_counted)
        if verb == "diff":
            answer.details = partial(self._details, part, measured)
        return answer

    def _details(self, part: Comparison, measured: AggregateResults) -> Sequence[Histogram | Heatmap]:
        from tensorql.statements.drawing import worst_tensors_drawn

        return worst_tensors_drawn(self.scanner, part, measured)
