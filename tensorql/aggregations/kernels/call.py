"""Call a compiled kernel on the segments of a layout. Importing this does not load LLVM."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from tensorql.aggregations.batch import SIDES, Batch, Layout, SideName
from tensorql.aggregations.kernels.signature import KernelSignature
from tensorql.core.dtypes import Array, dtype_of
from tensorql.jit.arrays import ArrayPlace, place_of, table_of
from tensorql.jit.policy import CompilerError

if TYPE_CHECKING:
    from tensorql.jit.routine import Routine


class KernelCall:
    """A `KernelCall` is a kernel with the arrays that it reads and fills for one layout.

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
        self._table = table_of(self.arrays.values())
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
        """Run on the batch's segments, which are the layout's from `first` on. Tell whether any was refused.

        `again` says that a program has already called the routine on them.
        """
        stop = first + len(batch.ids)
        starts = self.arrays["start"]
        size = int(starts[stop - 1] + self.arrays["length"][stop - 1] - starts[first])
        inputs = [np.ascontiguousarray(batch.side(side).stored) for side in self.sides]
        for values in inputs:
            if values.size != size:
                raise RuntimeError(f"a read of {size:,} elements gave {values.size:,} of {values.dtype}")
        if batch.masked is not None:
            inputs.append(np.ascontiguousarray(batch.masked))
        if not again:
            self.routine(first, stop, self._table, *inputs)
        if self.refused[first:stop].any() and self._admit_nonfinite():
            for number in (first + np.flatnonzero(self.refused[first:stop])).tolist():
                self.refused[number] = False
                skipped = starts[number] - starts[first]
                self.routine(number, number + 1, self._table, *(values[skipped:] for values in inputs))
        return bool(self.refused[first:stop].any())

    def calls(self, places: Mapping[SideName, ArrayPlace], bounds: Array) -> Array:
        """Return the rows of a program: one for each range of segments, whose values will lie at `places`."""
        from tensorql.jit.program import calls

        sides = [places[side] for side in self.sides]
        return calls(self.routine, bounds[:-1], bounds[1:], place_of(self._table), *sides)

    def _admit_nonfinite(self) -> bool:
        """Change to the form of the kernel that takes NaN and inf, and tell whether that was done."""
        signature = self._for_nonfinite
        self._for_nonfinite = None
        if signature is not None:
            with suppress(CompilerError):
                self.routine = _compiled(self._name, signature)
                return True
        return False


def _compiled(name: str, signature: KernelSignature) -> Routine:
    from tensorql.aggregations.kernels.registry import KERNELS  # It loads LLVM.
    from tensorql.aggregations.kernels.segment import over_segments

    return over_segments(KERNELS[name], signature)
