"""A comparison of two traces comes to one word. `undecided` comes with a reason, and what would tell."""

from __future__ import annotations

import numpy as np

from tensorql.answer.cells import rounded
from tensorql.answer.summary import TraceVerdict
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.relational.join import Join
from tensorql.trace.gradients import parameter_modules
from tensorql.trace.origins import Blame, Origins
from tensorql.trace.precision import GROSS_ERROR, describe, resembling

_LEAST_PAIRED = 0.25
"""This is a share of the side with fewer tensors. A module and its last child may pair only once."""


def verdict_of(join: Join, origins: Origins, rows: Array) -> TraceVerdict:
    """Return the verdict on these rows of the join."""
    born = rows[origins.blame[rows] == Blame.BORN]
    if _holds_tokens_otherwise(join, origins, rows):
        reason = "the runs hold the same tokens in other shapes; 'with align = true' lines them up"
        return TraceVerdict("undecided", [], origins.replayed, reason)
    if not origins.replayed:  # The largest jump is the likeliest to be a fault of its own.
        born = born[np.argsort(-origins.excess[born], kind="stable")]
    if len(born):
        return TraceVerdict("fault", list(dict.fromkeys(join.catalog.name[born].tolist())), origins.replayed)
    if unplaced := next((origins.unplaced[row] for row in rows.tolist() if row in origins.unplaced), None):
        return TraceVerdict("fault", [], origins.replayed, unplaced)
    unknown = (
        too_little_paired(join, origins, rows)
        or doubt(join, origins, rows)
        or _cut_short(join, origins, rows)
        or _lacking_gradients(join, origins, rows)
    )
    if unknown:
        return TraceVerdict("undecided", [], origins.replayed, unknown)
    is_equal = np.isin(origins.evidence.status[rows], (EQUAL, MISSING, EXTRA)).all()
    return TraceVerdict("equal" if is_equal else "rounding", [], origins.replayed)


def _holds_tokens_otherwise(join: Join, origins: Origins, rows: Array) -> bool:
    if not (origins.evidence.status[rows] == SHAPE).any():
        return False
    from tensorql.trace.tokens.alignment import aligned_by_token

    return bool(aligned_by_token(join.ref, join.act))


def too_little_paired(join: Join, origins: Origins, rows: Array) -> str | None:
    computed = rows[join.catalog.column("kind")[rows] != "input"]
    status = origins.evidence.status[computed if len(computed) else rows]
    n_missing = int((status == MISSING).sum())
    n_extra = int((status == EXTRA).sum())
    n_paired = len(status) - n_missing - n_extra
    n_possible = n_paired + min(n_missing, n_extra)
    if not n_paired:
        return "no tensor of one side pairs with one of the other"
    if n_paired < _LEAST_PAIRED * n_possible:
        return f"only {n_paired:,} of {n_possible:,} tensors pair"
    return None


def _lacking_gradients(join: Join, origins: Origins, rows: Array) -> str | None:
    """No later tensor vouches for a parameter's gradient."""
    lacking = rows[(origins.evidence.status[rows] == MISSING) & np.isin(rows, list(parameter_modules(join)))]
    if not len(lacking):
        return None
    names = some_of(join.catalog.name[lacking].tolist())
    return f"the actual lacks {names}; is the parameter frozen, or unused?"


def _cut_short(join: Join, origins: Origins, rows: Array) -> str | None:
    """A later pair vouches for a step that the actual lacks. Nothing vouches for those after the last."""
    ref_rows = join.ref_rows[rows]
    is_paired = ~np.isin(origins.evidence.status[rows], (MISSING, EXTRA))
    last = int(np.flatnonzero(is_paired).max())
    # A module often returns its last child's tensor, which a store keeps once.
    extents = join.ref.extents
    places = list(zip(extents.blob[ref_rows].tolist(), extents.offset[ref_rows].tolist()))
    compared = {places[at] for at in np.flatnonzero(is_paired).tolist() if places[at][0] != NULL}
    lacking = [at for at in range(last + 1, len(rows)) if ref_rows[at] != NULL and places[at] not in compared]
    if not lacking:
        return None
    names = some_of([join.catalog.label(row) for row in rows[lacking].tolist()])
    return f"the actual ends at {join.catalog.label(int(rows[last]))}, and lacks {names}"


def doubt(join: Join, origins: Origins, rows: Array) -> str | None:
    """Say why the first of these rows whose answer is unknown is so."""
    unknown = rows[np.isnan(origins.born[rows])]
    if not len(unknown):
        return None
    row = int(unknown[0])
    if origins.blame[row] == Blame.HIDDEN:
        row = int(origins.source[row])
    if row in origins.unplaced:
        return origins.unplaced[row]
    label = join.catalog.label(row)
    evidence = origins.evidence
    if origins.blame[row] == Blame.BORN:
        return f"these rows inherit the fault at {label}; a run with replay= would show their own errors"
    if evidence.status[row] == UNCHECKED:
        return f"{label} cannot be checked"
    if origins.blame[row] == Blame.UNSEEN:
        return "earlier tensors were not read, as they are for 'select born'"
    if evidence.status[row] == SHAPE:
        return f"{label} has another layout; 'why' looks for the view that undoes it"
    error = evidence.error[row]
    if join.catalog.column("kind")[row] == "grad" and not evidence.is_of_every_step:
        test = "tql.locate with grads=True"
        return f"rel_l2 {rounded(error)} at {label} may be rounding or a fault; {test} would tell"
    rounding = "rounding"
    tests = [] if origins.replayed else ["a run with replay="]
    if np.isnan(evidence.noise[row]):
        tests.append("a known-good run after 'against'")
        is_coarser = error < GROSS_ERROR and resembling(error).epsilon > evidence.epsilon[row] > 0
        if is_coarser and not evidence.is_declared:
            rounding = f"rounding in {describe(resembling(error))}"
            tests.append("the option precision")
    test = " or ".join(tests) or "a run of both sides in float32"
    return f"rel_l2 {rounded(error)} at {label} may be {rounding} or a fault; {test} would tell"
