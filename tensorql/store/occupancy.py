"""This finds which parts of a store's chunks its snapshots use. A value that no row points to is *dead*."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from tensorql.core.boxes import ragged
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import MIB
from tensorql.store.arrays import StoredArray
from tensorql.store.feed import rows_by_dtype
from tensorql.store.folder import Folder
from tensorql.store.layout import METADATA, VALUES, snapshot_key, values_key
from tensorql.store.leases import Pins
from tensorql.store.names import id_of, list_names, read_record
from tensorql.store.reader import Manifest


@dataclass(frozen=True, eq=False)
class Holding:
    """A `Holding` is the tensors that one snapshot has in one array. Places and lengths count elements."""

    dtype: DType
    array: StoredArray
    files: list[Hashable]
    """`files` holds the identity of each chunk's file."""
    rows: Array
    starts: Array
    numel: Array

    @property
    def chunk(self) -> int:
        return self.array.spec.chunk

    def take(self, which: Array) -> Holding:
        return replace(self, rows=self.rows[which], starts=self.starts[which], numel=self.numel[which])

    def files_of_tensors(self) -> Iterator[list[Hashable]]:
        for start, numel in zip(self.starts.tolist(), self.numel.tolist()):
            yield self.files[start // self.chunk : (start + numel - 1) // self.chunk + 1]

    def places(self) -> list[Hashable]:
        """Return a key for each tensor, which is equal where two rows point to the same bytes on disk."""
        files = map(tuple, self.files_of_tensors())
        return list(zip(files, (self.starts % self.chunk).tolist(), self.numel.tolist()))

    def spans(self) -> Iterator[tuple[int, Array]]:
        """Yield the number of each chunk in use, and the starts and stops of the tensors inside it."""
        first = self.starts // self.chunk
        stops = self.starts + self.numel
        tensor, within = ragged((stops - 1) // self.chunk - first + 1)
        numbers = first[tensor] + within
        spans = np.stack([self.starts[tensor], stops[tensor]], axis=1) - (numbers * self.chunk)[:, None]
        order = np.argsort(numbers)
        used, begins = np.unique(numbers[order], return_index=True)
        return zip(used.tolist(), np.split(spans[order].clip(0, self.chunk), begins[1:]))


def holdings_of(manifest: Manifest, identify: Callable[[str], Hashable]) -> list[Holding]:
    """`identify` tells from its key which file a chunk is."""
    snapshot = manifest.snapshot()
    holdings = []
    for dtype, rows in rows_by_dtype(snapshot).items():
        array = manifest.arrays[values_key(dtype)]
        keys = map(array.chunk_key, range(array.spec.n_chunks))
        files = list(map(identify, keys))
        starts = snapshot.extents.offset[rows] // dtype.itemsize
        holdings.append(Holding(dtype, array, files, rows, starts, snapshot.catalog.numel[rows]))
    return holdings


class Occupancy:
    """An `Occupancy` says what some holdings use of each chunk file."""

    def __init__(self, holdings: Iterable[Holding]) -> None:
        self.chunks: dict[Hashable, tuple[StoredArray, int]] = {}
        """`chunks` gives, for each file, an array that has it and its number there."""
        self._spans: dict[Hashable, list[Array]] = defaultdict(list)
        for holding in holdings:
            for number, file in enumerate(holding.files):
                self.chunks.setdefault(file, (holding.array, number))
            for number, spans in holding.spans():
                self._spans[holding.files[number]].append(spans)

    def unused_bytes(self, file: Hashable) -> int:
        return sum(stop - start for start, stop in self._gaps(file))

    def holds_dead_values(self, file: Hashable) -> bool:
        """Tell whether there is anything but zeros between the tensors."""
        array, number = self.chunks[file]
        for start, stop in self._gaps(file):
            for offset in range(start, stop, MIB):
                found = np.empty(min(MIB, stop - offset), np.uint8)
                try:
                    array.read_into(number * array.spec.chunk_bytes + offset, found.data)
                except TensorQLError:
                    return True
                if found.any():
                    return True
        return False

    def _gaps(self, file: Hashable) -> list[tuple[int, int]]:
        """Return the ranges of bytes in which no tensor lies."""
        spec = self.chunks[file][0].spec
        edges = np.array([[0, 0], [spec.chunk, spec.chunk]])
        spans = np.concatenate([edges, *self._spans[file]]) * spec.row_bytes
        spans = spans[np.argsort(spans[:, 0])]
        starts = np.maximum.accumulate(spans[:-1, 1])
        stops = spans[1:, 0]
        is_gap = starts < stops
        return list(zip(starts[is_gap].tolist(), stops[is_gap].tolist()))


class Footprint:
    """A `Footprint` is what may outlive a snapshot: above all, its values in chunks with another name."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._id = id_of(folder, name)
        self._shared = set() if folder.remote else _chunk_files(folder, name, linked_only=True)
        self._holdings = _holdings_if_sound(folder, name) if self._shared else []

    def is_whole(self) -> bool:
        """Tell whether the snapshot's files are still there, as they are while another process reads it."""
        if self._id is None:
            return False
        try:
            return self._folder.modified(f"{snapshot_key(self._id)}/{METADATA}") is not None
        except TensorQLError:
            return True  # They are private to another user.

    def dead_bytes(self) -> int | None:
        """Count the bytes that a snapshot which has gone left dead in others' chunks.

        Return None if it was damaged.
        """
        if not self._shared:
            return 0
        if not self._holdings:
            return None
        live = []
        for name in list_names(self._folder):
            if self._shared & _chunk_files(self._folder, name):
                live += _holdings_if_sound(self._folder, name)
        without = Occupancy(live)
        together = Occupancy([*live, *self._holdings])
        files = self._shared & set(without.chunks)
        return sum(without.unused_bytes(file) - together.unused_bytes(file) for file in files)


def _chunk_files(folder: Folder, name: str, *, linked_only: bool = False) -> set[Hashable]:
    with suppress(TensorQLError):
        if snapshot_id := id_of(folder, name):
            keys = folder.files(f"{snapshot_key(snapshot_id)}/{VALUES}")
            return {folder.inode(key) for key in keys if not linked_only or folder.is_linked(key)}
    return set()


def _holdings_if_sound(folder: Folder, name: str) -> list[Holding]:
    with suppress(TensorQLError), closing(Pins()) as pins:
        if record := read_record(folder, name):
            return holdings_of(Manifest.read(folder, record, pins), folder.inode)
    return []
