"""Measures a comparison: what `stats`, `diff` and the statements built on them share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, Fields
from tensorql.aggregations.differences import Differences
from tensorql.aggregations.results import NONFINITE, AggregateResults
from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.core.answer import BROKEN_STATUSES
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.units import counted
from tensorql.execution.request import Request
from tensorql.execution.scan_task import AggregateCall
from tensorql.execution.scanner import Scanner
from tensorql.expr.join import Join, across, alone, pair
from tensorql.language.ast import Statement
from tensorql.planner.binder import Context
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import read_options
from tensorql.statements.prepared import CostEstimate


def bind_comparison(statement: Statement, context: Context, accepted: Collection[str]) -> Comparison:
    """The rows of a statement about one snapshot or two. `accepted` are the options that it takes."""
    options = read_options(statement.clauses.options, accepted)
    comparison = Comparison.bind(_pairing(statement, context), statement.clauses, options, context.warnings)
    context.warnings.extend(comparison.diff_warnings())
    return comparison


def _pairing(statement: Statement, context: Context) -> Join:
    if statement.across is None:
        snapshots = [context.snapshot(node) for node in statement.snapshots]
        return pair(*snapshots) if snapshots[1:] else alone(*snapshots)
    key, snapshot = statement.across.name.lower(), context.snapshot(statement.snapshots[0])
    if key not in ("step", "rank"):
        raise TensorQLError(
            f"cannot diff across '{key}'", statement.across.span, ["use across step or across rank"]
        )
    join = across(snapshot, key)
    if not len(join):
        hints = [f"name a series of files, as in 'run-{{{key}}}.safetensors'"] * (
            key not in snapshot.catalog.optional
        )
        raise TensorQLError(f"the snapshot has fewer than two values of {key}", statement.across.span, hints)
    if n_without := int((snapshot.catalog.column(key) < 0).sum()):
        context.warnings.append(f"tensors without a {key} are left out: {n_without:,}")
    return join


def reducers_used(comparison: Comparison, use: Callable[[AggregateResults], object]) -> list[Aggregation]:
    """Run `use` on no rows, and note which partials it asks for. Its mistakes surface here."""
    asked: dict[Aggregation, AggregateState] = {}
    nothing = comparison.only(comparison.rows[:0])
    with np.errstate(all="ignore"):
        use(nothing.measured(lambda aggregation: asked.setdefault(aggregation, aggregation.merge([]))))
    return list(asked)


def request_for(comparison: Comparison, aggregations: Iterable[Aggregation]) -> Request:
    measures = tuple(
        dict.fromkeys(AggregateCall.of(aggregation, comparison.options.rules) for aggregation in aggregations)
    )
    if comparison.per_axis and any(measure.aggregation.NEEDS_BLOCKS for measure in measures):
        raise TensorQLError("a digest is of a whole tensor", hints=["leave out 'per axis'"])
    return Request(comparison.join, comparison.rows, comparison.comparable, measures, comparison.slices)


def measure(
    scanner: Scanner,
    comparison: Comparison,
    aggregations: Iterable[Aggregation],
    n_elements: int | None = None,
) -> dict[Aggregation, AggregateState]:
    """Partials whose ids are the comparison's result rows."""
    _check_masks(scanner, comparison)
    found = scanner.measure(replace(request_for(comparison, aggregations), n_elements=n_elements))
    for measure, state in found.items():
        if isinstance(measure.aggregation, Differences):
            _check_every_element_was_seen(comparison, measure.aggregation.fields(state.data), state.ids)
    return {measure.aggregation: state for measure, state in found.items()}


def _check_every_element_was_seen(comparison: Comparison, fields: Fields, ids: Array) -> None:
    """An element that a fault in the engine lost would otherwise look like one that agrees."""
    rows, numel = comparison.rows, comparison.join.catalog.numel
    seen = np.bincount(comparison.result_rows[ids], fields["n_compared"] + fields["n_masked"], len(numel))
    if (seen[rows] != numel[rows] * comparison.comparable[rows]).any():
        raise RuntimeError("the scan did not cover every element exactly once")


def measured(
    scanner: Scanner, comparison: Comparison, aggregations: Iterable[Aggregation]
) -> AggregateResults:
    return comparison.measured(measure(scanner, comparison, aggregations).__getitem__)


def broken_warnings(whole: Comparison, part: Comparison, found: AggregateResults) -> list[str]:
    """For statements whose rows are not tensors, and so cannot show a broken one."""
    statuses, names = whole.statuses.copy(), whole.join.catalog.name
    if whole.join.one_sided:
        statuses[part.rows[n_nonfinite(found.fields(Summary("ref"))) > 0]] = NONFINITE
    else:
        with np.errstate(all="ignore"):
            statuses[part.rows] = found.status
    named = {status: whole.rows[statuses[whole.rows] == code] for code, status in enumerate(BROKEN_STATUSES)}
    return [
        f"{counted(len(rows), 'broken tensor')}, status {status}: {some_of(names[rows].tolist())}"
        for status, rows in named.items()
        if len(rows)
    ]


def _check_masks(scanner: Scanner, comparison: Comparison) -> None:
    if not comparison.slices or not comparison.slices.mask_rows:
        return
    reference = alone(comparison.join.ref)
    rows = np.flatnonzero(np.isin(reference.ref_rows, comparison.slices.mask_rows))
    readable, summary = reference.readable("ref"), Summary("ref")
    if not readable[rows].all():
        raise TensorQLError(f"the values of the mask '{comparison.options.mask}' cannot be read")
    state = scanner.measure(Request(reference, rows, readable, (AggregateCall(summary),)))[
        AggregateCall(summary)
    ]
    n_zero = np.zeros(len(rows))
    n_zero[state.ids] = summary.fields(state.data)["n_zero"]
    for row in rows[n_zero == reference.catalog.numel[rows]].tolist():
        raise TensorQLError(
            f"the mask '{reference.catalog.label(row)}' is all zero, so nothing would be compared"
        )


def price(
    scanner: Scanner, work: Sequence[tuple[Comparison, Sequence[Aggregation]]], later: Sequence[str] = ()
) -> CostEstimate:
    """The price of measuring each comparison. `later` are the steps that follow the scan."""
    n_tasks = to_read = selected_bytes = task_memory = 0
    kernels = set()
    for comparison, aggregations in work:
        for task in scanner.tasks(request_for(comparison, aggregations)):
            n_tasks, to_read = n_tasks + 1, to_read + task.bytes_to_read()
            task_memory = max(task_memory, task.memory)
            kernels.add("numba" if task.method.compiled else "numpy")
        join = comparison.join
        for side in join.sides:
            selected_bytes += int(join.of_side(side, join.side(side)[0].catalog.nbytes, 0).sum())
    comparison, aggregations = work[0]
    steps = [
        f"{'list' if comparison.join.one_sided else 'pair'} {counted(len(comparison.join), 'tensor')}",
        f"keep {len(comparison.rows):,} by the catalog",
    ]
    if aggregations:
        gathered = ", ".join(dict.fromkeys(type(aggregation).__name__ for aggregation in aggregations))
        steps.append(
            f"scan for {gathered} with {' and '.join(sorted(kernels))}" if kernels else f"reuse {gathered}"
        )
    return CostEstimate([*steps, *later], n_tasks, to_read, max(0, selected_bytes - to_read), task_memory)
