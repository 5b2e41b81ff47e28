"""The search tries repairs on a sample of a pair, and returns the few that are worth measuring whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import log2, prod

import numpy as np

from tensorql.answer import notes
from tensorql.core.boxes import BLOCK, SLAB, Box, batches
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.core.units import MIB
from tensorql.diagnose.causes import fits
from tensorql.diagnose.causes.arrangements import rearrangements
from tensorql.diagnose.causes.functions import mapped
from tensorql.diagnose.causes.row_order import permuted_rows
from tensorql.diagnose.evidence.sample import PairSample, read_boxes, sample_boxes
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.repairs import Hypothesis, Repair, composed
from tensorql.diagnose.score import ALIKE, FAR, FEW, GAIN, VERY_FAR, about_as_good, explains
from tensorql.execution.scan.task import NUMPY_SCRATCH
from tensorql.planner.slices import Mask
from tensorql.views.operations.cast import cast

_KEPT = 4
_FIRST_OF_TWO = ("transposed", "permuted_axes", "reshaped", "padded")
_SHIFTS = (1, -1, 2, -2)
_HELD_ELEMENTS = 8 * BLOCK
_PROBES_PER_TASK = 64

Chain = tuple[Repair, ...]


@dataclass(frozen=True)
class Probe:
    """A `Probe` is a pair to search."""

    ref: Tensor
    act: Tensor
    outcome: Outcome | None = None
    """`outcome` compares the two whole, perhaps in another order of their values."""
    mask: Mask | None = None
    is_thorough: bool = False
    """A thorough search also reads both tensors whole, for the order of their rows."""


@dataclass(frozen=True)
class Candidate:
    hypothesis: Hypothesis
    error: float
    """`error` is the `rel_l2` that it leaves in the sample, or that of rounding if that is more."""
    chance: float


def search(verifier: Verifier, probes: Sequence[Probe]) -> list[list[Candidate]]:
    """For each pair, return the repairs that fit its sample about equally well, the simplest first."""
    sizes = [max(probe.act.numel if probe.is_thorough else 0, SLAB // _PROBES_PER_TASK) for probe in probes]
    tasks = [_SearchTask(probes[start:stop]) for start, stop in pairwise(batches(sizes, SLAB))]
    results = verifier.run(tasks, "looking for causes", sum(task.nbytes for task in tasks))
    return [candidates for batch in results for candidates in batch]


@dataclass(eq=False)
class _SearchTask(Task[tuple[list[list[Candidate]], int]]):
    probes: Sequence[Probe]

    def __post_init__(self) -> None:
        self.nbytes = sum(probe.act.numel * probe.act.dtype.itemsize for probe in self.probes)
        self.memory = NUMPY_SCRATCH + (64 if any(probe.is_thorough for probe in self.probes) else 16) * MIB

    def run(self) -> tuple[list[list[Candidate]], int]:
        found = []
        bytes_read = 0
        for probe in self.probes:
            check_cancelled()
            ref = _MeteredTensor(probe.ref)
            act = _MeteredTensor(probe.act)
            with np.errstate(all="ignore"):
                found.append(_Search(replace(probe, ref=ref, act=act)).candidates())
            bytes_read += ref.bytes_read + act.bytes_read
        return found, bytes_read


class _MeteredTensor(Tensor):
    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.dtype = source.dtype
        self.shape = source.shape
        self.bytes_read = 0

    @property
    def fast_axis(self) -> int:
        return self.source.fast_axis

    def read(self, box: Box) -> Array:
        values = self.source.read(box)
        self.bytes_read += values.nbytes
        return values


class _Search:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.ref = probe.ref
        self.act = probe.act
        self.types = self.ref.dtype, self.act.dtype
        if (self.ref.dtype.kind == "complex") != (self.act.dtype.kind == "complex"):
            self.ref, self.act = (cast(tensor, dtype_named("complex128")) for tensor in (self.ref, self.act))
        self.boxes = sample_boxes(self.ref.shape, probe.outcome.worst_at if probe.outcome else None)
        self.ref_values = read_boxes(self.ref, self.boxes)
        self.is_counted = np.ones(self.ref_values.shape, bool)
        if probe.mask is not None:
            excluded = np.stack([probe.mask.excluded(box).reshape(-1) for box in self.boxes])
            self.is_counted = ~excluded.repeat(self.ref_values.size // excluded.size, 1)
        self.as_is = self._sample_after(()) if self.ref.shape == self.act.shape else None

    def candidates(self) -> list[Candidate]:
        """Dearer kinds of repair are tried only while the cheaper ones leave much of the error."""
        as_is = self.as_is
        found = list(self._completed((), as_is)) if as_is else []
        if as_is and (roundings := list(fits.rounded(as_is))) and not as_is.n_unmatched:
            hypotheses = (Hypothesis((repair,), as_is.rounding()) for repair in roundings)
            return [Candidate(hypothesis, as_is.rounding(), as_is.chance) for hypothesis in hypotheses]
        if as_is and not self._is_done(found):
            found += (self._candidate((fit.repair,), as_is, fit) for fit in mapped(as_is))
        if as_is and not self._is_done(found) and VERY_FAR * as_is.error > as_is.chance:
            found += self._shifts(as_is)
        of_all_values = (self._short_chains, self._pairs_of_repairs) if self._may_all_be_moved() else ()
        for chains in (*of_all_values, self._row_orders):
            if not self._is_done(found) and self._may_be_moved(found):
                found += self._tried(list(chains()))
        best = about_as_good(found, lambda candidate: candidate.error)
        return sorted(best, key=lambda candidate: candidate.hypothesis.complexity)[:_KEPT]

    def _is_done(self, found: list[Candidate]) -> bool:
        """Tell whether some repair leaves far less than there was, and than unrelated values would."""
        before = self.as_is.error if self.as_is and not self.as_is.n_unmatched else np.inf
        repaired = (candidate for candidate in found if candidate.hypothesis.repairs)
        return any(FAR * each.error <= min(before, each.chance) for each in repaired)

    def _may_all_be_moved(self) -> bool:
        """Values that are near their counterparts may be so by symmetry, but then the norm is the same."""
        outcome = self.probe.outcome
        if not (self.as_is and self.as_is.is_mostly_in_place and outcome and outcome.ref_l2):
            return True
        return abs((outcome.act_l2 / outcome.ref_l2) ** 2 - 1) <= ALIKE + _rounding(outcome, self.as_is)

    def _may_be_moved(self, found: list[Candidate]) -> bool:
        """Moving values keeps their norm. Noise adds its square to that of the norm."""
        outcome = self.probe.outcome
        if self.as_is is None or self.as_is.n_unmatched:
            return True
        if all(FAR * candidate.error > candidate.chance for candidate in found):
            return True
        if outcome is None or not outcome.ref_l2 or outcome.matches:
            return False
        return FAR * abs((outcome.act_l2 / outcome.ref_l2) ** 2 - 1) <= outcome.rel_l2**2 + _rounding(
            outcome, self.as_is
        )

    def _short_chains(self) -> Iterator[Chain]:
        return ((repair,) for repair in rearrangements(self.ref.shape, self.act.shape))

    def _starts(self) -> list[Chain]:
        every = rearrangements(self.ref.shape, self.act.shape)
        firsts = [each for each in every if each.cause in _FIRST_OF_TWO and not each.on_reference]
        return [(each,) for each in firsts[:_KEPT]]

    def _pairs_of_repairs(self) -> Iterator[Chain]:
        ref = self.ref.shape
        act = self.act.shape
        for start in self._starts():
            yield from ((*start, second) for second in rearrangements(ref, ref) if second.cause == "rotary")
        if prod(act) > prod(ref) and len(act) > 1:
            turned = (*act[:-2], *act[-2:][::-1])
            for transpose in rearrangements(turned, act)[:1]:
                yield from ((transpose, crop) for crop in rearrangements(ref, turned))

    def _row_orders(self) -> Iterator[Chain]:
        if not self.probe.is_thorough:
            return
        starts = self._starts()
        if self.as_is:
            is_in_place = GAIN * self.as_is.error < self.as_is.chance
            starts = [()] if is_in_place else [(), *starts]
        for start in starts:
            yield from (
                (*start, order) for order in permuted_rows(self.ref, composed(*start).applied(self.act))
            )

    def _tried(self, chains: Sequence[Chain]) -> Iterator[Candidate]:
        """One box says which few are worth the others."""
        if len(chains) > _KEPT and self.act.numel <= _HELD_ELEMENTS and not isinstance(self.act, ArrayTensor):
            held = self.act.read_flat(0, self.act.numel).reshape(self.act.shape)
            self.act = ArrayTensor(self.act.dtype, self.act.shape, held)  # That is cheaper than many reads.
        box = int(np.nan_to_num(self.ref_values.std(1)).argmax())
        glances = {chain: self._sample_after(chain, slice(box, box + 1)) for chain in chains}
        ranks = {
            chain: (-round(each.correlation, FEW), each.n_unmatched)
            for chain, each in glances.items()
            if each
        }
        for chain in sorted(ranks, key=ranks.__getitem__)[:_KEPT]:
            if sample := self._sample_after(chain):
                found = self._completed(chain, sample)
                yield from (each for each in found if self._is_evidence(each, sample, log2(len(chains))))

    def _is_evidence(self, candidate: Candidate, sample: PairSample, cost: float) -> bool:
        """Where two shapes leave no other way, even a few equal values will do."""
        before = sample.chance
        if self.as_is and not self.as_is.n_unmatched:
            before = min(before, self.as_is.error)
        is_exact = sample.error <= sample.rounding() and (not self.as_is or not sample.error)
        return is_exact or explains(before, candidate.error, sample.count, cost)

    def _sample_after(self, chain: Chain, which: slice = slice(None)) -> PairSample | None:
        """A repair that fails, or that goes past a limit on scripts or views, is dropped."""
        try:
            if any(repair.on_reference for repair in chain):
                hypothesis = Hypothesis(chain)
                ref = hypothesis.expression(True).applied(self.ref)
                act = hypothesis.expression().applied(self.act)
                boxes = sample_boxes(ref.shape)
                return PairSample.of(read_boxes(ref, boxes), read_boxes(act, boxes), *self.types)
            act_values = read_boxes(composed(*chain).applied(self.act), self.boxes[which])
        except TensorQLError:
            if not chain:
                raise
            return None
        is_counted = self.is_counted[which]
        return PairSample.of(self.ref_values[which][is_counted], act_values[is_counted], *self.types)

    def _completed(self, chain: Chain, sample: PairSample) -> Iterator[Candidate]:
        """Yield the chain alone, and with each fit that it leaves room for."""
        yield self._candidate(chain, sample, None)
        if not any(repair.on_reference for repair in chain) and sample.error > sample.rounding() / FEW:
            for fit in fits.affine(sample):
                yield self._candidate((*chain, fit.repair), sample, fit)

    def _candidate(self, chain: Chain, sample: PairSample, fit: fits.Fit | None) -> Candidate:
        scale = fit.scale if fit else 1.0
        error = fit.error if fit else sample.error
        rounding = sample.rounding(scale)
        if fit and fit.repair.cause == "mapped":
            rounding = FEW * sample.precision.epsilon
        elif error <= rounding and not any(repair.on_reference for repair in chain):
            chain += fits.stated_precision(sample, fit) if chain else ()
        # Nothing is rounded between two sides of one precision, unless one was computed from the other.
        is_rounded = fit or sample.precisions[0] is not sample.precisions[1]
        hypothesis = Hypothesis(chain, rounding if is_rounded else 0.0, scale)
        unmatched = sample.n_unmatched / self.ref_values.size
        return Candidate(
            hypothesis, max(error * min(1.0, abs(scale)), rounding / FEW, unmatched), sample.chance
        )

    def _shifts(self, as_is: PairSample) -> Iterator[Candidate]:
        """A shift is proven where the two overlap. Rolling the actual back is a fix if the edge then fits."""
        for axis, size in enumerate(self.ref.shape):
            for shift in _SHIFTS if size >= 2 * FEW else ():
                later, earlier = (
                    f"{{x}}[{':, ' * axis}{key}]" for key in (f"{abs(shift)}:", f":-{abs(shift)}")
                )
                of_ref, of_act = (later, earlier) if shift > 0 else (earlier, later)
                note = notes.Shifted(axis, shift)
                cuts = Repair("shifted", of_act, note), Repair("shifted", of_ref, note, on_reference=True)
                moved = self._sample_after(cuts)
                if moved and explains(min(moved.chance, as_is.error) / GAIN, moved.error, moved.count):
                    roll = Repair("shifted", f"roll({{x}}, {shift}, axis={axis})", note)
                    yield self._candidate((roll,), moved, None)
                    yield self._candidate(cuts, moved, None)


def _rounding(outcome: Outcome, sample: PairSample) -> float:
    """Return the share by which rounding may change a squared norm. Its errors mostly cancel."""
    if sample.precisions[0] is sample.precisions[1]:
        return 0.0
    return FEW * FAR * sample.precision.epsilon * outcome.ref_absmax / outcome.ref_l2
