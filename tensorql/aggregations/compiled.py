"""When the compiled kernels apply, and how to call them. Importing this does not load LLVM."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from tensorql.aggregations.batch import SIDES, Batch, Layout, SideName
from tensorql.core.dtypes import Array, DType, dtype_of

if TYPE_CHECKING:
    from tensorql.core.machine.routine import Routine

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
    zeroed: Literal["nothing", "equal inf", "equal inf or NaN", "inf or NaN"] = "nothing"
    """The positions that the kernel sees as zeros."""
    skips_zeroed: bool = False
    """Whether they also count as masked."""


class KernelCall:
    """A kernel with the arrays that it reads and fills for one layout. The values come later.

    The first NaN or inf that it meets has a slower form compiled, in which those that break no rule count as
    zeros or are skipped, as `nonfinite` says. Under `finite_only`, and on one side alone, all are skipped.
    """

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
        nonfinite: Literal["zero", "skip", "refuse"] = "zero",
    ) -> None:
        self.layout = layout
        self.sides = sides
        segments = layout.segments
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
        self._name = name
        self._for_nonfinite = None
        self.routine = _compiled(name, signature)
        if nonfinite != "refuse" and all(dtype.inexact for dtype in signature.dtypes):
            if layout.rules.finite_only or len(sides) == 1:
                self._for_nonfinite = replace(signature, zeroed="inf or NaN", skips_zeroed=True)
            else:
                self._for_nonfinite = replace(
                    signature,
                    zeroed="equal inf or NaN" if layout.rules.equal_nan else "equal inf",
                    skips_zeroed=nonfinite == "skip",
                )

    def run(self, batch: Batch, first: int = 0, again: bool = False) -> bool:
        """On the layout's segments from `first` on, which are the batch's. Returns whether it refused any.

        `again` says that a program has already called the routine on them.
        """
        sides = [np.ascontiguousarray(batch.side(side).stored) for side in (self.sides[0], self.sides[-1])]
        stop = first + len(batch.ids)
        starts = self.arrays["start"]
        size = int(starts[stop - 1] + self.arrays["length"][stop - 1] - starts[first])
        for side, array in zip(
            self.sides, sides
        ):  # A plugin's mistake must not become a read beyond its array.
            if (array.size, array.itemsize) != (size, self.layout.dtype(side).itemsize):
                raise RuntimeError(f"a read of {size:,} elements gave {array.size:,} of {array.dtype}")

        def call(low: int, high: int) -> None:
            skipped = starts[low] - starts[first]
            addresses = [0 if own is None else own[skipped:].ctypes.data for own in (*sides, batch.masked)]
            self.routine(*addresses, low, high, self._addresses.ctypes.data)

        if not again:
            call(first, stop)
        if self._for_nonfinite and self.refused[first:stop].any():
            self.routine = _compiled(self._name, self._for_nonfinite)
            self._for_nonfinite = None
            for number in (first + np.flatnonzero(self.refused[first:stop])).tolist():
                self.refused[number] = False
                call(number, number + 1)
        return bool(self.refused[first:stop].any())

    def calls(self, addresses: Mapping[SideName, int], bounds: Array) -> Array:
        """The rows of a program: one for each range of segments, whose values will lie at `addresses`."""
        from tensorql.core.machine.program import calls

        sides = addresses[self.sides[0]], addresses[self.sides[-1]]
        return calls(self.routine, *sides, 0, bounds[:-1], bounds[1:], self._addresses.ctypes.data)


def _compiled(name: str, signature: KernelSignature) -> Routine:
    from tensorql.aggregations.kernels import KERNELS
    from tensorql.aggregations.kernels.segment import over_segments

    return over_segments(KERNELS[name], signature)
