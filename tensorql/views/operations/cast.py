"""`cast` gives the values in another type, and `bitcast` the bytes under another type."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.core.boxes import Box
from tensorql.core.dtypes import Array, DType, dtype_of
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.views.operations.derived import UnaryView, moving_axis, read_tiled


def require_numbers(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.dtype.numeric:
            example = "bfloat16" if tensor.dtype.itemsize == 2 else "float8_e4m3fn"
            hints = [f"say what the bytes are: bitcast(x, '{example}')"] if tensor.dtype.kind == "raw" else []
            raise TensorQLError(f"{tensor.dtype} values are not numbers", hints=hints)


def require_ordered(*tensors: Tensor) -> None:
    require_numbers(*tensors)
    if any(tensor.dtype.kind == "complex" for tensor in tensors):
        raise TensorQLError("complex values have no order", hints=["take their size first: abs(x)"])


def computing_type(dtype: DType) -> np.dtype[np.generic]:
    """Return the numpy type of `dtype.decode`."""
    return dtype.storage if dtype.native else np.dtype("float32")


def integer_range(dtype: DType) -> range:
    lowest = -(1 << (dtype.bits - 1)) if dtype.storage.kind == "i" else 0
    return range(lowest, lowest + (1 << dtype.bits))


def common_type(tensors: Sequence[Tensor]) -> DType:
    if len({tensor.dtype for tensor in tensors}) == 1:
        return tensors[0].dtype
    require_numbers(*tensors)
    return dtype_of(np.result_type(*{computing_type(tensor.dtype) for tensor in tensors}))


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    if dtype is tensor.dtype:
        return tensor
    require_numbers(tensor)
    if not dtype.numeric or (tensor.dtype.kind == "complex" and dtype.kind != "complex"):
        raise TensorQLError(f"cannot cast {tensor.dtype} to {dtype}")
    return Cast(dtype, tensor.shape, tensor)


def bitcast(tensor: Tensor, dtype: DType) -> Tensor:
    if not dtype.numeric or dtype.kind == "bool" or dtype.bits != tensor.dtype.bits:
        raise TensorQLError(f"cannot read the {tensor.dtype.bits} bits of {tensor.dtype} as {dtype}")
    if dtype.bits < 8 and dtype.kind == "int":
        raise TensorQLError(f"cannot read bits as {dtype}", hints=[f"convert the values: cast(x, '{dtype}')"])
    return Bitcast(dtype, tensor.shape, tensor)


class Bitcast(UnaryView):
    def read(self, box: Box) -> Array:
        return self.source.read(box).view(self.dtype.storage)


class Cast(UnaryView):
    """Floats round as numpy's do, to inf if need be. An integer type must hold every value."""

    def read(self, box: Box) -> Array:
        return read_tiled(self, box, self._convert, (moving_axis(self.source),) if box else ())

    def _convert(self, box: Box) -> Array:
        values = self.source.dtype.decode(self.source.read(box))
        if self.dtype.kind == "int":
            allowed = integer_range(self.dtype)
            for value in (values.min().item(), values.max().item()):
                if not allowed.start - 1 < value < allowed.stop:
                    raise TensorQLError(f"cannot cast {value} to {self.dtype}: it does not fit")
        return self.dtype.encode(values)
