"""Top-k, argmax and routing may choose differently among scores that are within noise. That is a tie."""

from __future__ import annotations

import numpy as np

from tensorql.core.boxes import whole
from tensorql.core.dtypes import Array
from tensorql.core.tensor import Tensor
from tensorql.trace.parts import magnitudes

NEAREST_SCORES = 8
"""The scores of a choice are looked for among this many of the tensors nearest to it."""


def is_tie(scores: Tensor, ours: Tensor, theirs: Tensor, tolerance: float) -> bool | None:
    """Tell whether two sets of indices choose scores that are equal to within this share of them.

    Return None unless `ours` are the places of the largest or the smallest of `scores` along some axis.
    """
    if scores.dtype.kind != "float" or ours.dtype.kind != "int" or not ours.numel <= scores.numel:
        return None
    for axis, length in reversed(list(enumerate(scores.shape))):
        others = [size for at, size in enumerate(scores.shape) if at != axis]
        shape = (*others[:axis], ours.numel * length // scores.numel, *others[axis:])
        if length < 2 or [size for size in shape if size != 1] != [size for size in ours.shape if size != 1]:
            continue
        values, first, second = (
            np.moveaxis(_values(tensor).reshape(form), axis, -1)
            for tensor, form in ((scores, scores.shape), (ours, shape), (theirs, shape))
        )
        if _are_indices(first, length) and _are_extremes(values, first):
            return _are_indices(second, length) and _choose_alike(values, first, second, tolerance)
    return None


def _values(tensor: Tensor) -> Array:
    return tensor.dtype.decode(tensor.read(whole(tensor.shape)))


def _are_indices(indices: Array, length: int) -> bool:
    are_distinct = (np.diff(np.sort(indices), axis=-1) != 0).all()
    return bool(are_distinct and indices.min() >= 0 and indices.max() < length)


def _are_extremes(values: Array, indices: Array) -> bool:
    chosen = np.sort(np.take_along_axis(values, indices, -1))
    ordered = np.sort(values)
    count = indices.shape[-1]
    return np.array_equal(chosen, ordered[..., -count:]) or np.array_equal(chosen, ordered[..., :count])


def _choose_alike(values: Array, ours: Array, theirs: Array, tolerance: float) -> bool:
    first = np.take_along_axis(values, ours, -1)
    second = np.take_along_axis(values, theirs, -1)
    ordered = np.sort(first)
    if not (np.array_equal(first, ordered) or np.array_equal(first, ordered[..., ::-1])):
        # The reference promises no order.
        first = ordered
        second = np.sort(second)
    # A logit near zero is as noisy as the others of its row.
    usual = np.median(magnitudes(values), axis=-1, keepdims=True)
    return bool(np.isclose(second, first, rtol=tolerance, atol=tolerance * usual).all())
