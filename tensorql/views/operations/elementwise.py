"""These functions work on one element at a time, as do the conditions that `where` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import FLOAT64, Array, DType, dtype_named, dtype_of
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.arithmetic import (
    Broadcast,
    Operand,
    broadcast_box,
    broadcast_shape,
    combined,
    refusing_overflow,
    result_type,
)
from tensorql.views.operations.cast import (
    cast,
    common_type,
    computing_type,
    integer_range,
    require_numbers,
    require_ordered,
)

_TESTS = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
}
TESTS = tuple(_TESTS)


def _tensors(operands: Sequence[Operand]) -> list[Tensor]:
    return [operand for operand in operands if isinstance(operand, Tensor)]


def _applied(function: str, dtype: DType, working: DType | None, *operands: Operand) -> Tensor:
    shape = broadcast_shape(*(tensor.shape for tensor in _tensors(operands)))
    return Elementwise(dtype, shape, function, working, operands)


def _folded(function: str, *numbers: Any) -> float:
    """Work out a function of numbers now, so that `x / sqrt(64)` means what it says."""
    with refusing_overflow(FLOAT64):
        return float(getattr(np, function)(*map(float, numbers)))


def real_function(function: str, *operands: Operand) -> Operand:
    """Apply `sqrt`, `exp`, `log`, `tanh` or `power`, in the type that a division would have."""
    if not _tensors(operands):
        return _folded(function, *operands)
    dtype = result_type("/", operands[0], operands[-1])
    return _applied(function, dtype, dtype, *operands)


def absolute(x: Operand) -> Operand:
    if not isinstance(x, Tensor):
        return abs(x)
    require_numbers(x)
    if x.dtype.kind == "complex":
        return _applied("abs", dtype_of(np.finfo(x.dtype.storage).dtype), None, x)
    if x.dtype.storage.kind == "i":  # The most negative value has no opposite in its own type.
        return extreme("maximum", x, combined("*", x, -1))
    return _applied("abs", x.dtype, None, x)


def extreme(function: str, x: Operand, y: Operand) -> Operand:
    """Apply `minimum` or `maximum`, which keep NaN."""
    if not (tensors := _tensors((x, y))):
        return _folded(function, x, y)
    require_ordered(*tensors)
    dtype = holding_type((x, y))
    return _applied(function, dtype, dtype, x, y)


def tested(symbol: str, *operands: Operand) -> Operand:
    """Apply a comparison, or `and`, `or` or `not`."""
    if not (tensors := _tensors(operands)):
        return _folded(_TESTS[symbol], *operands)
    require = require_ordered if symbol[0] in "<>" else require_numbers
    require(*tensors)
    return _applied(_TESTS[symbol], dtype_named("bool"), None, *operands)


def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    if not _tensors((condition, x, y)):
        return x if condition else y
    dtype = holding_type((x, y))
    truth = tested("!=", condition, 0)
    return _applied("where", dtype, dtype, truth, x, y)


def holding_type(operands: Sequence[Operand]) -> DType:
    """Return a type for values that are chosen, not computed.

    It is the tensors' own if that holds the numbers.
    """
    tensors = _tensors(operands)
    numbers = [operand for operand in operands if not isinstance(operand, Tensor)]
    require_numbers(*tensors)
    whole = all(isinstance(number, int) and -(1 << 63) <= number < 1 << 63 for number in numbers)
    if not tensors:
        return dtype_named("int64") if whole else FLOAT64
    dtype = common_type(tensors)
    if all(_holds(dtype, number) for number in numbers):
        return dtype
    if dtype.inexact:
        return result_type("*", cast(tensors[0], dtype), numbers[0])
    return dtype_named("int64") if whole and dtype.name != "uint64" else FLOAT64


def _holds(dtype: DType, number: float) -> bool:
    if dtype.inexact:
        rounded = dtype.decode(dtype.encode(np.array(float(number)))).item()
        return bool(rounded == number or (rounded != rounded and number != number))
    return dtype.kind == "int" and isinstance(number, int) and int(number) in integer_range(dtype)


@dataclass(frozen=True, eq=False)
class Elementwise(Broadcast):
    dtype: DType
    shape: Shape
    function: str
    """`function` is its name in numpy."""
    working: DType | None
    """`working` is the type that the operands are brought to first."""
    arguments: tuple[Operand, ...]

    @property
    def operands(self) -> Sequence[Operand]:
        return self.arguments

    def _compute(self, box: Box) -> Array:
        operands = [self._values(operand, box) for operand in self.arguments]
        with refusing_overflow(self.dtype) if self.dtype.inexact else np.errstate(all="ignore"):
            values = np.asarray(getattr(np, self.function)(*operands))
        is_stored = self.dtype.native and values.dtype == self.dtype.storage
        stored = values if is_stored else self.dtype.encode(values)
        return stored.reshape(box_shape(box))

    def _values(self, operand: Operand, box: Box) -> Array | float:
        values: Array | float
        if isinstance(operand, Tensor):
            values = operand.dtype.decode(operand.read(broadcast_box(box, operand.shape)))
        else:
            values = operand if abs(operand) < 1 << 64 else float(operand)
        return values if self.working is None else np.asarray(values, computing_type(self.working))
