"""Views that are plain arithmetic on local files, as formulas that a compiled loop can work out."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from tensorql.aggregations.compiled import decodable
from tensorql.core.blob import LocalFile
from tensorql.core.dtypes import FLOAT32, FLOAT64, DType
from tensorql.core.machine.decode import carrier, decode
from tensorql.core.machine.routine import routine
from tensorql.core.machine.values import (
    F64,
    I32,
    LANES,
    Memory,
    Value,
    Variable,
    full,
    lane_numbers,
    loop,
    where,
)
from tensorql.core.tensor import ByteTensor, Tensor
from tensorql.views.arithmetic import Arithmetic
from tensorql.views.cast import Cast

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
"""The shape of an expression. A type stands for stored values, and None for a constant."""


class NeedsPython(Exception):
    """The values cannot be had by compiled code alone."""


def formula_of(operand: Tensor | float, numel: int, leaves: list[Leaf]) -> Formula:
    """Appends the stored tensors and the constants to `leaves`, from left to right."""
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
def operate(arguments: Memory, dtype: DType, symbol: str, left: DType | None, right: DType | None) -> Value:
    """Takes the result's address, a count, and each operand's address or a constant's bits.

    It works in whole vectors, so the buffers need that much slack. It fails on a result that is not finite,
    which leaves the view itself to tell an overflow from a NaN that was there.
    """
    element = carrier(dtype)
    result = Memory(arguments[0], element)
    count = arguments[1]
    places = (arguments[2], arguments[3])
    check = Variable(full(0, element))
    for at in loop(0, count, LANES):
        operands = [
            place.view(F64) if own is None else decode(Memory(place, carrier(own)).vector(at), own)
            for place, own in zip(places, (left, right))
        ]
        result[at] = values = _OPERATORS[symbol](*(operand.to(element) for operand in operands))
        check += where(lane_numbers(I32) < (count - at).to(I32), values * 0, 0)
    return (check != 0).any()
