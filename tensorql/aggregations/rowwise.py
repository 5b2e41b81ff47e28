"""Some metrics run over last-axis rows.

A row can be longer than a block, so its parts are merged until it is whole.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, Fields, by_cell
from tensorql.aggregations.batch import Batch, Layout, Segments, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.kernels.constants import KL_UNIT, RECORDS_PER_SEGMENT, SHIFT_ROUNDING, TOTAL
from tensorql.aggregations.scale import common_units, exponent, inner, ratio, scaled, scaled_difference
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

_BOOKKEEPING = ("row", "seen", "length")
_LARGEST = np.finfo(float).max


class Rowwise(Aggregation):
    """A `Rowwise` aggregation keeps a state for each unfinished row, and one total for each id."""

    NEEDS_RUNS = True

    @abstractmethod
    def states(self, batch: Batch, rows: Segments, columns: Array) -> Fields: ...

    @abstractmethod
    def merge_states(self, states: Fields, rows: Segments) -> Fields: ...

    @abstractmethod
    def score(self, states: Fields) -> Fields:
        """Return what each whole row adds to the totals."""

    @abstractmethod
    def total(self, scores: Fields, groups: Segments) -> Fields: ...

    def _call(self, kernel: str, layout: Layout, **choices: Any) -> KernelCall:
        records: dict[str, Any] = {"fields": self.FIELDS, "records_per_segment": RECORDS_PER_SEGMENT}
        return KernelCall(kernel, layout, layout.places(), **records, **choices)

    def from_kernel(self, call: KernelCall) -> AggregateState:
        state = AggregateState(np.repeat(call.layout.ids, RECORDS_PER_SEGMENT), call.out)
        fields = self.fields(call.out)
        used = (fields["seen"] > 0) | (fields["n_rows"] > 0)
        return state.take(used & np.repeat(~call.refused, RECORDS_PER_SEGMENT))

    def reduce(self, batch: Batch) -> AggregateState:
        lengths = batch.planes[:, 1]
        position = batch.position(np.arange(batch.segments.size))
        row, column = np.divmod(position, batch.segments.spread(lengths.clip(min=1)))
        rows = batch.segments.cut_by(row)
        segment = batch.segments.containing(rows.starts)
        fields = {"row": row[rows.starts], "seen": rows.lengths, "length": lengths[segment]}
        state = self.state_of(batch.ids[segment], fields | self.states(batch, rows, column))
        return self._fold(state.take(lengths[segment] > 0))

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        is_total = state.data[:, 0] == TOTAL
        if is_total.all():
            return self._fold(state)
        pending, rows = by_cell(state.take(~is_total))
        states = self.fields(pending.data)
        merged = {name: states[name][rows.starts] for name in _BOOKKEEPING}
        merged["seen"] = rows.sum(states["seen"])
        joined = self.state_of(pending.ids[rows.starts], merged | self.merge_states(states, rows))
        return self._fold(_concat(state.take(is_total), joined))

    def _fold(self, state: AggregateState) -> AggregateState:
        """Score the rows that are whole, and add them to their id's total."""
        row, seen, length = state.data[:, :3].T
        whole = (row != TOTAL) & (seen == length)
        scored = self.state_of(state.ids[whole], self.score(self.fields(state.data[whole])))
        scores = _concat(state.take(row == TOTAL), scored)
        if not len(scores.ids):
            return state
        groups = Segments.of_equal(scores.ids)
        totals = self.state_of(scores.ids[groups.starts], self.total(self.fields(scores.data), groups))
        totals.data[:, 0] = TOTAL
        return _concat(totals, state.take((row != TOTAL) & ~whole))


def _concat(first: AggregateState, second: AggregateState) -> AggregateState:
    ids = np.concatenate([first.ids, second.ids])
    return AggregateState(ids, np.concatenate([first.data, second.data])).take(np.argsort(ids, kind="stable"))


@dataclass(frozen=True)
class RowErrors(Rowwise):
    FIELDS = (*_BOOKKEEPING, "max_r", "max_d", "sum_rr", "sum_dd", "n_rows", "worst")

    def kernel(self, layout: Layout) -> KernelCall:
        return self._call("row_errors", layout)

    def states(self, batch: Batch, rows: Segments, columns: Array) -> Fields:
        max_r = rows.max(batch.abs_r)
        max_d = rows.max(batch.abs_d)
        r = scaled(batch.r, max_r, rows)
        d = scaled_difference(batch, max_d, rows)
        return {
            "max_r": max_r,
            "max_d": max_d,
            "sum_rr": rows.sum(inner(r, r)),
            "sum_dd": rows.sum(inner(d, d)),
        }

    def merge_states(self, states: Fields, rows: Segments) -> Fields:
        merged = {}
        for largest, squares in (("max_r", "sum_rr"), ("max_d", "sum_dd")):
            merged[largest], power = common_units(states[largest], rows)
            merged[squares] = rows.sum(np.ldexp(states[squares], 2 * power))
        return merged

    def score(self, states: Fields) -> Fields:
        power = exponent(states["max_d"]) - exponent(states["max_r"])
        worst = ratio(np.sqrt(states["sum_dd"]), np.sqrt(states["sum_rr"]), power)
        return {"worst": worst, "n_rows": np.ones(len(worst))}

    def total(self, scores: Fields, groups: Segments) -> Fields:
        return {"worst": groups.max(scores["worst"]), "n_rows": groups.sum(scores["n_rows"])}


