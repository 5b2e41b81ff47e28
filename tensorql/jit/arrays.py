"""A routine is given each array as two addresses: where it starts and where it ends.

Importing this does not load LLVM.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorql.core.dtypes import Array

WORDS_PER_ARRAY = 2
LANES = 8
"""A vector has this many lanes by default. As float64, they fill the widest registers that CPUs have."""


class ArrayPlace(NamedTuple):
    """An `ArrayPlace` is where an array lies. In a program, `start` may hold an address for each call."""

    start: Array | int
    end: int
    itemsize: int

    def from_on(self, elements: Array) -> ArrayPlace:
        """Return the rest of the array from each of these elements on."""
        return ArrayPlace(self.start + elements * self.itemsize, self.end, self.itemsize)


def place_of(array: Array) -> ArrayPlace:
    """The caller must keep the array alive for as long as it uses the place."""
    if not array.flags.c_contiguous:
        raise ValueError("a routine takes only arrays that are contiguous")
    start = array.ctypes.data
    return ArrayPlace(start, start + array.nbytes, array.itemsize)


def table_of(arrays: Iterable[Array]) -> Array:
    """Return the places of many arrays as one argument, from which `Memory.listed` takes them."""
    places = map(place_of, arrays)
    return np.array([(place.start, place.end) for place in places], np.int64)
