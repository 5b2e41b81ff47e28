"""A few small boxes of two tensors are enough to reject nearly every wrong idea without a scan."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod, sqrt

import numpy as np

from tensorql.core.boxes import Box, Shape, tile_shape, unravel, whole
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, narrower_float, value_table
from tensorql.core.once import once
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.diagnose.score import FAR, MARGIN, ROUNDING, UNRELATED

BFLOAT16 = dtype_named("bfloat16")
FLOAT16 = dtype_named("float16")

_BOX_ELEMENTS = 512
_WHOLE_ELEMENTS = 4096
_PLACES = (0.382, 0.854, 0.146)
"""These are off every simple fraction, so that boxes straddle heads and blocks."""


def sample_boxes(shape: Shape, worst_at: int | None = None) -> list[Box]:
    """Return boxes at fixed places, and one around the largest error, which a sparse tensor needs."""
    if prod(shape) <= _WHOLE_ELEMENTS:
        return [whole(shape)]
    tile = tile_shape(shape, _BOX_ELEMENTS, range(len(shape)))
    room = [size - side for size, side in zip(shape, tile)]
    corners = [
        [int((free + 1) * (place * (1 + 2 * axis) % 1)) for axis, free in enumerate(room)]
        for place in _PLACES
    ]
    corners.append(room if worst_at is None else list(map(min, unravel(worst_at, shape), room)))
    return [tuple(slice(at, at + side) for at, side in zip(corner, tile)) for corner in corners]


def read_boxes(tensor: Tensor, boxes: Sequence[Box]) -> Array:
    """Return a row of float64 for each box. A complex value takes two places."""
    values = tensor.dtype.decode(np.stack([tensor.read(box).reshape(-1) for box in boxes]))
    return values.astype(complex).view(float) if tensor.dtype.kind == "complex" else values.astype(float)


def norm(values: Array) -> float:
    """Squares may leave the range of float64, so the values are scaled first."""
    largest = float(np.abs(values).max(initial=0))
    if not 0 < largest < inf:
        return largest if largest == 0 else inf
    scaled = values / largest
    return largest * sqrt(float(scaled @ scaled))


def chance_of(values: Array) -> float:
    """Return the `rel_l2` that unrelated values with the same mean and spread would have."""
    finite = values[np.isfinite(values)]
    length = norm(finite)
    return UNRELATED * norm(finite / length - (finite / length).mean()) if length else UNRELATED


def is_representable(values: Array, dtype: DType) -> bool:
    if dtype.itemsize == 1:
        return bool(np.isin(values, value_table(dtype.name)).all())
    narrowed = values.astype(np.float32 if dtype is BFLOAT16 else dtype.storage)
    has_low_bits = dtype is BFLOAT16 and (narrowed.view(np.uint32) << 16).any()
    return bool((narrowed == values).all() and not has_low_bits)


def real_precision(values: Array, stated: DType) -> DType:
    """A port often saves bfloat16 as float32. A few values, such as small whole numbers, fit any type."""
    for dtype in (BFLOAT16, FLOAT16, FLOAT32) if stated.inexact else ():
        is_narrower = dtype.mantissa_bits < stated.mantissa_bits
        if is_narrower and is_representable(values, dtype) and len(np.unique(values)) > MARGIN:
            return dtype
    return stated


@dataclass(eq=False)
class PairSample:
    """A `PairSample` holds values at the same positions, where both are finite."""

    ref: Array
    act: Array
    ref_type: DType
    act_type: DType
    n_unmatched: int = 0
    """`n_unmatched` counts the positions at which only one side is finite."""

    @staticmethod
    def of(ref: Array, act: Array, ref_type: DType, act_type: DType) -> PairSample:
        is_ours = np.isfinite(ref)
        is_theirs = np.isfinite(act)
        both = is_ours & is_theirs
        return PairSample(ref[both], act[both], ref_type, act_type, int((is_ours != is_theirs).sum()))

    @once
    def ref_norm(self) -> float:
        return norm(self.ref)

    def relative(self, length: float) -> float:
        if self.ref_norm:
            return length / self.ref_norm
        return inf if length else 0.0

    @once
    def error(self) -> float:
        return self.relative(norm(self.act - self.ref))

    @once
    def chance(self) -> float:
        return chance_of(self.ref)

    @once
    def is_mostly_in_place(self) -> bool:
        """Tell whether the usual value is far nearer to its counterpart than to the others."""
        if not len(self.ref):
            return False
        spread = np.median(np.abs(self.ref - np.median(self.ref)))
        return bool(FAR * np.median(np.abs(self.act - self.ref)) < spread)

    @once
    def count(self) -> int:
        """Values that repeat are no further evidence."""
        return len(np.unique(self.ref))

    @once
    def correlation(self) -> float:
        """Return its magnitude. That is 1 for a constant reference, which rules nothing out."""
        if not len(self.ref):
            return 1.0
        ref = self.ref - self.ref.mean()
        act = self.act - self.act.mean()
        ref_spread = norm(ref)
        act_spread = norm(act)
        if not ref_spread or not act_spread:
            return 0.0 if ref_spread else 1.0
        return abs(float(ref / ref_spread @ (act / act_spread)))

    @once
    def precisions(self) -> tuple[DType, DType]:
        return real_precision(self.ref, self.ref_type), real_precision(self.act, self.act_type)

    @property
    def precision(self) -> DType:
        """Return the coarsest type that either side has been through."""
        return narrower_float(*self.precisions) or FLOAT64

    def rounding(self, scale: float = 1.0) -> float:
        """Return the `rel_l2` that rounding can cause when the actual is divided by `scale`."""
        size = self.relative(norm(self.act) / abs(scale)) if self.ref_norm else 1.0
        return ROUNDING * self.precision.epsilon * max(1.0, size)


def distances(ref: Array, act: Array) -> Array:
    """Return the distance from each row of `ref` to each of `act`, in the former's standard deviations.

    From a constant it is infinite. Square roots keep a few huge values, which many tensors of a model share,
    from deciding it.
    """
    ours, theirs = (np.nan_to_num(np.sign(v) * np.sqrt(np.abs(v)), posinf=0, neginf=0) for v in (ref, act))
    middle = ours.mean()
    ours = ours - middle
    theirs = theirs - middle
    squares = np.square(ours).sum(1)[:, None] + np.square(theirs).sum(1) - 2 * ours @ theirs.T
    spreads = np.where(np.ptp(ours, axis=1) > 0, ours.var(1) * ours.shape[1], np.nan)[:, None]
    return np.asarray(np.nan_to_num(np.sqrt(squares.clip(0) / spreads), nan=np.inf, posinf=np.inf))
