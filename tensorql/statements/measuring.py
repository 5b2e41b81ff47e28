"""Measures a comparison: what `stats`, `diff` and the statements built on them share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tensorql.answer import BROKEN_STATUSES
from tensorql.dtypes import Array
from tensorql.engine.request import Request
from tensorql.engine.scan_task import Measure
from tensorql.engine.scanner import Scanner
from tensorql.errors import TensorQLError, some_of
from tensorql.language.nodes import Statement
from tensorql.metrics.differences import Differences
from tensorql.metrics.measured import NONFINITE, Measured
from tensorql.metrics.reducer import Fields, Partials, Reducer
from tensorql.metrics.summary import Summary, n_nonfinite
from tensorql.plan.comparison import Comparison
from tensorql.plan.options import read_options
from tensorql.plan.pairing import Pairing, across, alone, pair
from tensorql.statements.context import Context
from tensorql.statements.prepared import Price
from tensorql.units import counted


def bind_comparison(statement: Statement, context: Context, accepted: Collection[str]) -> Comparison:
    """The rows of a statement about one snapshot or two. `accepted` are the options that it takes."""
    options = read_options(statement.clauses.options, accepted)
    comparison = Comparison.bind(_pairing(statement, context), statement.clauses, options, context.warnings)
    context.warnings.extend(comparison.diff_warnings())
    return comparison


def _pairing(statement: Statement, context: Context) -> Pairing:
    if statement.across is None:
        snapshots = [context.snapshot(node) for node in statement.snapshots]
        return pair(*snapshots) if snapshots[1:] else alone(*snapshots)
    key, snapshot = statement.across.name.lower(), context.snapshot(statement.snapshots[0])
    if key not in ("step", "rank"):
        raise TensorQLError(
            f"cannot diff across '{key}'", statement.across.span, ["use across step or across rank"]
        )
    pairing = across(snapshot, key)
    if not len(pairing):
        hints = [f"name a series of files, as in 'run-{{{key}}}.safetensors'"] * (
            key not in snapshot.catalog.optional
        )
        raise TensorQLError(f"the snapshot has fewer than two values of {key}", statement.across.span, hints)
    if n_without := int((snapshot.catalog.column(key) < 0).sum()):
        context.warnings.append(f"tensors without a {key} are left out: {n_without:,}")
    return pairing


def reducers_used(comparison: Comparison, use: Callable[[Measured], object]) -> list[Reducer]:
    """Run `use` on no rows, and note which partials it asks for. Its mistakes surface here."""
    asked: dict[Reducer, Partials] = {}
    nothing = comparison.only(comparison.rows[:0])
    with np.errstate(all="ignore"):
        use(nothing.measured(lambda reducer: asked.setdefault(reducer, reducer.merge([]))))
    return list(asked)


def request_for(comparison: Comparison, reducers: Iterable[Reducer]) -> Request:
    measures = tuple(dict.fromkeys(Measure.of(reducer, comparison.options.rules) for reducer in reducers))
    if comparison.per_axis and any(measure.reducer.NEEDS_BLOCKS for measure in measures):
        raise TensorQLError("a digest is of a whole tensor", hints=["leave out 'per axis'"])
    return Request(comparison.pairing, comparison.rows, comparison.comparable, measures, comparison.slicing)


def measure(
    scanner: Scanner, comparison: Comparison, reducers: Iterable[Reducer], n_elements: int | None = None
) -> dict[Reducer, Partials]:
    """Partials whose ids are the comparison's result rows."""
    _check_masks(scanner, comparison)
    found = scanner.measure(replace(request_for(comparison, reducers), n_elements=n_elements))
    for measure, partials in found.items():
        if isinstance(measure.reducer, Differences):
            _check_every_element_was_seen(comparison, measure.reducer.fields(partials.data), partials.ids)
    return {measure.reducer: partials for measure, partials in found.items()}


def _check_every_element_was_seen(comparison: Comparison, fields: Fields, ids: Array) -> None:
    """An element that a fault in the engine lost would otherwise look like one that agrees."""
    rows, numel = comparison.rows, comparison.pairing.catalog.numel
    seen = np.bincount(comparison.result_rows[ids], fields["n_compared"] + fields["n_masked"], len(numel))
    if (seen[rows] != numel[rows] * comparison.comparable[rows]).any():
        raise RuntimeError("the scan did not cover every element exactly once")


def measured(scanner: Scanner, comparison: Comparison, reducers: Iterable[Reducer]) -> Measured:
    return comparison.measured(measure(scanner, comparison, reducers).__getitem__)


def broken_warnings(whole: Comparison, part: Comparison, found: Measured) -> list[str]:
    """For statements whose rows are not tensors, and so cannot show a broken one."""
    statuses, names = whole.statuses.copy(), whole.pairing.catalog.name
    if whole.pairing.one_sided:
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
    if not comparison.slicing or not comparison.slicing.mask_rows:
        return
    reference = alone(comparison.pairing.ref)
    rows = np.flatnonzero(np.isin(reference.ref_rows, comparison.slicing.mask_rows))
    readable, summary = reference.readable("ref"), Summary("ref")
    if not readable[rows].all():
        raise TensorQLError(f"the values of the mask '{comparison.options.mask}' cannot be read")
    partials = scanner.measure(Request(reference, rows, readable, (Measure(summary),)))[Measure(summary)]
    n_zero = np.zeros(len(rows))
    n_zero[partials.ids] = summary.fields(partials.data)["n_zero"]
    for row in rows[n_zero == reference.catalog.numel[rows]].tolist():
        raise TensorQLError(
            f"the mask '{reference.catalog.label(row)}' is all zero, so nothing would be compared"
        )


def price(
    scanner: Scanner, work: Sequence[tuple[Comparison, Sequence[Reducer]]], later: Sequence[str] = ()
) -> Price:
    """The price of measuring each comparison. `later` are the steps that follow the scan."""
    n_tasks = to_read = selected_bytes = task_memory = 0
    kernels = set()
    for comparison, reducers in work:
        for task in scanner.tasks(request_for(comparison, reducers)):
            n_tasks, to_read = n_tasks + 1, to_read + task.bytes_to_read()
            task_memory = max(task_memory, task.memory)
            kernels.add("numba" if task.method.compiled else "numpy")
        pairing = comparison.pairing
        for side in pairing.sides:
            selected_bytes += int(pairing.of_side(side, pairing.side(side)[0].catalog.nbytes, 0).sum())
    comparison, reducers = work[0]
    steps = [
        f"{'list' if comparison.pairing.one_sided else 'pair'} {counted(len(comparison.pairing), 'tensor')}",
        f"keep {len(comparison.rows):,} by the catalog",
    ]
    if reducers:
        gathered = ", ".join(dict.fromkeys(type(reducer).__name__ for reducer in reducers))
        steps.append(
            f"scan for {gathered} with {' and '.join(sorted(kernels))}" if kernels else f"reuse {gathered}"
        )
    return Price([*steps, *later], n_tasks, to_read, max(0, selected_bytes - to_read), task_memory)
