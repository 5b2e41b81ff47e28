"""This lets a reader go on when `vacuum` has moved the values of the snapshot that it opened."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import IndexedBlob, Snapshot
from tensorql.store.arrays import GoneError


@dataclass(frozen=True, eq=False)
class MovedValues:
    """`MovedValues` holds an array's tensors in a rewritten snapshot.

    Their blocks have the numbers that they had.
    """

    blob: IndexedBlob
    old_starts: Array
    """`old_starts` are in bytes, and rise."""
    old_stops: Array
    new_starts: Array

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        """Read by the old offsets. One read may cover tensors that are neighbours no longer."""
        for offset, buffer in zip(offsets, buffers):
            while buffer:
                tensor = np.searchsorted(self.old_starts, offset, "right") - 1
                length = int(self.old_stops[tensor]) - offset
                assert length > 0
                moved_by = int(self.new_starts[tensor] - self.old_starts[tensor])
                self.blob.read_into(offset + moved_by, buffer[:length])
                offset += length
                buffer = buffer[length:]


class Forwarding:
    """`Forwarding` finds an array's values again.

    `starts` has the offset in bytes of every row of the snapshot.
    """

    def __init__(self, reopen: Callable[[], Snapshot | None], rows: Array, starts: Array) -> None:
        self._reopen = reopen
        self._rows = rows
        self._starts = starts
        self._moved: MovedValues | None = None

    def follow(self, gone: GoneError) -> MovedValues:
        """Find the moved values. Raise `gone` if the snapshot was dropped or replaced, and not rewritten."""
        if self._moved is None:
            successor = self._reopen() if len(self._rows) else None
            if successor is None:
                raise gone
            rows = self._rows[np.argsort(self._starts[self._rows])]
            extents = successor.extents.take(rows)
            blob = extents.blobs[extents.blob[0]]
            assert isinstance(blob, IndexedBlob)
            starts = self._starts[rows]
            self._moved = MovedValues(blob, starts, starts + successor.catalog.nbytes[rows], extents.offset)
        return self._moved

    def __reduce__(self) -> tuple[Callable[[], Forwarding], tuple[()]]:
        """It stays behind when a task travels, since it grows with the catalog."""
        return _nowhere, ()


def _nowhere() -> Forwarding:
    no_rows = np.empty(0, np.int64)
    return Forwarding(lambda: None, no_rows, no_rows)
