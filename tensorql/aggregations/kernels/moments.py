"""These are the kernels of `Summary`, `InRange`, `FourthMoments` and `Covariance`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.aggregations.kernels.constants import ALIKE_ENERGY, LEAST_SQUARES
from tensorql.aggregations.kernels.narrow import sums_in_float32
from tensorql.aggregations.kernels.segment import Segment, is_finite, zeros
from tensorql.jit.values import F64, I64, Value, Variable, full, loop, maximum, minimum, when, where

_CANCELLATION = 0.99
_MOST_ROUNDS = 3
_LEAST_SPREAD = 0.9


class _Centre:
    """A `_Centre` holds one side's mean, as a shift and an offset from it, and its centred sum of squares."""

    def __init__(self) -> None:
        self.shift = Variable(0.0)
        self.offset = Variable(0.0)
        self.m2 = Variable(0.0)

    def settle(self, total: Value, squares: Value, count: Value) -> Value:
        """Set the fields from the sums of the shifted values.

        Return whether the shift was too far off to trust them.
        """
        self.offset.set(total / maximum(count, 1))
        self.m2.set(maximum(squares - total * self.offset, 0))
        return total * self.offset * (1 - _CANCELLATION) > self.m2 * _CANCELLATION

    def move_to_mean(self) -> None:
        self.shift += self.offset


def summary(segment: Segment) -> None:
    low = Variable(full(np.inf, segment.exact))
    high = Variable(full(-np.inf, segment.exact))
    (n_nonzero, n_neg) = zeros(2, segment.integer)
    (total, sum_abs, sum_sq) = zeros(3)
    for lanes in segment.vectors():
        low.lower_to(where(lanes.kept, lanes.ref, np.inf))
        high.raise_to(where(lanes.kept, lanes.ref, -np.inf))
        n_nonzero += (lanes.ref != 0).to(segment.integer)
        n_neg += (lanes.ref < 0).to(segment.integer)
        x = lanes.r
        total += x
        sum_abs += abs(x)
        sum_sq.add_product(x, x)
    segment.refuse_unless(is_finite(sum_sq.sum()))
    count = segment.n_kept().to(F64)
    centre = _Centre()
    cancels = Variable(centre.settle(total.sum(), sum_sq.sum(), count))
    for _ in loop(1, _MOST_ROUNDS):
        with when(cancels):
            centre.move_to_mean()
            sum_u, sum_uu = zeros(2)
            for lanes in segment.vectors():
                u = where(lanes.kept, lanes.r - centre.shift, 0)
                sum_u += u
                sum_uu.add_product(u, u)
            cancels.set(centre.settle(sum_u.sum(), sum_uu.sum(), count))
    if segment.zeroed != "nothing":
        n_nan, n_posinf, n_neginf = zeros(3, segment.integer)
        for lanes in segment.vectors(as_stored=True):
            n_nan += (lanes.ref != lanes.ref).to(segment.integer)
            n_posinf += (lanes.ref == np.inf).to(segment.integer)
            n_neginf += (lanes.ref == -np.inf).to(segment.integer)
        segment.write(n_nan=n_nan.sum(), n_posinf=n_posinf.sum(), n_neginf=n_neginf.sum())
    segment.write(
        n_finite=count,
        n_zero=count - n_nonzero.sum().to(F64),
        n_neg=n_neg.sum(),
        min=where(count > 0, low.min() + 0, 0),
        max=where(count > 0, high.max() + 0, 0),
        sum=total.sum(),
        sum_abs=sum_abs.sum(),
        sum_sq=sum_sq.sum(),
        shift=centre.shift,
        offset=centre.offset,
        m2=centre.m2,
        first=segment.element(0, 0),
    )


def in_range(segment: Segment) -> None:
    low = segment["low"]
    high = segment["high"]
    (count,) = zeros(1, I64)
    for lanes in segment.vectors():
        x = lanes.r
        count += (lanes.kept & (x >= low) & (x <= high)).to(I64)
    segment.write(count=count.sum())


