"""A cause may lie in the change from a base model, as when an adapter is merged at the wrong strength."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorql.answer import notes
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes.arrangements import rearrangements
from tensorql.diagnose.causes.fits import affine_repair, roundest_scale, slope_of
from tensorql.diagnose.evidence.sample import PairSample, norm, sample_boxes
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.match.links import Linker, Links, Symptom, Trial
from tensorql.diagnose.repairs import Hypothesis, Repair
from tensorql.diagnose.score import FAR, GAIN, explains
from tensorql.relational.join import partner_rows


@dataclass(frozen=True)
class Base:
    snapshot: Snapshot
    name: str


@dataclass(frozen=True)
class _Update:
    """An `_Update` holds samples of both sides' change from the base."""

    base: Named
    act: Tensor
    wanted: Array
    got: Array
    weights: PairSample

    def left_by(self, scale: float) -> float:
        return norm(self.got - scale * self.wanted) / max(1.0, abs(scale))

    def fits(self, scale: float) -> bool:
        before = min(self.left_by(1), norm(self.got) / max(1.0, abs(scale)))
        return explains(before, self.left_by(scale), int(np.count_nonzero(self.wanted)) - 1)


def with_updates_explained(linker: Linker, links: Links, base: Base) -> Links:
    updates = dict(_updates(linker, links, base))
    unchanged = linker.verifier.compare([(update.base.tensor, update.act) for update in updates.values()])
    links = dict(links)
    for row, outcome in zip(list(updates), unchanged):
        if outcome.status == EQUAL:
            links[row] = replace(links[row], symptom=Symptom("constant", (notes.Remark.NOT_UPDATED,)))
            del updates[row]
    scales = {row: _scale(update) for row, update in updates.items()}
    counts = Counter(filter(None, scales.values()))
    trials = []
    for row, update in updates.items():
        # A factor that other tensors have is paid for already.
        least = update.left_by(own.scale) if (own := scales[row]) else np.inf
        shared = (
            each for each, _ in counts.most_common() if update.left_by(each.scale) ** 2 <= GAIN * least**2
        )
        change = next((each for each in shared if update.fits(each.scale)), None)
        repair = affine_repair(change) if change else _rearrangement(linker, update)
        if repair:
            template = f"{{1}} + {repair.template.replace('{x}', '({x} - {1})')}"
            repair = replace(
                repair, template=template, note=notes.InUpdate(repair.note), operands=(update.base,)
            )
            scale = change.scale if change else 1.0
            rounding = update.weights.rounding() / min(1.0, abs(scale))
            trials.append(
                Trial(row, links[row].act, Hypothesis((*links[row].repairs, repair), rounding, scale))
            )
    return linker.with_better(links, trials)


def _updates(linker: Linker, links: Links, base: Base) -> Iterator[tuple[int, _Update]]:
    verifier = linker.verifier
    base_rows = partner_rows(verifier.join, base.snapshot.catalog)
    for row, link in links.items():
        if link.outcome.matches or link.outcome.residual is None or base_rows[row] < 0:
            continue
        tensors = (
            verifier.tensor("ref", row),
            linker.repaired(row, link),
            base.snapshot.tensor_at(int(base_rows[row])),
        )
        are_alike = all(each.dtype.kind == "float" and each.shape == tensors[0].shape for each in tensors)
        if are_alike and link.hypothesis.fixes and base.snapshot.catalog.readable[base_rows[row]]:
            boxes = sample_boxes(tensors[0].shape, link.outcome.worst_at)
            ours, theirs, start = (np.nan_to_num(verifier.read(each, boxes)).reshape(-1) for each in tensors)
            named = Named(verifier.name("ref", row), tensors[2], base.name)
            weights = PairSample.of(ours, theirs, tensors[0].dtype, tensors[1].dtype)
            yield row, _Update(named, tensors[1], ours - start, theirs - start, weights)


def _scale(update: _Update) -> notes.Affine | None:
    slope = slope_of(update.wanted, update.got)
    if not slope or not update.fits(slope):
        return None
    return roundest_scale(slope, lambda scale: norm(update.got - scale * update.wanted), len(update.got))


def _rearrangement(linker: Linker, update: _Update) -> Repair | None:
    shape = update.act.shape
    change = Term("{0} - {1}", (X, update.base))
    for move in rearrangements(shape, shape):
        if move.cause in ("transposed", "rotary"):
            tensor = Term(move.template.replace("{x}", "{0}"), (change,)).applied(update.act)
            moved = linker.verifier.read(tensor, sample_boxes(shape)[:1])[0]
            wanted = update.wanted[: len(moved)]
            if FAR * norm(moved - wanted) < norm(wanted):
                return move
    return None
