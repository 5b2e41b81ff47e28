"""One pass over a pair sums its error for each index of each axis, and for each row and block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import reduce
from itertools import groupby, islice, pairwise
from math import inf, prod, sqrt

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape, box_shape, c_strides, grid_shape, tile_at, tile_shape
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.score import GAIN
from tensorql.planner.slices import Mask

N, R, D, RR, RD, DD, N_BEYOND, N_NONFINITE, N_ZERO = range(9)
"""These are the rows of a table of sums. R is the reference, and D the error, in the pair's unit."""
N_WORST = 9
"""This many of the worst elements are kept, so that all but the last can be listed."""

_MOST_BINS = BLOCK // 2
_BLOCK_WIDTHS = (16, 32, 64, 128, 256)
_TILE = BLOCK // 4
_TILES_PER_TASK = 128


@dataclass(frozen=True)
class GroupFits:
    """`GroupFits` say what is left when each group of values gets a factor, an offset, or both."""

    n_groups: int
    spread: float
    """`spread` is the sum of squares of the actual around the mean of its group."""
    left: Array
    """`left` holds the squared error after each of the three fits."""
    lowest: Array
    highest: Array
    """These bound the lone factor, the lone offset, and the two when they are fitted together."""

    @staticmethod
    def of(sums: Array) -> GroupFits:
        n, r, d, rr, rd, dd = sums[: DD + 1, sums[N] > 0]
        centred_rr = rr - r * r / n
        centred_rd = rd - r * d / n
        centred_dd = dd - d * d / n
        alone = np.where(rr > 0, rd / rr, np.nan)
        joint = np.where(centred_rr > 0, centred_rd / centred_rr, np.nan)
        left = dd - np.nan_to_num(alone) * rd, centred_dd, centred_dd - np.nan_to_num(joint) * centred_rd
        constants = np.stack([1 + alone, d / n, 1 + joint, (d - joint * r) / n])
        return GroupFits(
            len(n),
            float((centred_rr + 2 * centred_rd + centred_dd).sum()),
            np.stack(left).clip(0).sum(1),
            np.fmin.reduce(constants, 1, initial=inf),
            np.fmax.reduce(constants, 1, initial=-inf),
        )

    @staticmethod
    def in_vain(totals: Array, width: int) -> GroupFits:
        """Return the fits for values with these sums, where no group needs a factor or an offset."""
        unchanged = np.array([1.0, 0.0, 1.0, 0.0])
        spread = float(totals[RR] + 2 * totals[RD] + totals[DD])
        return GroupFits(int(totals[N]) // width, spread, np.full(3, totals[DD]), unchanged, unchanged)

    def __add__(self, other: GroupFits) -> GroupFits:
        lowest = np.minimum(self.lowest, other.lowest)
        highest = np.maximum(self.highest, other.highest)
        n_groups = self.n_groups + other.n_groups
        return GroupFits(n_groups, self.spread + other.spread, self.left + other.left, lowest, highest)


@dataclass
class Profile:
    shape: Shape
    unit: float
    peak: float
    """`peak` is the reference's largest magnitude, in that unit."""
    along: list[Array]
    """`along` has a table of sums for each axis. On a very long axis, neighbours share a column."""
    runs: dict[int, GroupFits] = field(default_factory=dict)
    """`runs` holds the fits for whole rows and for blocks along the last axis, by their width."""
    counts: Array = field(default_factory=lambda: np.zeros(4))
    """`counts` has the elements that are above the reference, below it, too large, and made zero."""
    errors: Array = field(default_factory=lambda: np.zeros(2))
    """`errors` has the squared error of the elements beyond the tolerance, and of those too large."""
    worst: Array = field(default_factory=lambda: np.zeros((0, 3)))
    """`worst` has a row for each of the worst elements: its weighted error, its position, and its error."""
    values: set[complex | None] = field(default_factory=set)
    """`values` holds up to two values of the actual, with None for NaN."""

    @property
    def totals(self) -> Array:
        return np.asarray(self.along[0].sum(1))

    def bin_width(self, axis: int) -> int:
        return -(-self.shape[axis] // _MOST_BINS)

    def note_worst(self, elements: Array) -> None:
        both = np.concatenate([self.worst, elements])
        self.worst = both[np.argsort(-both[:, 0], kind="stable")[:N_WORST]]

    def merged(self, other: Profile) -> Profile:
        self.along = [ours + theirs for ours, theirs in zip(self.along, other.along)]
        self.runs = {width: fits + other.runs[width] for width, fits in self.runs.items()}
        self.counts += other.counts
        self.errors += other.errors
        self.note_worst(other.worst)
        self.values = set(islice(self.values | other.values, 2))
        return self


@dataclass(frozen=True)
class _Pair:
    ref: Tensor
    act: Tensor
    mask: Mask | None
    outcome: Outcome
    tolerance: tuple[float, float]
    limit: float

    @property
    def tile(self) -> Shape:
        return tile_shape(self.ref.shape, max(_TILE, min(BLOCK, self.ref.shape[-1])))


def profiles(
    verifier: Verifier, outcomes: Mapping[int, Outcome], limits: Mapping[int, float]
) -> Iterator[tuple[int, Profile]]:
    """Profile these rows, which have one axis or more. `limits` has the largest value that each can hold."""
    tasks = []
    for row, outcome in outcomes.items():
        ref = verifier.tensor("ref", row)
        act = verifier.tensor("act", row)
        tolerance = verifier.comparison.options.differences.tolerance_for(ref.dtype, act.dtype)
        pair = _Pair(ref, act, verifier.mask(row), outcome, tolerance, limits[row])
        tiles = range(prod(grid_shape(ref.shape, pair.tile)))
        tasks += [_ProfileTask(row, pair, tiles[at:][:_TILES_PER_TASK]) for at in tiles[::_TILES_PER_TASK]]
    results = verifier.run(tasks, "describing errors", sum(task.nbytes for task in tasks))
    for row, parts in groupby(results, lambda result: result[0]):
        yield row, reduce(Profile.merged, (profile for _, profile in parts))


@dataclass(eq=False)
class _ProfileTask(Task[tuple[tuple[int, Profile], int]]):
    row: int
    pair: _Pair
    tiles: range

    def __post_init__(self) -> None:
        pair = self.pair
        n_elements = min(pair.ref.numel, len(self.tiles) * prod(pair.tile))
        self.nbytes = n_elements * (pair.ref.dtype.itemsize + pair.act.dtype.itemsize)
        self.memory = 48 * MIB

    def run(self) -> tuple[tuple[int, Profile], int]:
        shape = self.pair.ref.shape
        unit = max(self.pair.outcome.ref_absmax, self.pair.outcome.act_absmax) or 1.0
        profile = Profile(shape, unit, self.pair.outcome.ref_absmax / unit, [])
        profile.along = [
            np.zeros((N_ZERO + 1, -(-size // profile.bin_width(axis)))) for axis, size in enumerate(shape)
        ]
        with np.errstate(all="ignore"):
            for number in self.tiles:
                check_cancelled()
                self._add(profile, tile_at(shape, self.pair.tile, number))
        return (self.row, profile), self.nbytes

    def _add(self, profile: Profile, box: Box) -> None:
        pair = self.pair
        ref, act = (each.dtype.decode(each.read(box)) for each in (pair.ref, pair.act))
        is_counted = np.ones(ref.shape, bool) if pair.mask is None else ~pair.mask.excluded(box)
        _note_values(profile, act[is_counted] if pair.mask else act)
        if np.iscomplexobj(ref) or np.iscomplexobj(act):
            # Places are found as for real numbers, but no factor or sign would mean anything.
            ref, act = np.abs(ref), np.abs(ref) + np.abs(act - ref)
        is_finite = np.isfinite(ref) & np.isfinite(act)
        terms = np.empty((N_ZERO + 1, *ref.shape))
        terms[N] = is_counted & is_finite
        terms[N_NONFINITE] = is_counted & ~is_finite & (ref != act) & ~(np.isnan(ref) & np.isnan(act))
        np.divide(ref, profile.unit, terms[R], dtype=float)
        np.subtract(np.divide(act, profile.unit, dtype=float), terms[R], terms[D])
        if not terms[N].all():
            terms[R : D + 1, terms[N] == 0] = 0
        np.square(terms[R], terms[RR])
        np.multiply(terms[R], terms[D], terms[RD])
        np.square(terms[D], terms[DD])
        sizes = np.abs(terms[R])
        errors = np.abs(terms[D])
        terms[N_BEYOND] = errors > pair.tolerance[0] / profile.unit + pair.tolerance[1] * sizes
        terms[N_ZERO] = act == 0
        profile.counts[:2] += np.count_nonzero(terms[D] > 0), np.count_nonzero(terms[D] < 0)
        profile.counts[3] += np.count_nonzero(terms[D][act == 0])
        profile.errors[0] += np.einsum("i,i", terms[DD].reshape(-1), terms[N_BEYOND].reshape(-1))
        if pair.outcome.status != DIFFERS or pair.outcome.ref_absmax > pair.limit:
            is_too_large = is_counted & np.isfinite(ref) & (np.abs(ref) > pair.limit) & (ref != act)
            profile.counts[2] += np.count_nonzero(is_too_large)
            profile.errors[1] += terms[DD][is_too_large].sum()
        usual_size = pair.outcome.ref_l2 / sqrt(pair.outcome.n_compared) / profile.unit
        _note_worst(profile, box, errors / (sizes + (usual_size or 1.0)), errors)
        _add_sums(profile, box, terms)


def _note_values(profile: Profile, act: Array) -> None:
    if len(profile.values) < 2:
        profile.values.update(None if value != value else value for value in np.unique(act)[:2].tolist())


def _note_worst(profile: Profile, box: Box, weighted: Array, errors: Array) -> None:
    least = profile.worst[-1, 0] if len(profile.worst) == N_WORST else -1.0
    at = np.flatnonzero(weighted > least)
    if len(at) > N_WORST:
        at = at[np.argpartition(-weighted.flat[at], N_WORST)[:N_WORST]]
    indices = np.unravel_index(at, box_shape(box))
    positions = sum(
        (index + part.start) * stride for index, part, stride in zip(indices, box, c_strides(profile.shape))
    )
    profile.note_worst(np.column_stack([weighted.flat[at], positions, errors.flat[at]]))


def _add_sums(profile: Profile, box: Box, terms: Array) -> None:
    last = len(box) - 1
    width = terms.shape[-1]
    rows = terms.sum(-1)
    for axis, part in enumerate(box):
        if axis == last:
            sums = terms.reshape(len(terms), -1, width).sum(1)
        else:
            sums = rows.sum(tuple(1 + other for other in range(last) if other != axis))
        bins = np.arange(part.start, part.stop) // profile.bin_width(axis)
        if profile.bin_width(axis) > 1:
            sums = np.add.reduceat(sums, np.flatnonzero(np.diff(bins, prepend=-1)), 1)
        profile.along[axis][:, bins[0] : bins[-1] + 1] += sums
    rows = rows.reshape(len(rows), -1)
    found = {width: GroupFits.of(rows)} if last > 1 and width == profile.shape[-1] else {}
    widths = [block for block in _BLOCK_WIDTHS if block < profile.shape[-1] and not profile.shape[-1] % block]
    found |= _block_fits(terms[: DD + 1].reshape(DD + 1, -1, width), rows, widths)
    for size, fits in found.items():
        profile.runs[size] = profile.runs[size] + fits if size in profile.runs else fits


def _block_fits(terms: Array, rows: Array, widths: Sequence[int]) -> Iterator[tuple[int, GroupFits]]:
    """These take half the time of a profile. So they are tried on the worst row first."""
    if not widths:
        return
    worst = int(rows[DD].argmax())
    probe = GroupFits.of(_in_blocks(terms[:, worst], widths[0]))
    if GAIN * probe.left.min() >= rows[DD, worst] > 0:
        yield from ((width, GroupFits.in_vain(rows.sum(1), width)) for width in widths)
        return
    for done, width in pairwise([1, *widths]):
        terms = _in_blocks(terms, width // done)
        yield width, GroupFits.of(terms)


def _in_blocks(terms: Array, width: int) -> Array:
    return np.asarray(np.einsum("tbi->tb", terms.reshape(len(terms), -1, width)))
