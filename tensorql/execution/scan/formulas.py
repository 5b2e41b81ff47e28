"""A view that is plain arithmetic on local files becomes a formula that a compiled loop can work out."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tensorql.core.dtypes import FLOAT32, FLOAT64, DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, Tensor
from tensorql.io.local_file import LocalFile
from tensorql.jit.arrays import LANES
from tensorql.jit.decode import carrier, decode
from tensorql.jit.policy import decodable
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import F64, I32, Value, Variable, full, lane_numbers, loop, where
from tensorql.views.operations.arithmetic import Arithmetic
from tensorql.views.operations.cast import Cast

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_MOST_LEAVES = 8

Leaf = ByteTensor | float


@dataclass(frozen=True)
class ElementwiseOperation:
    dtype: DType
    symbol: str
    left: Formula
    right: Formula


Formula = ElementwiseOperation | DType | None
"""A formula is the shape of an expression. A type stands for stored values, and None for a constant."""


class NeedsPython(Exception):
    """The values cannot be had by compiled code alone."""


def formula_of(operand: Tensor | float, numel: int, leaves: list[Leaf]) -> Formula:
    """Append the stored tensors and the constants to `leaves`, from left to right."""
    if len(leaves) >= _MOST_LEAVES:
        raise NeedsPython
    if not isinstance(operand, Tensor):
        leaves.append(float(operand))
        return None
    if operand.numel != numel or not decodable(operand.dtype):
        raise NeedsPython
    if isinstance(operand, ByteTensor) and operand.plain and isinstance(operand.blob, LocalFile):
        leaves.append(operand)
        return operand.dtype
    if operand.dtype not in (FLOAT32, FLOAT64):
        raise NeedsPython
    left: Tensor | float
    right: Tensor | float
    if type(operand) is Cast:
        symbol = "*"
        left = operand.source
        right = 1.0
    elif type(operand) is Arithmetic and operand.symbol in _OPERATORS:
        symbol = operand.symbol
        left = operand.left
        right = operand.right
    else:
        raise NeedsPython
    return ElementwiseOperation(
        operand.dtype, symbol, formula_of(left, numel, leaves), formula_of(right, numel, leaves)
    )


def type_of(formula: Formula) -> DType | None:
    return formula.dtype if isinstance(formula, ElementwiseOperation) else formula


@routine
def operate(
    arguments: RoutineArguments, dtype: DType, symbol: str, left: DType | None, right: DType | None
) -> Value:
    """Apply an operator to two operands. One of no type is a constant, and is given as its float64 bits.

    It works in whole vectors, so the buffers need that much slack. It fails on a result that is not finite,
    which leaves the view itself to tell an overflow from a NaN that was there.
    """
    element = carrier(dtype)
    count = arguments.integer()
    padded = (count + LANES - 1) // LANES * LANES
    result = arguments.memory(element, padded)
    left_at = _operand(arguments, left, padded)
    right_at = _operand(arguments, right, padded)
    zero_if_finite = Variable(full(0, element))
    for at in loop(0, count, LANES):
        values = _OPERATORS[symbol](left_at(at).to(element), right_at(at).to(element))
        result[at] = values
        is_real = lane_numbers(I32) < (count - at).to(I32)
        zero_if_finite += where(is_real, values * 0, 0)
    return (zero_if_finite != 0).any()


def _operand(arguments: RoutineArguments, dtype: DType | None, length: Value) -> Callable[[Value], Value]:
    """Take the next argument, and return a function that gives its values from a position on."""
    if dtype is None:
        constant = arguments.integer().view(F64)
        return lambda at: constant
    stored = arguments.memory(carrier(dtype), length)
    return lambda at: decode(stored.vector(at), dtype)
