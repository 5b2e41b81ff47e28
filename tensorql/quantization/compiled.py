"""When the kernels are worth loading. They and their numpy forms give the same bits."""

from __future__ import annotations

import sys

import numpy as np

from tensorql.core.boxes import BLOCK, SLAB
from tensorql.core.dtypes import Array


def is_worthwhile(n_elements: int) -> bool:
    """Only a large job makes a read of half a slab. Once numba is there, a far smaller read gains."""
    return n_elements >= (BLOCK // 2 if "numba" in sys.modules else SLAB // 2)


def frozen(array: Array) -> Array:
    """Contiguous, aligned and read-only, since numba compiles again for each kind of array."""
    view = np.require(array, requirements="CA").view()
    view.flags.writeable = False
    return view
