"""A new snapshot need not write the values that it or an older snapshot already holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field

import numpy as np

from tensorql.core.boxes import BLOCK, ragged
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.store.layout import CHUNK_BYTES, count_blocks
from tensorql.store.records import block_pages
from tensorql.store.values import StoredValues

_LEAST_SHARE_OF_A_CHUNK = 1 / 8
"""A linked chunk outlives its snapshot until a vacuum, so a few small tensors are not worth it."""
_MOST_SHORT_CHUNKS = 32


def chunks_in_use(starts: Array, numel: Array, chunk: int) -> tuple[Array, Array]:
    """Return the numbers of the chunks that hold some tensors, and the tensors' starts in an array of just
    those.
    """
    first, inside = np.divmod(starts, chunk)
    tensor, within = ragged((starts + numel - 1) // chunk - first + 1)
    numbers = np.unique(first[tensor] + within)
    return numbers, np.searchsorted(numbers, first) * chunk + inside


@dataclass(frozen=True, eq=False)
class LinkedChunks:
    """These chunks of an older snapshot become the first chunks of a new snapshot's array, as hard links."""

    older: Snapshot
    rows: Array
    """`rows` are those of the new snapshot whose values these chunks hold."""
    older_rows: Array

    @staticmethod
    def worth_making(older: Snapshot, rows: Array, older_rows: Array, n_elements: int) -> LinkedChunks | None:
        """The rows have one dtype, of which the new snapshot has `n_elements` to store."""
        every = LinkedChunks(older, rows, older_rows)
        first = every._starts // every.chunk
        last = every._ends // every.chunk
        in_use = np.bincount(first, every._numel)[first] + every._numel * (last > first)
        worth = in_use >= _LEAST_SHARE_OF_A_CHUNK * every.chunk
        n_left = n_elements - int(every._numel[worth].sum())
        spec = every.values.values.spec
        # The rest is written in chunks of the same length. Unless that is whole blocks, one must hold it all.
        most_chunks = 1 if spec.chunk % BLOCK else _MOST_SHORT_CHUNKS
        fits = n_left <= most_chunks * spec.chunk or (most_chunks > 1 and 2 * spec.chunk_bytes >= CHUNK_BYTES)
        return LinkedChunks(older, rows[worth], older_rows[worth]) if worth.any() and fits else None

    @property
    def values(self) -> StoredValues:
        blob = self.older.extents.blobs[self.older.extents.blob[self.older_rows[0]]]
        assert isinstance(blob, StoredValues)
        return blob

    @property
    def chunk(self) -> int:
        return self.values.values.spec.chunk

    @property
    def numbers(self) -> Array:
        """Return the chunks' numbers in the older array. In the new one they count from 0."""
        return chunks_in_use(self._starts, self._numel, self.chunk)[0]

    @property
    def offsets(self) -> Array:
        """Return where each row starts in the new array."""
        return chunks_in_use(self._starts, self._numel, self.chunk)[1]

    def records(self) -> Iterator[Array]:
        """Yield the records of the rows' blocks, in order, still without their checksums."""
        first_blocks = self.older.extents.first_block[self.older_rows]
        for _, blocks in block_pages(first_blocks, count_blocks(self._numel)):
            yield self.values.unsealed_records(blocks)

    @property
    def _numel(self) -> Array:
        return self.older.catalog.numel[self.older_rows]

    @property
    def _starts(self) -> Array:
        return self.older.extents.offset[self.older_rows] // self.values.values.spec.row_bytes

    @property
    def _ends(self) -> Array:
        """Return the place of each row's last element."""
        return self._starts + self._numel - 1  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Sharing:
    repeats: Mapping[int, int] = field(default_factory=dict)
    """`repeats` maps each row that repeats another of the same snapshot to that row.

    They share one offset.
    """
    links: Mapping[DType, LinkedChunks] = field(default_factory=dict)

    @property
    def rows(self) -> Array:
        """Return the rows that are not written."""
        return np.concatenate(
            [np.array(list(self.repeats), np.int64), *(link.rows for link in self.links.values())]
        )


NOTHING_SHARED = Sharing()
