"""Arguments that were made for one framework, as another takes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorql.core.boxes import whole
from tensorql.core.dtypes import Array
from tensorql.core.tensor import Tensor
from tensorql.formats.live import tensor_of
from tensorql.formats.live_mlx import is_mlx_array
from tensorql.formats.live_torch import is_torch_tensor


def as_numpy(value: Any) -> Array:
    """Also from a tensor that is on a device, needs a gradient or is bfloat16."""
    if not (isinstance(value, Tensor) or is_torch_tensor(value) or is_mlx_array(value)):
        return np.asarray(value)
    tensor = tensor_of(value)
    return tensor.dtype.to_numpy(np.array(tensor.read(whole(tensor.shape))))


def as_torch(value: Any) -> Any:
    """Return a copy. torch takes bfloat16 from numpy only as its bits."""
    import torch

    array = np.array(as_numpy(value), order="C")
    if array.dtype.kind != "V" and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
