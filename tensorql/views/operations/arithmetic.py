"""`+ - * /` broadcast as in numpy, in a type so wide that nothing wraps or overflows unnoticed."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from math import isfinite

import numpy as np

from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, dtype_of
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.cast import computing_type, require_numbers
from tensorql.views.operations.derived import Derived, as_fast_axis, moving_axis, read_tiled

Operand = Tensor | float

_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_HUGE = 2.0**32
"""A constant that scales by more than this gets float64, as float32 would soon run out of exponent."""


def combined(symbol: str, left: Operand, right: Operand) -> Tensor:
    """At least one operand is a tensor."""
    shapes = [operand.shape for operand in (left, right) if isinstance(operand, Tensor)]
    return Arithmetic(result_type(symbol, left, right), broadcast_shape(*shapes), symbol, left, right)


def broadcast_shape(*shapes: Shape) -> Shape:
    sizes = [set(column) - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(choices) > 1 for choices in sizes):
        raise TensorQLError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(max(choices, default=1) for choices in reversed(sizes))


def broadcast_box(box: Box, shape: Shape) -> Box:
    """Return the part of an operand of this shape that `box` of the result needs."""
    return tuple(
        slice(0, 1) if size == 1 else part for part, size in zip(box[len(box) - len(shape) :], shape)
    )


def result_type(symbol: str, left: Operand, right: Operand) -> DType:
    tensors = [operand for operand in (left, right) if isinstance(operand, Tensor)]
    constants = [operand for operand in (left, right) if not isinstance(operand, Tensor)]
    require_numbers(*tensors)
    if any(tensor.dtype.inexact for tensor in tensors):
        return _float_result(symbol, tensors, constants)
    are_integers = all(
        isinstance(constant, int) and -(1 << 63) <= constant < 1 << 64 for constant in constants
    )
    if symbol == "/" or not are_integers:
        return FLOAT64
    needs_top_bit = any(tensor.dtype.name == "uint64" for tensor in tensors)
    needs_top_bit |= any(constant >= 1 << 63 for constant in constants)
    is_signed = symbol == "-" or any(tensor.dtype.storage.kind == "i" for tensor in tensors)
    is_signed |= any(constant < 0 for constant in constants)
    return dtype_named("uint64" if needs_top_bit and not is_signed else "int64")


def _float_result(symbol: str, tensors: Sequence[Tensor], constants: Sequence[float]) -> DType:
    sizes = [abs(constant) for constant in constants if constant and isfinite(constant)]
    is_huge = any(size > _HUGE for size in sizes)
    is_tiny = symbol in "*/" and any(size < 1 / _HUGE for size in sizes)
    least = FLOAT64 if is_huge or is_tiny else FLOAT32
    return dtype_of(np.result_type(least.storage, *(computing_type(tensor.dtype) for tensor in tensors)))


def overflow_error(dtype: DType) -> TensorQLError:
    wider = {"float64": None, "complex128": None, "complex64": "complex128"}.get(dtype.name, "float64")
    hints = [f"widen an operand first: cast(x, '{wider}')"] if wider else []
    return TensorQLError(f"a value that the view computes does not fit in {dtype}", hints=hints)


@contextmanager
def refusing_overflow(dtype: DType) -> Iterator[None]:
    """NaN and inf that come from the operands, or from dividing by zero, pass through."""
    try:
        with np.errstate(all="ignore", over="raise"):
            yield
    except FloatingPointError:
        raise overflow_error(dtype) from None


def unwrapped(modular: Array, estimate: Array, dtype: DType) -> Array:
    """Return a uint64 result as `dtype`.

    A wrap shows as a gap of 2^64 or more from the float64 `estimate`.
    """
    values = np.asarray(modular).view(dtype.storage)
    if (np.abs(values - estimate) > 2.0**63).any():
        raise overflow_error(dtype)
    return values


class Broadcast(Derived):
    """A `Broadcast` is computed element by element from operands that broadcast."""

    @property
    @abstractmethod
    def operands(self) -> Sequence[Operand]: ...

    @abstractmethod
    def _compute(self, box: Box) -> Array: ...

    @property
    def sources(self) -> Sequence[Tensor]:
        return [operand for operand in self.operands if isinstance(operand, Tensor)]

    @property
    def fast_axis(self) -> int:
        """Of two large operands, one that is not in C order decides, so that scans cut tiles."""
        return min(self._fast_axes(), default=-1)

    def _fast_axes(self) -> list[int]:
        largest = max(source.numel for source in self.sources)
        return [
            as_fast_axis(self.shape, moving_axis(source) + len(self.shape) - len(source.shape))
            for source in self.sources
            if source.numel == largest and self.shape
        ]

    def read(self, box: Box) -> Array:
        return read_tiled(self, box, self._compute, self._fast_axes())


@dataclass(frozen=True, eq=False)
class Arithmetic(Broadcast):
    dtype: DType
    shape: Shape
    symbol: str
    left: Operand
    right: Operand

    @property
    def operands(self) -> Sequence[Operand]:
        return self.left, self.right

    def _compute(self, box: Box) -> Array:
        operate = _OPERATIONS[self.symbol]
        operands = [self._values(operand, box) for operand in (self.left, self.right)]
        if self.dtype.inexact:
            with refusing_overflow(self.dtype):
                return np.asarray(operate(*operands, dtype=self.dtype.storage, casting="unsafe"))
        with np.errstate(over="ignore"):
            modular = operate(*operands, dtype=np.uint64, casting="unsafe")
        return unwrapped(modular, operate(*operands, dtype=np.float64), self.dtype)

    def _values(self, operand: Operand, box: Box) -> Array:
        if isinstance(operand, Tensor):
            return operand.dtype.decode(operand.read(broadcast_box(box, operand.shape)))
        return np.asarray(float(operand) if self.dtype.inexact else operand)
