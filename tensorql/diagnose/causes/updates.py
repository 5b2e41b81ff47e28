"""Causes in the change from a base model, such as an adapter that was merged at the wrong strength."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes import fits
from tensorql.diagnose.causes.residuals import Residuals
from tensorql.diagnose.evidence.sample import PairSample, norm, sample_boxes
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.hypothesis import Hypothesis, Repair
from tensorql.diagnose.match.search import rearrangements
from tensorql.relational.join import partner_rows

_GAIN = 3


@dataclass(frozen=True)
class Base:
    snapshot: Snapshot
    name: str


def explain_updates(residuals: Residuals, base: Base) -> None:
    verifier, links = residuals.verifier, residuals.links
    base_rows, bases = partner_rows(verifier.join, base.snapshot.catalog), {}
    for row in (row for row in residuals.rows if not links[row].proven and base_rows[row] >= 0):
        tensor, act = (
            base.snapshot.tensor(int(base_rows[row])),
            residuals.aligned.tensor("act", residuals.at[row]),
        )
        real = {tensor.dtype.kind, act.dtype.kind, verifier.tensor("ref", row).dtype.kind} == {"float"}
        if (
            real
            and base.snapshot.catalog.readable[base_rows[row]]
            and tensor.shape == act.shape == verifier.shape("ref", row)
        ):
            bases[row] = Named(verifier.name("ref", row), tensor, base.name), act
    unchanged = verifier.compare([(named.tensor, act) for named, act in bases.values()])
    proposed = {}
    for (row, (named, act)), outcome in zip(bases.items(), unchanged):
        if outcome.status == EQUAL:
            links[row] = replace(links[row], symptom=("constant", "the actual is the base, with no update"))
        else:
            proposed[row] = list(_hypotheses(residuals, row, named, act))
    residuals.verify(proposed)


def _hypotheses(residuals: Residuals, row: int, base: Named, act: Tensor) -> Iterator[Hypothesis]:
    """The rounding of the weights blurs a small update, so only that rounding may remain."""
    verifier, before = residuals.verifier, residuals.before[row].outcome
    ref, boxes = verifier.tensor("ref", row), sample_boxes(act.shape, before.worst_at)
    ours, theirs, start = (np.nan_to_num(verifier.read(t, boxes)) for t in (ref, act, base.tensor))
    weights, change = PairSample.of(ours, theirs, ref.dtype, act.dtype), Term("{0} - {1}", (X, base))
    rounding = min(weights.rounding(), before.rel_l2 / _GAIN)
    wanted, got = (ours - start).reshape(-1), (theirs - start).reshape(-1)
    if len(wanted) > 2 and (scale := fits.roundest_scale(wanted, got)) not in (0, 1):
        detail = f"the actual's change from the base is the reference's times {scale:.9g}"
        repair = Repair(f"{{1}} + ({{x}} - {{1}}) / {scale:.9g}", detail, "scaled", operands=(base,))
        allowed = max(min(rounding * max(1, 1 / abs(scale)), before.rel_l2 / 2), before.rel_l2 / 32)
        yield Hypothesis((repair,), allowed, rounding, weights.chance)
    for move in (m for m in rearrangements(act.shape, act.shape) if m.cause in ("transposed", "rotary")):
        template = move.template.replace("{x}", "{0}")
        moved = verifier.read(Term(template, (change,)).applied(act), boxes[:1])[0]
        if _GAIN * norm(moved - wanted[: len(moved)]) < norm(wanted[: len(moved)]):
            template = f"{{1}} + {move.template.replace('{x}', '{x} - {1}')}"
            repair = Repair(
                template, f"in the change from the base, {move.detail}", move.cause, operands=(base,)
            )
            yield Hypothesis((repair,), rounding, rounding, weights.chance)
