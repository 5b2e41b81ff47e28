"""One word for a comparison of two traces, and for `undecided` the reason and the run that would tell."""

from __future__ import annotations

import numpy as np

from tensorql.answer.cells import rounded
from tensorql.answer.summary import TraceVerdict
from tensorql.core.dtypes import Array
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.relational.join import Join
from tensorql.trace.origins import Blame, Origins

_LEAST_PAIRED = 0.25
"""Of the side with fewer tensors. A module and its last child count twice, but may pair once."""


def verdict_of(join: Join, origins: Origins | None, rows: Array) -> TraceVerdict:
    """Return the verdict on these rows of the join. `origins` is None without execution order."""
    if origins is None:
        return TraceVerdict()
    born = list(dict.fromkeys(join.catalog.name[rows[origins.blame[rows] == Blame.BORN]].tolist()))
    reason = None if born else too_little_paired(join, origins, rows) or _doubt(join, origins, rows)
    is_equal = np.isin(origins.evidence.status[rows], (EQUAL, MISSING, EXTRA)).all()
    if born or reason:
        return TraceVerdict("fault" if born else "undecided", born, origins.replayed, reason)
    return TraceVerdict("equal" if is_equal else "rounding", [], origins.replayed)


def too_little_paired(join: Join, origins: Origins, rows: Array) -> str | None:
    computed = rows[join.catalog.column("kind")[rows] != "input"]
    status = origins.evidence.status[computed if len(computed) else rows]
    n_missing, n_extra = int((status == MISSING).sum()), int((status == EXTRA).sum())
    n_paired = len(status) - n_missing - n_extra
    n_possible = n_paired + min(n_missing, n_extra)
    if not n_paired:
        return "no tensor of one side pairs with one of the other"
    return (
        f"only {n_paired:,} of {n_possible:,} tensors pair" if n_paired < _LEAST_PAIRED * n_possible else None
    )


def _doubt(join: Join, origins: Origins, rows: Array) -> str | None:
    unknown = rows[np.isnan(origins.born[rows])]
    if not len(unknown):
        return None
    row = int(origins.source[unknown[0]] if origins.blame[unknown[0]] == Blame.HIDDEN else unknown[0])
    label, evidence = join.catalog.label(row), origins.evidence
    if origins.blame[row] == Blame.BORN:
        return f"these rows inherit the fault at {label}; a run with replay= would show their own errors"
    if evidence.status[row] == UNCHECKED:
        return f"{label} cannot be checked"
    if origins.blame[row] == Blame.UNSEEN:
        return "earlier tensors were not read, as they are for 'select born'"
    if evidence.status[row] == SHAPE:
        return f"{label} has another layout; 'why' looks for the view that undoes it"
    runs = ["a run with replay="] * (not origins.replayed)
    runs += ["a known-good run after 'against'"] * bool(np.isnan(evidence.floor[row]))
    doubt = f"rel_l2 {rounded(evidence.error[row])} at {label} may be rounding or a fault"
    return f"{doubt}; {' or '.join(runs) or 'a run of both sides in float32'} would tell"
