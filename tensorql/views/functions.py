"""The functions of tensor expressions. A function's annotations say how its arguments are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorql.core.dtypes import DType
from tensorql.core.tensor import Tensor
from tensorql.views import cast as casting
from tensorql.views import concat as joined
from tensorql.views import matmul, quantized
from tensorql.views import permute as permuted
from tensorql.views import reshape as reshaped
from tensorql.views import take as taken
from tensorql.views.arithmetic import Operand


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
    """What `tensor(…)` says. The step in hand fills in the name's wildcards and finds the tensor."""

    name: str
    snapshot: str | None


@_function("tensor('name', snapshot='base')", "another tensor, from this snapshot by default")
def _tensor(name: str, snapshot: str | None = None) -> Reference:
    return Reference(name, snapshot)


@_function("transpose(x)", "swaps the last two axes")
def _transpose(x: Tensor) -> Tensor:
    return permuted.transposed(x)


@_function("permute(x, [0, 2, 1])", "puts the axes in this order")
def _permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return permuted.permuted(x, axes)


@_function("reshape(x, [8, -1])", "the same values in C order; one size may be -1")
def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshaped.reshaped(x, shape)


@_function("squeeze(x, axis=0)", "drops axes of size 1, all of them by default")
def _squeeze(x: Tensor, axis: Sequence[int] | None = None) -> Tensor:
    return reshaped.squeezed(x, axis)


@_function("concat(x, y, …, axis=0)", "joins tensors along an axis")
def _concat(x: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    return joined.concatenated([x, *more], axis)


@_function("stack(x, y, …, axis=0)", "joins tensors of one shape along a new axis")
def _stack(x: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    return joined.stacked([x, *more], axis)


@_function("take(x, [2, 0, 1], axis=0)", "the slices at these positions along an axis")
def _take(x: Tensor, indices: Sequence[int], axis: int = 0) -> Tensor:
    return taken.taken(x, indices, axis)


@_function("matmul(x, y)", "the matrix product, as of a low-rank adapter's two factors")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    return matmul.matmul(x, y)


@_function("cast(x, 'bfloat16')", "the values rounded to another type")
def _cast(x: Tensor, dtype: DType) -> Tensor:
    return casting.cast(x, dtype)


@_function("bitcast(x, 'bfloat16')", "the same bytes read as another type, as void8 and void16 data needs")
def _bitcast(x: Tensor, dtype: DType) -> Tensor:
    return casting.bitcast(x, dtype)


@_function("interleave(x, heads=8, axis=0)", "rotary rows from two halves of each head to pairs, as in GGUF")
def _interleave(x: Tensor, heads: int, axis: int = 0) -> Tensor:
    return taken.rotary(x, heads, axis, interleave=True)


@_function("deinterleave(x, heads=8, axis=0)", "rotary rows from pairs to two halves of each head")
def _deinterleave(x: Tensor, heads: int, axis: int = 0) -> Tensor:
    return taken.rotary(x, heads, axis, interleave=False)


@_function(
    "dequantize(x, scale, zero=0, axis=0, block=[128, 128])",
    "(x - zero) * scale, with one scale for the tensor, for each channel along an axis or for each block",
)
def _dequantize(
    x: Tensor, scale: Operand, zero: Operand = 0, axis: int | None = None, block: Sequence[int] | None = None
) -> Tensor:
    return quantized.dequantized(x, scale, zero, axis, block)
