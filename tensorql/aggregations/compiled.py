"""When the compiled kernels apply, and how to call them. Importing this does not load LLVM."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorql.aggregations.batch import SIDES, Batch, Layout, SideName
from tensorql.core.dtypes import Array, DType, dtype_of

_BREAK_EVEN_ELEMENTS = 1 << 25  # numpy gets through about this many while a kernel is compiled.


def worthwhile(kernel_setting: str, n_elements: int) -> bool:
    return n_elements >= _BREAK_EVEN_ELEMENTS if kernel_setting == "auto" else kernel_setting != "numpy"


def decodable(dtype: DType) -> bool:
    """float8_e8m0fnu has no zero to pad a vector with."""
    return dtype.kind != "complex" and dtype.name != "float8_e8m0fnu"


@dataclass(frozen=True)
class KernelSignature:
    """All that a kernel is compiled for."""

    dtypes: tuple[DType, ...]
    masked: bool
    fields: tuple[str, ...]
    arrays: tuple[tuple[str, str], ...]
    """The name and the type of each."""
    single: frozenset[str]
    """The arrays with one value for all segments."""
    options: tuple[Hashable, ...]


class KernelCall:
    """A kernel with the arrays that it reads and fills for one layout. The values come later."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        arrays: Mapping[str, Array | float] = {},
        *,
        sides: Sequence[SideName] = SIDES,
        fields: tuple[str, ...] = (),
        records_per_segment: int = 1,
        options: tuple[Hashable, ...] = (),
    ) -> None:
        from tensorql.aggregations.kernels import KERNELS
        from tensorql.aggregations.kernels.segment import over_segments

        self.layout, self.sides, segments = layout, sides, layout.segments
        self.out = np.zeros((len(segments.starts) * records_per_segment, len(fields)))
        self.refused = np.zeros(len(segments.starts), bool)
        given = {"start": segments.starts, "length": segments.lengths, **arrays}
        self.arrays = {name: np.asarray(values, order="C") for name, values in given.items()}
        self.arrays |= {"out": self.out, "refused": self.refused}
        self._addresses = np.array([values.ctypes.data for values in self.arrays.values()], np.int64)
        signature = KernelSignature(
            tuple(map(layout.dtype, sides)),
            layout.masked,
            fields,
            tuple((name, dtype_of(values.dtype).name) for name, values in self.arrays.items()),
            frozenset(name for name, values in self.arrays.items() if not values.ndim),
            options,
        )
        self.routine = over_segments(KERNELS[name], signature)

    def arguments(self, addresses: Mapping[SideName, int], mask: int = 0) -> tuple[int, int, int]:
        return addresses[self.sides[0]], addresses[self.sides[-1]], mask

    def run(self, batch: Batch, first: int = 0) -> bool:
        """On the layout's segments from `first` on, which are the batch's. Returns whether it refused any."""
        values = {side: np.ascontiguousarray(batch.side(side).stored) for side in self.sides}
        last = first + len(batch.ids) - 1
        size = int(self.arrays["start"][last] + self.arrays["length"][last] - self.arrays["start"][first])
        for side, array in values.items():  # A plugin's mistake must not become a read beyond its array.
            if (array.size, array.itemsize) != (size, self.layout.dtype(side).itemsize):
                raise RuntimeError(f"a read of {size:,} elements gave {array.size:,} of {array.dtype}")
        mask = 0 if batch.masked is None else batch.masked.ctypes.data
        arguments = self.arguments({side: array.ctypes.data for side, array in values.items()}, mask)
        return bool(self.routine(*arguments, first, last + 1, self._addresses.ctypes.data))

    def calls(self, addresses: Mapping[SideName, int], bounds: Array) -> Array:
        """The rows of a program: one for each range of segments, whose values will lie at `addresses`."""
        from tensorql.core.machine.program import calls

        ranges = bounds[:-1], bounds[1:]
        return calls(self.routine, *self.arguments(addresses), *ranges, self._addresses.ctypes.data)
