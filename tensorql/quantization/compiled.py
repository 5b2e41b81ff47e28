"""When the kernels are worth compiling, and how to call them. Their numpy forms give the same bits."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from tensorql.core.boxes import BLOCK, SLAB
from tensorql.core.dtypes import Array


def is_worthwhile(n_elements: int) -> bool:
    """Only a large job makes a read of half a slab. Once LLVM is loaded, a far smaller read gains."""
    return n_elements >= (BLOCK // 2 if "tensorql.core.machine.routine" in sys.modules else SLAB // 2)


def run(routine: Callable[..., int], *arguments: Array | int) -> None:
    """An array is passed as the address of its values in C order, so one to be filled must be contiguous."""
    held = [np.ascontiguousarray(each) if isinstance(each, np.ndarray) else each for each in arguments]
    routine(*(each.ctypes.data if isinstance(each, np.ndarray) else each for each in held))