@dataclass(frozen=True)
class Argmaxes(Rowwise):
    FIELDS = (*_BOOKKEEPING, "n", "top_ref", "at_ref", "top_act", "at_act", "n_rows", "n_agree")

    def kernel(self, layout: Layout) -> KernelCall:
        takes_inf = not layout.rules.finite_only
        return self._call(
            "argmaxes", layout, options=(takes_inf,), nonfinite="refuse" if takes_inf else "skip"
        )

    def states(self, batch: Batch, rows: Segments, columns: Array) -> Fields:
        states = {"n": rows.lengths - rows.count(batch.excluded)}
        for name, side in (("ref", batch.ref), ("act", batch.act)):
            values = without(without(side.real, np.isnan(side.real), -np.inf), batch.excluded, -np.inf)
            top = rows.max(values)
            states[f"top_{name}"] = top
            states[f"at_{name}"] = columns[rows.first(values == rows.spread(top))]
        return states

    def merge_states(self, states: Fields, rows: Segments) -> Fields:
        merged = {"n": rows.sum(states["n"])}
        for name in ("ref", "act"):
            top = rows.max(states[f"top_{name}"])
            merged[f"top_{name}"] = top
            lower = states[f"top_{name}"] < rows.spread(top)
            merged[f"at_{name}"] = rows.min(without(states[f"at_{name}"], lower, np.inf))
        return merged

    def score(self, states: Fields) -> Fields:
        counts = states["n"] > 0
        return {"n_rows": counts, "n_agree": counts & (states["at_ref"] == states["at_act"])}

    def total(self, scores: Fields, groups: Segments) -> Fields:
        return {name: groups.sum(scores[name]) for name in ("n_rows", "n_agree")}


@dataclass(frozen=True)
class Divergence(Rowwise):
    """KL(p || q) is the sum of p (exp(x) - 1 - x), where x = log(q / p). No term is negative.

    Part of a row keeps each side's largest logit, the reference's `mass` below its own, the `gain`, which is
    the logarithm of the actual's mass over that, and the `kl` within the part. A logit is subtracted from
    one of its own side, or else exactly, so that one of -1e38 costs its neighbours no digits.

    A shift of a whole row leaves its KL alone. `sum_shift` adds half the square of each shift beyond
    rounding, which is about what the shift would add to the KL if the values were log-probabilities.
    """

    FIELDS = (*_BOOKKEEPING, "top_ref", "top_act", "mass", "gain", "kl", "n_rows", "sum_kl", "sum_shift")

    def kernel(self, layout: Layout) -> KernelCall:
        return self._call("divergence", layout, nonfinite="skip")

    def states(self, batch: Batch, rows: Segments, columns: Array) -> Fields:
        states = {
            "top_ref": without(batch.ref.real, batch.unusable),
            "top_act": without(batch.act.real, batch.unusable),
            "mass": without(np.ones(rows.size), batch.unusable),
        }
        return self.merge_states(states | {"gain": np.zeros(1), "kl": np.zeros(1)}, rows)

    def merge_states(self, states: Fields, rows: Segments) -> Fields:
        ref = states["top_ref"]
        act = states["top_act"]
        empty = states["mass"] == 0
        top_ref, top_act = (rows.max(without(side, empty, -_LARGEST)) for side in (ref, act))
        p = without(np.exp(ref - rows.spread(top_ref)) * states["mass"], empty)
        q = without(np.exp(act - rows.spread(top_act) + states["gain"]) * states["mass"], empty)
        gap, rest = _exact_difference(act / KL_UNIT, ref / KL_UNIT)
        top_gap, top_rest = map(rows.spread, _exact_difference(top_act / KL_UNIT, top_ref / KL_UNIT))
        in_units = without((gap - top_gap) + (rest - top_rest) + states["gain"] / KL_UNIT, empty)
        mass = rows.sum(p)
        x = in_units * KL_UNIT
        divisor = without(mass, mass == 0, 1.0)
        excess = rows.sum(np.where(x < 1, p * np.expm1(x), q - p)) / divisor
        gain = np.where(excess > -0.5, np.log1p(excess), np.log(rows.sum(q) / divisor))
        x = x - rows.spread(gain)
        in_units = in_units - rows.spread(gain / KL_UNIT)
        far = (q * rows.spread(np.exp(-gain)) - p) / KL_UNIT - p * in_units
        terms = np.where(np.abs(x) < 1, p * _expm1_less_x(x) / KL_UNIT, far)
        kl = rows.sum(terms + p * states["kl"]) / divisor
        return {"top_ref": top_ref, "top_act": top_act, "mass": mass, "gain": gain, "kl": kl}

    def score(self, states: Fields) -> Fields:
        """All totals are in `KL_UNIT`s, so their ratios are means in nats."""
        counts = states["mass"] > 0
        shift = np.abs(states["top_act"] - states["top_ref"] + states["gain"])
        beyond_rounding = np.maximum(shift - SHIFT_ROUNDING * (1 + np.abs(states["top_ref"])), 0)
        sum_shift = np.where(counts, beyond_rounding**2 / 2 / KL_UNIT, 0)
        return {"n_rows": counts / KL_UNIT, "sum_kl": states["kl"], "sum_shift": sum_shift}

    def total(self, scores: Fields, groups: Segments) -> Fields:
        return {name: groups.sum(scores[name]) for name in ("n_rows", "sum_kl", "sum_shift")}


def _exact_difference(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the rounded difference and what the rounding lost, by Knuth's two-sum."""
    rounded = first - second
    taken = first - rounded
    return rounded, (first - (rounded + taken)) + (taken - second)


def _expm1_less_x(x: Array) -> Array:
    series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
    return np.where(np.abs(x) < 1e-3, series, np.expm1(x) - x)
