"""Values are changed a little, to see what that does to a step.

A *shake* is as large as rounding, and shows how much a step magnifies that. A *nudge* is far larger, so that
the port rounds in another way while a bug does what it did before.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.trace.parts import MASK_FILL, magnitudes, row_blocks, width_of


@dataclass(frozen=True)
class Nudge:
    share: float
    is_by_value: bool = False
    """Otherwise δ is a share of each row's largest magnitude, without which few int8 codes would change."""


NUDGES = (Nudge(0.01), Nudge(0.04), Nudge(0.16))
"""The larger ones are for a step that averages or saturates, whose inner roundings the first may not move."""
GENTLE_NUDGE = Nudge(0.01, is_by_value=True)
"""This one is for rows in which a huge value makes any other nudge drown the rest."""


_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)


@cache
def _normal_values() -> Array:
    return np.random.default_rng(0).standard_normal(4 * BLOCK, np.float32)


def _normal_like(block: Array, rng: np.random.Generator) -> Array:
    """A stretch of values that were drawn once is as good as new ones, and costs nothing."""
    values = _normal_values()
    start = int(rng.integers(len(values) - block.size))
    return values[start : start + block.size].reshape(block.shape)


def is_continuous(tensor: Tensor) -> bool:
    """Masks, counts and positions are often floats. They hold whole numbers, and must be left alone."""
    if isinstance(tensor, Undecodable) or not tensor.dtype.inexact or not tensor.numel:
        return False
    return any((np.isfinite(block) & (block != np.rint(block))).any() for block in row_blocks(tensor))


def _stored(block: Array, dtype: DType) -> Array:
    return (
        block.reshape(-1).view(dtype.storage) if dtype.kind == "complex" else dtype.encode(block.reshape(-1))
    )


def _changed(block: Array, change: Array, dtype: DType) -> Array:
    result = block + change
    if not block.min() > MASK_FILL:
        result = np.where(magnitudes(block) > 0, result, block)
    return _stored(result, dtype)


def shaken(tensor: Tensor, size: float | Array, rng: np.random.Generator) -> Array | None:
    """Return a copy in which each value is off by about this share of itself, or None to leave it alone.

    `size` may have a share for each row.
    """
    if not is_continuous(tensor):
        return None
    stored = np.empty(tensor.numel, tensor.dtype.storage)
    width = width_of(tensor.shape)
    sizes = np.asarray(size, np.float32)
    if sizes.size * width != tensor.numel or width > BLOCK:
        sizes = np.broadcast_to(np.median(sizes), tensor.numel)
    start = 0
    for block in row_blocks(tensor):
        change = block * sizes.reshape(-1, 1)[start // width :][: len(block)]
        change *= _normal_like(block, rng)
        piece = _changed(block, change, tensor.dtype)
        stored[start : start + len(piece)] = piece
        start += len(piece)
    return tensor.dtype.to_numpy(stored).reshape(tensor.shape)


def _normal_by_row(block: Array, seed: int) -> Array:
    """Equal rows get equal values, so that a head which attention repeats stays a repeat."""
    stretches = sliding_window_view(_normal_values(), block.shape[1])
    bits = np.ascontiguousarray(block).view(np.uint32).sum(axis=1, dtype=np.uint64)
    return stretches[(bits + np.uint64(seed)) * _SCRAMBLER % np.uint64(len(stretches) - 1 | 1)]  # type: ignore[no-any-return]


def nudged(tensor: Tensor, nudge: Nudge, sign: int) -> Iterator[Array]:
    """Yield the stored values of x + δ or x - δ. The same values get the same δ."""
    for block in row_blocks(tensor):
        sizes = magnitudes(block)
        scales = sizes if nudge.is_by_value else sizes.max(axis=1, keepdims=True)
        change = _normal_by_row(block, round(1 / nudge.share)) * (sign * nudge.share * scales)
        if block.min() >= 0 or block.max() <= 0:
            # Probabilities, variances and routing weights keep their sign and their zeros.
            change = np.clip(change, -sizes / 2, sizes / 2)
        yield _changed(block, change, tensor.dtype)
