"""A few small boxes of two tensors: enough to reject nearly every wrong idea without a scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np

from tensorql.core.boxes import Box, Shape, tile_shape, unravel, whole
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, narrower_float, value_table
from tensorql.core.once import once
from tensorql.core.tensor import Tensor

BFLOAT16, FLOAT16 = dtype_named("bfloat16"), dtype_named("float16")

_SAFE = 1e-280  # Sums of squares beyond this have lost terms to underflow, or may overflow.
_BOX_ELEMENTS = 512
_WHOLE_ELEMENTS = 4096
_GLANCE = 16
_PLACES = (0.382, 0.854, 0.146)  # Off every simple fraction, so that boxes straddle heads and blocks.
_TELLING_COUNT = 32
"""With fewer distinct values, fitting a narrow type proves nothing: small whole numbers fit them all."""
_ROUNDING_PER_EPSILON = 0.75
"""Rounding to nearest costs about 0.2 epsilon in `rel_l2`, and truncating or rounding twice about 0.45."""


def sample_boxes(shape: Shape, worst_at: int | None) -> list[Box]:
    """Fixed places, and one around the largest error, which a sparse tensor needs."""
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
    """One row for each box, as float64. A complex value takes two places."""
    values = tensor.dtype.decode(np.stack([tensor.read(box).reshape(-1) for box in boxes]))
    return values.astype(complex).view(float) if tensor.dtype.kind == "complex" else values.astype(float)


def norm(values: Array) -> float:
    if _SAFE < (squares := float(values @ values)) < 1 / _SAFE or not values.any():
        return sqrt(squares)
    largest = float(np.abs(values).max())
    return largest * sqrt(float(np.square(values / largest).sum()))


def median(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2]) if len(values) else 0.0


def representable(values: Array, dtype: DType) -> bool:
    if len(values) > _GLANCE and not representable(values[:: len(values) // _GLANCE + 1], dtype):
        return False
    if dtype.itemsize == 1:
        return bool((values[:, None] == value_table(dtype.name)).any(1).all())
    narrowed = values.astype(np.float32 if dtype is BFLOAT16 else dtype.storage)
    return bool(
        (narrowed == values).all() and not (dtype is BFLOAT16 and (narrowed.view(np.uint32) << 16).any())
    )


@dataclass(eq=False)
class PairSample:
    """Values at the same positions, where both are finite."""

    ref: Array
    act: Array
    ref_type: DType
    act_type: DType

    @staticmethod
    def of(ref: Array, act: Array, ref_type: DType, act_type: DType) -> PairSample:
        finite = np.isfinite(ref) & np.isfinite(act)
        return PairSample(ref[finite], act[finite], ref_type, act_type)

    @once
    def ref_norm(self) -> float:
        return norm(self.ref)

    def relative(self, length: float) -> float:
        if self.ref_norm:
            return length / self.ref_norm
        return float("inf") if length else 0.0

    @once
    def error(self) -> float:
        return self.relative(norm(self.act - self.ref))

    @once
    def chance(self) -> float:
        return self.relative(sqrt(2) * norm(self.ref - self.ref.mean())) if len(self.ref) else 0.0

    @once
    def correlation(self) -> float:
        """Its magnitude. 1 if the reference is constant, since then the sample rules nothing out."""
        if not len(self.ref):
            return 1.0
        ref, act = self.ref - self.ref.mean(), self.act - self.act.mean()
        ref_spread, act_spread = norm(ref), norm(act)
        if not ref_spread or not act_spread:
            return 0.0 if ref_spread else 1.0
        return abs(float(ref / ref_spread @ act)) / act_spread

    @once
    def precision(self) -> DType:
        """The coarsest type that either side has been through. A port often saves bfloat16 as float32."""
        stated = narrower_float(self.ref_type, self.act_type) or FLOAT64
        for dtype in (BFLOAT16, FLOAT16, FLOAT32):
            if dtype.mantissa_bits >= stated.mantissa_bits:
                break
            for values, own in ((self.act, self.act_type), (self.ref, self.ref_type)):
                if own.inexact and representable(values, dtype) and len(np.unique(values)) >= _TELLING_COUNT:
                    return dtype
        return stated

    def rounding(self, scale: float = 1.0) -> float:
        """The `rel_l2` that rounding can cause when the actual is divided by `scale`."""
        return (
            _ROUNDING_PER_EPSILON
            * self.precision.epsilon
            * max(1.0, self.relative(norm(self.act) / abs(scale)))
        )


def distances(ref: Array, act: Array) -> Array:
    """From each row of `ref` to each of `act`: 0 if equal, about 1.4 if unrelated, inf from a constant.

    Square roots keep a few huge values, which many tensors of a model share, from deciding it.
    """
    ours, theirs = (np.nan_to_num(np.sign(v) * np.sqrt(np.abs(v)), posinf=0, neginf=0) for v in (ref, act))
    middle = ours.mean()
    ours, theirs = ours - middle, theirs - middle
    squares = np.square(ours).sum(1)[:, None] + np.square(theirs).sum(1) - 2 * ours @ theirs.T
    spreads = np.where(np.ptp(ours, axis=1) > 0, ours.var(1) * ours.shape[1], np.nan)[:, None]
    return np.asarray(np.nan_to_num(np.sqrt(squares.clip(0) / spreads), nan=np.inf, posinf=np.inf))
