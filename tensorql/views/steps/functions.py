"""These are the functions of tensor expressions. A function's annotations say how its arguments are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from tensorql.core.dtypes import DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.quantization.functions import dequantized, unpacked
from tensorql.views.operations import cast as conversions
from tensorql.views.operations import elementwise, matmul, reduce, shift
from tensorql.views.operations.arithmetic import Operand
from tensorql.views.operations.concat import concatenated, stacked
from tensorql.views.operations.permute import permuted, transposed
from tensorql.views.operations.reshape import reshaped, squeezed
from tensorql.views.operations.shift import Widths
from tensorql.views.operations.take import looked_up, rotary, taken

Condition = Operand
"""A condition may also hold comparisons, `and`, `or` and `not`."""
Indices = Tensor | Sequence[int]


@dataclass(frozen=True)
class ViewFunction:
    build: Callable[..., Any]
    usage: str
    description: str

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)


FUNCTIONS: dict[str, ViewFunction] = {}


def _function(usage: str, description: str) -> Callable[[Callable[..., Any]], ViewFunction]:
    def register(build: Callable[..., Any]) -> ViewFunction:
        return FUNCTIONS.setdefault(usage.partition("(")[0], ViewFunction(build, usage, description))

    return register


@dataclass(frozen=True)
class Reference:
    """A reference is what `tensor(…)` says. The step in hand fills in its wildcards and finds the tensor."""

    name: str
    snapshot: str | None


@_function("tensor('name', snapshot='base')", "another tensor, from this snapshot by default")
def _tensor(name: str, snapshot: str | None = None) -> Reference:
    return Reference(name, snapshot)


@_function("transpose(x)", "swaps the last two axes")
def _transpose(x: Tensor) -> Tensor:
    return transposed(x)


@_function("permute(x, [0, 2, 1])", "puts the axes in this order")
def _permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return permuted(x, axes)


@_function("reshape(x, [8, -1])", "the same values in C order; one size may be -1")
def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshaped(x, shape)


@_function("squeeze(x, axis=0)", "drops axes of size 1, all of them by default")
def _squeeze(x: Tensor, axis: Sequence[int] | None = None) -> Tensor:
    return squeezed(x, axis)


@_function("concat(x, y, …, axis=0)", "joins tensors along an axis")
def _concat(x: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    return concatenated([x, *more], axis)


@_function("stack(x, y, …, axis=0)", "joins tensors of one shape along a new axis")
def _stack(x: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    return stacked([x, *more], axis)


@_function("take(x, [2, 0, 1], axis=0)", "the slices at these positions, or at those that a tensor holds")
def _take(x: Tensor, indices: Indices, axis: int = 0) -> Tensor:
    return looked_up(x, indices, axis) if isinstance(indices, Tensor) else taken(x, indices, axis)


@_function("flip(x, axis=0)", "reverses an axis; all of them by default")
def _flip(x: Tensor, axis: Sequence[int] | None = None) -> Tensor:
    return shift.flipped(x, axis)


@_function("roll(x, 1, axis=0)", "moves values along an axis, and those at its end to its start")
def _roll(x: Tensor, n: Sequence[int], axis: Sequence[int] | None = None) -> Tensor:
    return shift.rolled(x, n, axis)


@_function("pad(x, [[0, 2], [0, 0]], mode='constant', constant_values=0)", "extends axes at their two ends")
def _pad(
    x: Tensor,
    pad_width: Widths,
    mode: str = "constant",
    constant_values: float = 0,
    axis: Sequence[int] | None = None,
) -> Tensor:
    return shift.padded(x, pad_width, mode, constant_values, axis)


@_function("unpack(x, bits=4, axis=-1, order=[1, 0], signed=false)", "the codes in packed integers")
def _unpack(
    x: Tensor, bits: int = 4, axis: int = -1, order: Sequence[int] | None = None, signed: bool = False
) -> Tensor:
    return unpacked(x, bits, axis, order, signed)


@_function("abs(x)", "the absolute value")
def _abs(x: Operand) -> Operand:
    return elementwise.absolute(x)


def _real_function(name: str, x: Operand) -> Operand:
    return elementwise.real_function(name, x)


_function("sqrt(x)", "the square root")(partial(_real_function, "sqrt"))
_function("exp(x)", "e to the power of x")(partial(_real_function, "exp"))
_function("log(x)", "the natural logarithm")(partial(_real_function, "log"))
_function("tanh(x)", "the hyperbolic tangent")(partial(_real_function, "tanh"))


@_function("pow(x, y)", "x to the power of y")
def _pow(x: Operand, y: Operand) -> Operand:
    return elementwise.real_function("power", x, y)


@_function("minimum(x, y)", "the smaller of each two values; NaN if either is")
def _minimum(x: Operand, y: Operand) -> Operand:
    return elementwise.extreme("minimum", x, y)


@_function("maximum(x, y)", "the larger of each two values; NaN if either is")
def _maximum(x: Operand, y: Operand) -> Operand:
    return elementwise.extreme("maximum", x, y)


@_function("where(x > 0, x, y)", "the second argument where the condition holds, else the third")
def _where(cond: Condition, x: Operand, y: Operand) -> Operand:
    return elementwise.where(cond, x, y)


def _reduction(name: str, x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return reduce.reduced(name, x, axis, keepdims)


_function("sum(x, axis=0, keepdims=false)", "the sum along an axis")(partial(_reduction, "sum"))
_function("mean(x, axis=0, keepdims=false)", "the mean along an axis")(partial(_reduction, "mean"))
_function("max(x, axis=0, keepdims=false)", "the largest value along an axis")(partial(_reduction, "max"))
_function("min(x, axis=0, keepdims=false)", "the smallest value along an axis")(partial(_reduction, "min"))
_function("argmax(x, axis=0, keepdims=false)", "where the largest value is")(partial(_reduction, "argmax"))


@_function("softmax(x, axis=-1)", "probabilities from logits")
def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    return reduce.softmax(x, axis, log=False)


@_function("log_softmax(x, axis=-1)", "the logarithm of softmax, also where that is tiny")
def _log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return reduce.softmax(x, axis, log=True)


@_function("matmul(x, y)", "the matrix product, as of a low-rank adapter's two factors")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    return matmul.matmul(x, y)


@_function("cast(x, 'bfloat16')", "the values rounded to another type")
def _cast(x: Tensor, dtype: DType) -> Tensor:
    return conversions.cast(x, dtype)


@_function("bitcast(x, 'bfloat16')", "the same bytes read as another type, as void8 and void16 data needs")
def _bitcast(x: Tensor, dtype: DType) -> Tensor:
    return conversions.bitcast(x, dtype)


@_function("interleave(x, heads=8, axis=0)", "rotary rows from two halves of each head to pairs, as in GGUF")
def _interleave(x: Tensor, heads: int, axis: int = 0) -> Tensor:
    return rotary(x, heads, axis, interleave=True)


@_function("deinterleave(x, heads=8, axis=0)", "rotary rows from pairs to two halves of each head")
def _deinterleave(x: Tensor, heads: int, axis: int = 0) -> Tensor:
    return rotary(x, heads, axis, interleave=False)


@_function(
    "dequantize(x, scale, zero=0, axis=0, block=[128, 128])",
    "(x - zero) * scale, with one scale for the tensor, for each channel along an axis or for each block",
)
def _dequantize(
    x: Tensor, scale: Operand, zero: Operand = 0, axis: int | None = None, block: Sequence[int] | None = None
) -> Tensor:
    return dequantized(x, scale, zero, axis, block)
