"""A tensor's digest is made from the xxh3-128 of each of its blocks, in any order.

It is the first block's digest, plus that of each later block rehashed with its number. The four 32-bit words
are added separately.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count, pairwise

import numpy as np
from xxhash import xxh3_128_digest

from tensorql.aggregations.aggregation import AggregateState, Fields, KnownBlocks, RowAggregation
from tensorql.aggregations.batch import Batch, Segments
from tensorql.aggregations.summary import OneSided
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

DIGEST_WORDS = 2
"""A block's digest takes this many 64-bit words."""


def block_digests(values: Array, starts: Array) -> Array:
    """Return a row of `DIGEST_WORDS` for each block of contiguous `values`."""
    data = values.view(np.uint8).data
    bounds = [*(starts * values.itemsize).tolist(), values.nbytes]
    digests = b"".join([xxh3_128_digest(data[start:stop]) for start, stop in pairwise(bounds)])
    return np.frombuffer(digests, ">u8").reshape(-1, DIGEST_WORDS)


def _terms(digests: Array, numbers: Iterable[int]) -> Array:
    """Return the four words that each block adds to its tensor's digest."""
    terms = []
    for words, number in zip(digests.astype(">u8"), numbers):
        digest = words.tobytes()
        terms.append(xxh3_128_digest(digest, number) if number else digest)
    return np.frombuffer(b"".join(terms), ">u4").reshape(-1, 4)


@dataclass(frozen=True)
class Digest(OneSided, RowAggregation):
    FIELDS = ("word0", "word1", "word2", "word3")
    SHORTCUT = True
    NEEDS_BLOCKS = True

    def chunk(self, batch: Batch) -> Fields:
        starts = batch.segments.starts
        digests = block_digests(batch.side(self.side).stored, starts)
        return self._fields_of(digests, batch.position(starts))

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.state_of(blocks.ids, self._fields_of(blocks.digests, blocks.positions))

    def _fields_of(self, digests: Array, positions: Array) -> Fields:
        return self.fields(_terms(digests, (positions // BLOCK).tolist()))

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {name: groups.sum(words.astype(np.uint64)) % 2**32 for name, words in fields.items()}


class RunningDigest:
    """A `RunningDigest` gives the words of `Digest` for one tensor whose blocks come in order."""

    def __init__(self) -> None:
        self._words = np.zeros(4, np.uint32)
        self._n_blocks = 0

    def add(self, digests: Array) -> None:
        self._words += _terms(digests, count(self._n_blocks)).sum(axis=0, dtype=np.uint32)
        self._n_blocks += len(digests)

    def value(self) -> bytes:
        return self._words.astype(">u4").tobytes()
