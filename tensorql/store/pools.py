"""The tensors that snapshots share get one layout, so that each of them can link the chunks that it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.store.arrays import StoredArray
from tensorql.store.layout import ArraySpec, longest_chunk, place
from tensorql.store.occupancy import Holding, Occupancy

_MOST_ROOM = 1.08
"""Chunks may be this much larger than their values before it is worth writing them all again."""
_CLOSE_ENOUGH = 1.02
_SHORTEST_SHARE = 8
"""A chunk is shortened to fit its values, but to no less than this fraction of the usual length."""


@dataclass(frozen=True, eq=False)
class Layout:
    spec: ArraySpec
    offsets: Array
    """`offsets` has one for each tensor of the pool."""
    kept: dict[int, tuple[StoredArray, int]]
    """`kept` holds the chunks that need not be written, each with its array and its number there."""


class Pool:
    """A `Pool` holds the distinct tensors of some holdings of one dtype.

    Rows with equal `keys` are one tensor.

    Tensors that the same snapshots have are neighbours, so that a later `drop` frees whole chunks.
    """

    def __init__(self, holdings: Sequence[Holding], keys: Sequence[Sequence[Hashable]]) -> None:
        self.holdings = holdings
        owners: dict[Hashable, set[int]] = defaultdict(set)
        sources: dict[Hashable, tuple[int, int]] = {}
        for owner, holding in enumerate(holdings):
            for index in np.argsort(holding.starts, kind="stable").tolist():
                owners[keys[owner][index]].add(owner)
                sources.setdefault(keys[owner][index], (owner, index))
        # Each tensor is read from its first owner. Of one owner's tensors, the most shared come first.
        ordered = sorted(sources, key=lambda key: (min(owners[key]), -len(owners[key]), sorted(owners[key])))
        number_of = {key: number for number, key in enumerate(ordered)}
        self.tensors = [np.array([number_of[key] for key in own]) for own in keys]
        """`tensors` gives, for each holding, the tensor that each of its rows is."""
        source_owner, source_index = np.array([sources[key] for key in ordered]).T
        self.sources = [
            holding.take(source_index[source_owner == owner]) for owner, holding in enumerate(holdings)
        ]
        """`sources` gives, for each holding, the rows that are read for the pool.

        End to end, they are in its order.
        """
        self.numel = np.concatenate([source.numel for source in self.sources])

    def is_roomy(self, n_chunks: int, chunk: int) -> bool:
        """Tell whether so many chunks are much more than the tensors need.

        Compression removes the padding.
        """
        size = n_chunks * chunk
        if self.holdings[0].array.spec.codec or size <= _MOST_ROOM * self.numel.sum():
            return False
        return size > _CLOSE_ENOUGH * _size(self._packed().spec)

    def layout(self) -> Layout:
        return self._in_place() or self._packed()

    def _packed(self) -> Layout:
        """Lay all the tensors end to end, in chunks of a length that leaves little padding."""
        dtype = self.holdings[0].dtype
        codec = self.holdings[0].array.spec.codec
        spec, offsets = place(self.numel, dtype, codec, remote=False)
        longest = longest_chunk(dtype, remote=False)
        for chunk in range(longest, longest // _SHORTEST_SHARE, -BLOCK):
            if codec or _size(spec) <= _CLOSE_ENOUGH * self.numel.sum():
                break
            candidate = place(self.numel, dtype, codec, remote=False, fixed_chunk=chunk)
            if _size(candidate[0]) < _size(spec):
                spec, offsets = candidate
        return Layout(spec, offsets, {})

    def _in_place(self) -> Layout | None:
        """Leave every tensor where it is in its chunk, so that only chunks with dead values are written."""
        sources = [source for source in self.sources if len(source.rows)]
        chunk = sources[0].chunk
        if any(source.chunk != chunk for source in sources):
            return None
        paths = [files for source in sources for files in source.files_of_tensors()]
        files = _in_sequence(paths)
        if files is None or self.is_roomy(len(files), chunk):
            return None
        number_of = {file: number for number, file in enumerate(files)}
        numbers = np.array([number_of[path[0]] for path in paths])
        offsets = numbers * chunk + np.concatenate([source.starts for source in sources]) % chunk
        occupancy = Occupancy(sources)
        clean = [file for file in files if not occupancy.holds_dead_values(file)]
        kept = {number_of[file]: occupancy.chunks[file] for file in clean}
        return Layout(replace(sources[0].array.spec, length=len(files) * chunk), offsets, kept)


def connected(ties: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Group the positions in `ties`. Two that have a tie in common are in one group."""
    leader = list(range(len(ties)))

    def leader_of(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    first_with: dict[Hashable, int] = {}
    for position, own in enumerate(ties):
        for other in {first_with.setdefault(tie, position) for tie in own}:
            leader[leader_of(position)] = leader_of(other)
    groups: dict[int, list[int]] = defaultdict(list)
    for position in range(len(ties)):
        groups[leader_of(position)].append(position)
    return list(groups.values())


def _in_sequence(paths: Sequence[Sequence[Hashable]]) -> list[Hashable] | None:
    """Order the files of all the paths such that each path's follow each other.

    Return None if that cannot be.
    """
    steps = {step for path in paths for step in pairwise(path)}
    following = dict(steps)
    followers = set(following.values())
    if len(steps) != len(following) or len(steps) != len(followers):
        return None
    files = []
    for first in dict.fromkeys(path[0] for path in paths if path[0] not in followers):
        files.append(first)
        while files[-1] in following:
            files.append(following[files[-1]])
    return files


def _size(spec: ArraySpec) -> int:
    return spec.n_chunks * spec.chunk
