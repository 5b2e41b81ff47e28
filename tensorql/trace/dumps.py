"""A dump has no measured noise. Its values, and the peers of each step, stand in for that."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.io.local_file import reading
from tensorql.relational.join import Join
from tensorql.trace.parts import as_reals
from tensorql.trace.precision import EXACT, Precision, precision_of_values

Pairs = Callable[[int], Sequence[Tensor]]
"""`Pairs` gives the reference's and the actual's tensor of a row."""
_SAMPLE = 4096
_LEAST_SAMPLE = 64
_FEWEST_VALUES = 8
_MOSTLY = 0.75
_MOST_CORRELATION = 0.3
"""Unrelated errors in the least sample correlate by 0.13 or so."""


class Dumps:
    """`Dumps` looks at the first values of a row, and only when the rule asks."""

    def __init__(self, join: Join, pairs: Pairs | None) -> None:
        """`pairs` stands in for the join's own, where rows were paired in another way."""
        self._join = join
        self._pairs = pairs or self._pair_of
        self._ops = join.catalog.column("op")

    def real_precision(self, row: int) -> Precision:
        """Return the type from which either side was widened before it was saved, if there is one."""
        return max((precision_of_values(values) or EXACT for values in self._samples(row)), default=EXACT)

    def may_be_noise(self, row: int) -> bool:
        """Tell whether the error is unrelated to the values. A wrong factor or function is not."""
        samples = self._samples(row)
        if len(samples) < 2 or len(samples[0]) != len(samples[1]) or len(samples[0]) < _LEAST_SAMPLE:
            return False
        reference, actual = samples
        errors = (actual - reference)[np.argsort(reference)]
        is_everywhere = 2 * np.count_nonzero(errors) > len(errors)
        return bool(is_everywhere and abs(errors[1:] @ errors[:-1]) < _MOST_CORRELATION * (errors @ errors))

    def is_multiple(self, row: int) -> bool:
        """Tell whether the error is mostly a multiple of the values, as that of a wrong factor is."""
        samples = self._samples(row)
        if len(samples) < 2 or not _FEWEST_VALUES <= len(samples[0]) == len(samples[1]):
            return False
        reference, actual = samples
        errors = actual - reference
        return bool((errors @ reference) ** 2 > _MOSTLY * (errors @ errors) * (reference @ reference))

    def sizes(self, row: int) -> list[float]:
        """Return the root mean square of each side, or zeros if they cannot be read."""
        is_paired = NULL not in (self._join.ref_rows[row], self._join.act_rows[row])
        samples = self._samples(row) if is_paired else []
        found = [float(np.square(values).mean()) ** 0.5 for values in samples if len(values)]
        return found if len(found) == 2 else [0.0, 0.0]

    def peers(self, row: int) -> Hashable:
        """Return what the same step of every layer has in common."""
        return self._ops[row] or re.sub(r"[0-9]+", "", self._join.catalog.name[row])

    def _pair_of(self, row: int) -> list[Tensor]:
        sides = map(self._join.side, self._join.sides)
        return [snapshot.tensor_at(int(rows[row])) for snapshot, rows in sides]

    def _samples(self, row: int) -> list[Array]:
        tensors = self._pairs(row)
        try:
            with reading():
                return [
                    as_reals(tensor.read_flat(0, min(tensor.numel, _SAMPLE)), tensor.dtype).astype(np.float64)
                    for tensor in tensors
                    if tensor.dtype.inexact
                ]
        except TensorQLError:  # The scan has reported whatever cannot be read.
            return []
