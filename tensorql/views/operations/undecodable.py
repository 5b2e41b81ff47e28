"""An operation on a tensor that cannot be read gives another that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorql.core.dtypes import FLOAT32
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor, Undecodable


def over(make: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `make(inputs)`, which cannot be decoded if one of them cannot."""
    broken = next((tensor for tensor in inputs if isinstance(tensor, Undecodable)), None)
    if broken is None:
        return make(inputs)
    try:
        made = make([_with_some_type(tensor) for tensor in inputs])
    except TensorQLError:
        return broken  # Its shape may be unknown as well.
    return Undecodable(made.dtype if broken.dtype.numeric else broken.dtype, made.shape, broken.problem)


def _with_some_type(tensor: Tensor) -> Tensor:
    typeless = not tensor.dtype.numeric
    return replace(tensor, dtype=FLOAT32) if typeless and isinstance(tensor, Undecodable) else tensor
