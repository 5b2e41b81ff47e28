"""This module wraps live MLX arrays. Whoever has one has imported MLX, so it never does."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorql.core.dtypes import Array, dtype_named, dtype_of
from tensorql.core.tensor import ArrayTensor, Tensor


def is_mlx_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("mlx.core"), "array", ()))


def is_mlx_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("mlx.nn"), "Module", ()))


def mlx_tensor(value: Any) -> Tensor:
    """The array is evaluated now, since only this thread may. Its memory is shared, not copied."""
    mx = sys.modules["mlx.core"]
    if value.dtype == mx.bfloat16:
        return ArrayTensor(dtype_named("bfloat16"), tuple(value.shape), np.asarray(value.view(mx.uint16)))
    array = np.asarray(value)
    return ArrayTensor(dtype_of(array.dtype), array.shape, array)


def mlx_array(array: Array) -> Any:
    mx = sys.modules["mlx.core"]
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, mx.float64 if array.dtype == np.float64 else None)
