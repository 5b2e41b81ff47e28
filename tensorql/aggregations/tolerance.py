"""The default tolerance is that of `torch.testing`, with an `atol` that shrinks with a small tensor."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import DTYPES, Array, DType

ORDINARY_SIZE = 2.0**-8
"""Below this size, `atol` shrinks in proportion. `tests/benchmarks/tolerance.py` measures honest runs."""


def default_tolerance(ref: DType, act: DType) -> tuple[float, float]:
    """Return atol and rtol: the looser of the two types', or exact if either type is."""
    if not ref.rtol or not act.rtol:
        return 0.0, 0.0
    return max(ref.atol, act.atol), max(ref.rtol, act.rtol)


def underflow(dtype: DType) -> float:
    """Return the error that this type may put on a value near zero.

    Processors keep the subnormals of float16, but may flush those of wider types to zero.
    """
    if not dtype.rtol:
        return 0.0
    smallest_normal = 2.0**dtype.min_exponent
    return smallest_normal * dtype.epsilon if dtype.name == "float16" else smallest_normal


_TOLERANCES = np.array([[default_tolerance(ref, act) for act in DTYPES] for ref in DTYPES])
_UNDERFLOWS = np.array([underflow(dtype) for dtype in DTYPES])


def beyond_shrunk_tolerance(error: Array, size: Array, ref_dtypes: Array, act_dtypes: Array) -> Array:
    """Flag the rows that differ, given the error and the reference's size in one norm, and the codes of both
    types.
    """
    is_small: Array = size < ORDINARY_SIZE
    if not is_small.any():
        return is_small
    atol, rtol = _TOLERANCES[ref_dtypes, act_dtypes].T
    floor = np.maximum(_UNDERFLOWS[ref_dtypes], _UNDERFLOWS[act_dtypes])
    allowed = floor + (atol / ORDINARY_SIZE + rtol) * size
    beyond: Array = is_small & (error > allowed)
    return beyond
