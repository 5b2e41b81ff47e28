"""The noise model says how much error each kind of arithmetic explains.

Sizes are relative errors. The *floor* is what one step may be off with no further evidence. The *allowance*
is the most noise that the arithmetic can explain in a step that is well conditioned.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from tensorql.core.dtypes import DTYPES, Array, DType, dtype_named
from tensorql.core.errors import TensorQLError

FAULT_EXCESS = 3
"""An error that is more than this many times the noise is not noise. Sound steps stay below 2."""
GROSS_ERROR = 0.25
"""No arithmetic that is fit for use leaves a step this far off."""

_NARROW_EPSILON = 1e-4
"""Types with a larger epsilon are for storage: kernels sum in float32, and round once."""
_NARROW_FLOOR = 0.25
"""One rounding to nearest has a relative error of 0.21 epsilons."""
_WIDE_FLOOR = 3
"""In a wide type every operation rounds, and each library approximates `exp` and the like in its own way."""
_NARROW_ALLOWANCE = 6
"""A step may round its intermediate values a few dozen times. The next type is eight times as noisy."""
_WIDE_ALLOWANCE = 32
"""A sum of many thousand terms that is taken in order is off by this many floors."""
INTEGER_RANGE = 4
"""Integer codes span about this many root mean squares on either side of zero."""


@dataclass(frozen=True, order=True)
class Precision:
    """A `Precision` is a kind of arithmetic. The coarser of two is the greater."""

    epsilon: float
    name: str

    @property
    def is_narrow(self) -> bool:
        return self.epsilon > _NARROW_EPSILON

    @property
    def n_levels(self) -> int:
        """Return how many codes an integer type has, or 0 for any other."""
        return round(2 * INTEGER_RANGE / self.epsilon) if self.name.startswith("int") else 0

    @property
    def floor(self) -> float:
        return self.epsilon * (_NARROW_FLOOR if self.is_narrow else _WIDE_FLOOR)

    @property
    def allowance(self) -> float:
        return self.floor * (_NARROW_ALLOWANCE if self.is_narrow else _WIDE_ALLOWANCE)


def integer_precision(bits: int) -> Precision:
    return Precision(2 * INTEGER_RANGE / 2**bits, f"int{bits}")


def precision_of(dtype: DType) -> Precision:
    """Return the arithmetic of values of this type. Integers are exact."""
    return Precision(dtype.epsilon, dtype.name) if dtype.inexact else EXACT


EXACT = Precision(0.0, "exact")
TF32 = Precision(2.0**-10, "tf32")
INT8 = integer_precision(8)
FLOAT8 = precision_of(dtype_named("float8_e4m3fn"))
_FLOATS = [precision_of(dtype_named(name)) for name in ("float32", "float16", "bfloat16")]
_USUAL = [*_FLOATS, INT8, FLOAT8, integer_precision(4)]
_BY_NAME = {
    **{dtype.name: precision_of(dtype) for dtype in DTYPES if dtype.inexact},
    **{f"int{bits}": integer_precision(bits) for bits in range(2, 9)},
    TF32.name: TF32,
    "fp8": FLOAT8,
}


def precision_named(given: object) -> Precision:
    """Read `'tf32'`, `'int8'`, or a type of float by its name or as numpy, torch or JAX has it."""
    name = str(getattr(given, "__name__", given)).lower().removeprefix("torch.")
    try:
        return _BY_NAME[name if name in _BY_NAME else dtype_named(name).name]
    except (KeyError, TensorQLError):
        hint = "give a type of float such as 'float16', or 'tf32', 'fp8', 'int8' or 'int4'"
        raise TensorQLError(f"unknown precision '{name}'", hints=[hint]) from None


def precision_of_scheme(storage: str) -> Precision:
    """Return the precision of weights whose `storage` is text such as `gptq int4`, `fp8` or `Q4_K`."""
    if re.search(r"fp8|float8", storage):
        return FLOAT8
    bits = re.search(r"[2-8]", storage)
    return integer_precision(int(bits[0]) if bits else 4)


def resembling(error: float) -> Precision:
    """Return the usual arithmetic in which a step, rounding twice or so, would be about this far off."""
    return min(_USUAL, key=lambda precision: abs(math.log(error / (1.5 * precision.floor))))


def describe(precision: Precision) -> str:
    return "float16 or tf32" if precision.name == "float16" else precision.name


def precision_of_values(values: Array) -> Precision | None:
    """Return the narrower type that these floats were saved from, if their last bits are all zero.

    Whole numbers and a few repeated constants have such bits too, and tell nothing.
    """
    values = values[np.isfinite(values)].astype(np.float64)
    fractions = np.unique(values[values != np.rint(values)])
    if len(fractions) < 8:
        return None
    mantissas, _ = np.frexp(fractions)
    for precision in (FLOAT8, *reversed(_FLOATS)):
        steps = mantissas * 2 / precision.epsilon
        if (steps == np.rint(steps)).all():
            return precision
    return None
