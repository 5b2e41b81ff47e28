"""Put rows in the order of a key's rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.cast import computing_type, require_ordered
from tensorql.views.operations.derived import WORKING_TILE
from tensorql.views.operations.memo import Memo
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.take import Positions, picked
from tensorql.views.operations.undecodable import over

MAX_ROWS = 1 << 23
"""The order is the one thing in a view that is held whole."""

_COLUMNS_AT_ONCE = 8


def sorted_rows(tensor: Tensor, order: RowOrder) -> Tensor:
    def make(inputs: Sequence[Tensor]) -> Tensor:
        source, key = inputs
        require_ordered(key)
        if not key.shape or source.shape[:1] != key.shape[:1]:
            shapes = f"{list(source.shape)} and its key {list(key.shape)}"
            raise TensorQLError(f"cannot sort: {shapes} must have the same number of rows")
        if order.like and order.like.key.shape != key.shape:
            shapes = f"{list(key.shape)} and {list(order.like.key.shape)}"
            raise TensorQLError(f"cannot sort like another snapshot: the two keys have the shapes {shapes}")
        if key.shape[0] > MAX_ROWS:
            raise TensorQLError(f"cannot sort {key.shape[0]:,} rows; the limit is {MAX_ROWS:,}")
        return picked(source, 0, key.shape[0], order)

    return over(make, [tensor, order.key])


@dataclass(frozen=True, eq=False)
class RowOrder(Positions):
    """Rows ascend, column by column. NaN is last, and equal rows keep their order."""

    key: Tensor
    memo: Memo = field(default_factory=Memo)
    like: RowOrder | None = None
    """`like` is another key's order.

    The smallest row then goes where that key has its smallest, and so on.
    """

    @property
    def sources(self) -> Sequence[Tensor]:
        return (self.key, *(self.like.sources if self.like else ()))

    def between(self, start: int, stop: int) -> Array:
        return self.memo.get((), self._order)[start:stop].astype(np.int64)

    def _order(self) -> Array:
        n_rows = self.key.shape[0]
        table = reshaped(self.key, (n_rows, self.key.numel // n_rows))
        order = np.arange(n_rows, dtype=np.int32)
        ties = np.zeros(n_rows, np.int32)
        width = max(1, min(_COLUMNS_AT_ONCE, WORKING_TILE // n_rows))
        for first in range(0, table.shape[1], width):
            columns = _columns(table, slice(first, min(table.shape[1], first + width)))[:, order]
            moves = np.lexsort([*columns[::-1], ties])
            order = order[moves]
            columns = columns[:, moves]
            before = columns[:, :-1]
            after = columns[:, 1:]
            differs = ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(0)
            ties[1:] = np.cumsum(differs | (np.diff(ties) > 0))  # Rows that are equal so far share a number.
            if ties[-1] == n_rows - 1:
                break
        if self.like:
            order[self.like.between(0, n_rows)] = order.copy()
        return order


def _columns(table: Tensor, part: slice) -> Array:
    columns = np.empty((part.stop - part.start, table.shape[0]), computing_type(table.dtype))
    for start in range(0, table.shape[0], WORKING_TILE):
        rows = slice(start, min(table.shape[0], start + WORKING_TILE))
        columns[:, rows] = table.dtype.decode(table.read((rows, part))).T
    return columns
