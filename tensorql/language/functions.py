"""An expression may call these functions of one number."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorql.core.dtypes import Array

_WHOLE_FROM = 2.0**52
"""Every float64 of this size is a whole number."""


def rounded(values: Array, digits: int = 0) -> Array:
    """Halves go away from zero, as in SQL. Negative `digits` round to tens, hundreds and so on."""
    if values.dtype.kind == "i" and digits >= 0:
        return values
    unit = 10.0 ** min(abs(digits), 308)
    sizes = np.abs(values) * unit if digits >= 0 else np.abs(values) / unit
    whole = np.floor(sizes) + (sizes - np.floor(sizes) >= 0.5)
    result = np.sign(values) * (whole / unit if digits >= 0 else whole * unit) + 0.0
    return np.where(sizes < _WHOLE_FROM, result, values).astype(values.dtype)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log10": np.log10,
    "log2": np.log2,
    "ln": np.log,
    "exp": np.exp,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": rounded,
}
