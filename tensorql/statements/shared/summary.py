"""The `summary` of a `stats` or a `diff` counts tensors, also under `per axis` and `group by`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tensorql.aggregations.results import AggregateResults, is_broken
from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.answer.answer import Answer, Profile
from tensorql.answer.summary import AnswerSummary, StatusCounts, TraceVerdict
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.core.statuses import (
    BROKEN_STATUSES,
    CLOSE,
    DIFFERS,
    EQUAL,
    EXTRA,
    MISSING,
    NONFINITE,
    SHAPE,
    STATUSES,
    UNCHECKED,
)
from tensorql.core.units import counted
from tensorql.planner.comparison import Comparison

if TYPE_CHECKING:
    from tensorql.trace.origins import Origins


def origins_of(whole: Comparison, scans: Sequence[tuple[Comparison, AggregateResults]]) -> Origins | None:
    """Find the origins among the rows that these scans read. There are none without execution order."""
    if whole.join.one_sided or not whole.join.ref.catalog.ordered:
        return None
    from tensorql.trace.origins import Evidence, find_origins

    return find_origins(
        whole.join, Evidence.of(whole, [(part.rows, part.by_tensor(measured)) for part, measured in scans])
    )


def summarise(
    answer: Answer,
    whole: Comparison,
    part: Comparison,
    measured: AggregateResults,
    n_counted: int,
    origins: Origins | None = None,
) -> None:
    """Value statuses count through the first `n_counted` result rows of `part`."""
    judged = part.rows[part.rows <= part.result_rows[n_counted - 1]] if n_counted else part.rows[:0]
    uncounted = whole.rows[len(judged) :]
    complete = not whole.comparable[uncounted].any()
    answer.summary = AnswerSummary(len(whole.selected), complete=complete)
    if whole.join.one_sided:
        return
    tensors = part.by_tensor(measured)
    statuses = np.where(whole.comparable, len(STATUSES), whole.statuses)  # What was not read has no status.
    statuses[judged] = tensors.status[: len(judged)]
    if complete:
        judged = whole.rows
    trace = TraceVerdict()
    if origins := origins or origins_of(whole, [(part, measured)]):
        from tensorql.trace.verdict import verdict_of

        trace = verdict_of(whole.join, origins, judged)
    if len(judged) < len(whole.rows) and trace.verdict in ("equal", "rounding"):
        trace = replace(trace, verdict="undecided", reason="the rows after the limit were not judged")
    answer.summary.statuses = _counted(whole, statuses, judged)
    answer.summary.trace = trace
    answer.profile = lambda: profile_of(part, tensors)


def _counted(whole: Comparison, statuses: Array, judged: Array) -> StatusCounts:
    counts = np.bincount(statuses[whole.selected], minlength=len(STATUSES))
    listed = (EQUAL, CLOSE, DIFFERS, NONFINITE, UNCHECKED, SHAPE, MISSING, EXTRA)
    unlike = judged[statuses[judged] < CLOSE]
    return StatusCounts(
        {STATUSES[code]: int(counts[code]) for code in listed},
        first=whole.join.catalog.name[unlike[0]] if len(unlike) else None,
        order="execution" if whole.join.ref.catalog.ordered else "name",
    )


def profile_of(part: Comparison, tensors: AggregateResults) -> Profile:
    with np.errstate(all="ignore"):
        errors = np.where(is_broken(tensors.status) | tensors.meaningless, np.array(None), tensors.rel_l2)
    names = [part.join.catalog.label(row) for row in part.rows.tolist()]
    return Profile(names, [STATUSES[code] for code in tensors.status.tolist()], errors.tolist())


def broken_warnings(whole: Comparison, part: Comparison, found: AggregateResults) -> list[str]:
    """Name the broken tensors, for a statement whose rows are not tensors and so cannot show one."""
    statuses = whole.statuses.copy()
    names = whole.join.catalog.name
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