def fourth_moments(segment: Segment) -> None:
    (total,) = zeros(1)
    (sizes,) = zeros(1, segment.exact)
    for lanes in segment.vectors():
        total += lanes.r
        sizes.raise_to(abs(lanes.ref))
    segment.refuse_unless(is_finite(total.sum()))
    count = segment.n_kept().to(F64)
    largest = sizes.max().to(F64)
    centre = _Centre()
    next_power_of_two = (((largest.bits >> 52) + 1) << 52).view(F64)
    unit = where(largest > 0, next_power_of_two, 1)
    per_unit = 1 / unit
    m3 = Variable(0.0)
    m4 = Variable(0.0)
    n_rounds = Variable(1)
    centre.offset.set(total.sum() / maximum(count, 1) * per_unit)
    for done in loop(0, n_rounds):
        centre.move_to_mean()
        powers = zeros(4)
        for lanes in segment.vectors():
            u = where(lanes.kept, lanes.r * per_unit - centre.shift, 0)
            for power, term in zip(powers, (u, u * u, u * u * u, (u * u) * (u * u))):
                power += term
        s1, s2, s3, s4 = (power.sum() for power in powers)
        n_rounds += (centre.settle(s1, s2, count) & (done + 1 < _MOST_ROUNDS)).to(I64)
        mean = centre.offset
        m3.set(s3 - mean * (3 * s2 - 2 * mean * s1))
        m4.set(s4 - mean * (4 * s3 - mean * (6 * s2 - 3 * mean * s1)))
    segment.write(
        n=count, largest=largest, shift=centre.shift, offset=centre.offset, m2=centre.m2, m3=m3, m4=m4
    )


def _narrow_moments(part: Segment) -> list[Value]:
    def visit(r: Value, a: Value, sums: Sequence[Variable]) -> None:
        sum_r, sum_a, rr, aa, dd = sums
        sum_r += r
        sum_a += a
        for total, value in ((rr, r), (aa, a), (dd, a - r)):
            total.add_product(value, value)

    return sums_in_float32(part, 5, visit)


def covariance(segment: Segment) -> None:
    count = segment.n_kept().to(F64)
    ref = _Centre()
    act = _Centre()
    co = Variable(0.0)
    n_rounds = Variable(1)
    if segment.sums_in_float32:
        sum_r, sum_a, rr, aa, dd = segment.apart(_narrow_moments, Variable(0), segment.length)
        ref.settle(sum_r, rr, count)
        act.settle(sum_a, aa, count)
        co.set((rr + aa - dd) / 2 - sum_r * act.offset)
        # These sums will do if the means cancel little of them, and neither side drowns the other.
        are_centred = (ref.m2 > _LEAST_SPREAD * rr) & (act.m2 > _LEAST_SPREAD * aa)
        are_alike = maximum(rr, aa) < ALIKE_ENERGY * minimum(rr, aa)
        with when(are_centred & are_alike & (rr > LEAST_SQUARES) & is_finite(rr + aa + dd)):
            n_rounds.set(0)
        with when(n_rounds > 0):
            ref.offset.set(0)
            act.offset.set(0)
    for done in loop(0, n_rounds):
        ref.move_to_mean()
        act.move_to_mean()
        sum_u, sum_v, sum_uu, sum_vv, sum_uv = zeros(5)
        for lanes in segment.vectors():
            r = lanes.r
            a = lanes.a
            u = where(lanes.kept, r - ref.shift, 0)
            v = where(lanes.kept, a - act.shift, 0)
            sum_u += u
            sum_v += v
            sum_uu.add_product(u, u)
            sum_vv.add_product(v, v)
            sum_uv.add_product(u, v)
        cancels = ref.settle(sum_u.sum(), sum_uu.sum(), count) | act.settle(sum_v.sum(), sum_vv.sum(), count)
        co.set(sum_uv.sum() - sum_u.sum() * act.offset)
        n_rounds += (cancels & (done + 1 < _MOST_ROUNDS)).to(I64)
    segment.refuse_unless(is_finite(ref.offset + act.offset))
    segment.write(
        n=count,
        max_r=abs(ref.shift + ref.offset) + ref.m2 > 0,  # Any ordinary magnitude picks the same units.
        max_a=abs(act.shift + act.offset) + act.m2 > 0,
        m2_r=ref.m2,
        m2_a=act.m2,
        co=co,
        shift_r=ref.shift,
        offset_r=ref.offset,
        shift_a=act.shift,
        offset_a=act.offset,
    )
