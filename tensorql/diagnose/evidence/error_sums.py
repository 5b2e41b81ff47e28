"""Scans measure the signs of a pair's errors, and its sums of products for each index of each axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from math import frexp
from string import ascii_letters

import numpy as np

from tensorql.aggregations.signs import ErrorSigns
from tensorql.core.boxes import BLOCK, Shape, batches
from tensorql.core.dtypes import Array
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import Outcome
from tensorql.planner.slices import plan_slices

_LONGEST_AXIS = 2 * BLOCK
_INDICES_PER_SCAN = BLOCK // 4
"""Each index of an axis has a state, so pairs are scanned a few at a time."""


@dataclass(frozen=True)
class ErrorSums:
    shape: Shape
    along: dict[int, Array]
    """For each axis, the rows hold the sums of ref², ref·act, act² and error² at each index, in one unit."""
    n_above: int = 0
    n_below: int = 0
    total: float = 0.0

    @staticmethod
    def of_arrays(ref: Array, act: Array) -> ErrorSums:
        """Return the sums along the axes of a sample."""
        unit = max(np.abs(ref).max(), np.abs(act).max()) or 1.0
        ref = ref / unit
        act = act / unit
        factors = (ref, ref), (ref, act), (act, act), (act - ref, act - ref)
        axes = ascii_letters[: ref.ndim]
        along = {
            axis: np.stack([np.einsum(f"{axes},{axes}->{axes[axis]}", *pair) for pair in factors])
            for axis in _axes(ref.shape)
        }
        return ErrorSums(ref.shape, along)


def error_sums(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> Iterator[tuple[int, ErrorSums]]:
    rows = sorted(outcomes)
    if not rows:
        return
    signs = verifier.measure(verifier.comparison.only(np.array(rows)), [ErrorSigns()]).fields(ErrorSigns())
    shapes = {row: verifier.shape("ref", row) for row in rows}
    n_indices = [min(max(shape, default=1), _INDICES_PER_SCAN) for shape in shapes.values()]
    for first, stop in pairwise(batches(n_indices, _INDICES_PER_SCAN)):
        along: dict[int, dict[int, Array]] = {row: {} for row in rows[first:stop]}
        for axis in sorted({axis for row in along for axis in _axes(shapes[row])}):
            having_it = {row: outcomes[row] for row in along if axis in _axes(shapes[row])}
            for row, sums in _sums_along(verifier, axis, having_it):
                along[row][axis] = sums
        for at, row in enumerate(along, first):
            counts = int(signs["n_above"][at]), int(signs["n_below"][at])
            yield row, ErrorSums(shapes[row], along[row], *counts, float(signs["total"][at]))


def _axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if 1 < size <= _LONGEST_AXIS]


def _sums_along(
    verifier: Verifier, axis: int, outcomes: Mapping[int, Outcome]
) -> Iterator[tuple[int, Array]]:
    whole = verifier.comparison
    rows = np.array(list(outcomes))
    slices = plan_slices(whole.join, rows, whole.options, (axis,), [])
    comparison = replace(whole, rows=rows, per_axis=(axis,), slices=slices)
    measured = verifier.measure(comparison, [whole.options.differences])
    sizes = [verifier.shape("ref", row)[axis] for row in outcomes]
    # Each index has its sums in powers of two of its own. One for the whole pair makes them comparable.
    units = [frexp(max(outcome.ref_absmax, outcome.act_absmax))[1] for outcome in outcomes.values()]
    common = np.repeat(units, sizes)
    sums = [
        np.ldexp(measured[f"sum_{left}{right}"], measured.power(left) + measured.power(right) - 2 * common)
        for left, right in ("rr", "ra", "aa", "dd")
    ]
    return zip(outcomes, np.split(np.stack(sums), np.cumsum(sizes)[:-1], axis=1))
