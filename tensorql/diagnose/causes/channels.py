"""Each row, column or block may have a factor or an offset of its own, which some tensor may supply."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from math import sqrt
from typing import Literal

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.answer import notes
from tensorql.core.boxes import whole
from tensorql.core.dtypes import FLOAT32, Array
from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.profile import DD, RD, RR, GroupFits, N, Profile
from tensorql.diagnose.evidence.sample import norm
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Named, Term
from tensorql.diagnose.repairs import Repair
from tensorql.diagnose.score import FAR, FEW, SHARP, VERY_FAR, about_as_good, explains
from tensorql.names.families import numbers_in

_MAX_VECTORS = 32
_Form = tuple[str, str, Literal["times", "divided by", "times one plus"], Callable[[Array], Array]]
_FORMS: tuple[_Form, ...] = (
    ("{0}", "/", "times", lambda values: values),
    ("{0}", "*", "divided by", lambda values: 1 / values),
    ("1 + {0}", "/", "times one plus", lambda values: 1 + values),
)


@dataclass(frozen=True)
class Channels:
    note: notes.Factors
    n_constants: int
    gain: float
    """`gain` is how many times smaller the error is after the fit."""
    factors: Array | None = None
    """`factors` are there where each index of an axis has one. They are NaN where the reference is zero."""

    @property
    def is_a_cause(self) -> bool:
        """So many constants fit much by the way. A fit that leaves a large part only describes the error."""
        return self.gain >= FAR and VERY_FAR * self.note.rel_l2 <= 1

    @property
    def signs(self) -> notes.Signs | None:
        if self.factors is None or self.note.axis is None:
            return None
        known = self.factors[np.isfinite(self.factors)]
        if (np.abs(np.abs(known) - 1) > self.note.rel_l2 + FLOAT32.epsilon).any():
            return None
        return notes.Signs(self.note.axis, int((known < 0).sum()), len(self.factors))


def channels_of(profile: Profile) -> Channels | None:
    """Return the fit with the fewest constants that does about as well as any."""
    shape = profile.shape
    found: list[Channels] = []
    for axis, sums in enumerate(profile.along):
        if profile.bin_width(axis) == 1 and shape[axis] > 1:
            found += _fits(profile, GroupFits.of(sums), axis, 0)
    for width, fits in profile.runs.items():
        found += _fits(profile, fits, None, width)
    best = about_as_good(found, lambda channels: 1 / channels.gain)
    return min(best, key=lambda channels: channels.n_constants, default=None)


def _fits(profile: Profile, fits: GroupFits, axis: int | None, width: int) -> Iterator[Channels]:
    totals = profile.totals
    before = sqrt(max(0.0, min(totals[DD], fits.spread)))
    size = sqrt(max(totals[RR], totals[RR] + 2 * totals[RD] + totals[DD]))
    units = np.array([1, profile.unit, 1, profile.unit])
    ranges = list(zip((fits.lowest * units).tolist(), (fits.highest * units).tolist()))
    kinds = (ranges[0], None), (None, ranges[1]), (ranges[2], ranges[3])
    for left, (scales, offsets) in zip(fits.left.tolist(), kinds):
        n_constants = fits.n_groups * (2 if scales and offsets else 1)
        n_free = totals[N] - n_constants
        if FEW * n_constants > totals[N]:
            continue
        after = max(sqrt(left * totals[N] / n_free), FLOAT32.epsilon * size)
        # Any factor comes near in a group where one value holds most of the weight.
        n_weighty = FEW * totals[RR] / profile.peak**2 if profile.peak and scales else n_free
        is_loose = SHARP * after > before
        if explains(before, after, min(n_free, n_weighty - n_constants) if is_loose else n_free):
            factors = None
            if axis is not None and not offsets:
                factors = 1 + profile.along[axis][RD] / profile.along[axis][RR]
            note = notes.Factors(axis, width, width == profile.shape[-1], scales, offsets, after / size)
            yield Channels(note, n_constants, before / after, factors)


@dataclass
class Vectors:
    """These are the vectors of both sides. The reference's count only if a step can name it."""

    verifier: Verifier
    reference: str | None

    @cached_property
    def _index(self) -> dict[Hashable, list[tuple[SideName, int]]]:
        verifier = self.verifier
        index: dict[Hashable, list[tuple[SideName, int]]] = {}
        for side in SIDES[::-1] if self.reference else SIDES[1:]:
            for row in np.flatnonzero(verifier.real(side)).tolist():
                shape = verifier.shape(side, row)
                if max(shape, default=0) == np.prod(shape):
                    for layer in {(), numbers_in(verifier.name(side, row))[:1]}:
                        index.setdefault((verifier.place(row), max(shape), layer), []).append((side, row))
        return index

    def repair(self, row: int, channels: Channels) -> Repair | None:
        """Return the repair by the first vector that gives these factors, in the same layer if it can."""
        verifier = self.verifier
        factors = channels.factors
        axis = channels.note.axis
        if factors is None or axis is None:
            return None
        layers = numbers_in(verifier.name("ref", row))[:1], ()
        near = (self._index.get((verifier.place(row), len(factors), layer), []) for layer in layers)
        n_after = len(verifier.shape("ref", row)) - axis - 1
        known = np.isfinite(factors)
        for side, at in dict.fromkeys(found for listed in near for found in listed[:_MAX_VECTORS]):
            tensor = verifier.tensor(side, at)
            name = verifier.name(side, at)
            values = verifier.read(tensor, [whole(tensor.shape)])[0]
            for template, symbol, form, as_factors in _FORMS:
                misfit = norm((as_factors(values) - factors)[known])
                if misfit <= FAR * channels.note.rel_l2 * norm(factors[known]):
                    operand: Term | Named = Named(name, tensor, self.reference if side == "ref" else None)
                    operand = operand if template == "{0}" else Term(template, (operand,))
                    if n_after or len(tensor.shape) > 1:
                        operand = Term(f"reshape({{0}}, {[-1, *[1] * n_after]})", (operand,))
                    note = notes.FactorsFrom(name, side, form, axis)
                    return Repair("channel_scaled", f"{{x}} {symbol} {{1}}", note, operands=(operand,))
        return None
