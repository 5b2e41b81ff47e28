"""Arguments that were made for one framework, as another takes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorql.core.boxes import whole
from tensorql.core.dtypes import Array
from tensorql.formats.live import tensor_of
from tensorql.formats.live_torch import is_torch_tensor


def as_numpy(value: Any) -> Array:
    """Also from a torch tensor that is on a device, needs a gradient or is bfloat16."""
    if not is_torch_tensor(value):
        return np.asarray(value)
    tensor = tensor_of(value)
    return tensor.dtype.to_numpy(np.array(tensor.read(whole(tensor.shape))))
