"""Codes of a few bits are unpacked here from the integers that hold them. A narrow code takes one byte."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType, dtype_named
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, flattened
from tensorql.jit.policy import CompilerError, is_worthwhile
from tensorql.views.operations.derived import UnaryView, with_part

UINT8 = dtype_named("uint8")


def split_words(words: Array, bits: int, shifts: Sequence[int]) -> Array:
    """Return the unsigned codes in a matrix of words. Each row of words gives a row for each of `shifts`."""
    n_rows, width = words.shape
    words = words.view(f"u{words.itemsize}")
    codes = np.empty((n_rows, len(shifts), width), f"u{max(1, bits // 8)}")
    if bits <= 8 and width > 1 and is_worthwhile(codes.size):
        with suppress(CompilerError):
            from tensorql.quantization.kernels import split_word_rows  # It loads LLVM.

            kernel = split_word_rows(words.itemsize, bits)
            kernel(n_rows, width, np.array(shifts, np.int64), np.ascontiguousarray(words), codes)
            return codes.reshape(-1, width)
    mask = (1 << bits) - 1
    for position, shift in enumerate(shifts):
        codes[:, position] = (words >> shift) & mask
    return codes.reshape(-1, width)


def split_bytes(data: Array, bits: int, high_first: bool = False) -> Array:
    """Return the unsigned codes in a little-endian string of bits. Eight codes take `bits` bytes.

    `high_first` says that the two 4-bit codes of each byte are the other way round.
    """
    if bits == 8:
        return data
    n_codes = len(data) * 8 // bits
    if n_codes % 8 == 0 and is_worthwhile(n_codes):
        with suppress(CompilerError):
            from tensorql.quantization.kernels import split_bits  # It loads LLVM.

            codes = np.empty(n_codes, np.uint8)
            split_bits(bits, high_first)(n_codes // 8, np.ascontiguousarray(data), codes)
            return codes
    if 8 % bits == 0:
        words = data.reshape(-1, 1)
        shifts = range(0, 8, bits)
    else:
        words = np.pad(data.reshape(-1, bits), [(0, 0), (0, 8 - bits)]).view("<u8")
        shifts = range(0, 8 * bits, bits)
    return split_words(words, bits, shifts[::-1] if high_first else shifts).reshape(-1)


def as_stored(codes: Array, bits: int, dtype: DType) -> Array:
    """Return unsigned codes as values of a type. For a signed integer, the top bit of a code is its sign."""
    values = codes.view(dtype.storage)
    spare = 8 * values.itemsize - bits
    if dtype.storage.kind == "i" and spare:
        return np.asarray((values << spare) >> spare)
    return values


@dataclass(frozen=True, eq=False)
class BitStream(Tensor):
    """Each row of `words` is one little-endian string of bits, so a code may straddle two words."""

    dtype: DType
    shape: Shape
    words: Tensor
    bits: int
    high_first: bool = False

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.storage)
        *outer, columns = box
        per_group = 8 * self.words.dtype.itemsize  # This many codes fill `bits` words.
        first = columns.start // per_group
        last = -(-columns.stop // per_group)
        stop = min(last * self.bits, self.words.shape[-1])
        words = self.words.read((*outer, slice(first * self.bits, stop)))
        if lacking := last * self.bits - stop:
            words = np.pad(words, [(0, 0)] * len(outer) + [(0, lacking)])
        codes = split_bytes(flattened(words).view(np.uint8), self.bits, self.high_first)
        rows = codes.reshape(*words.shape[:-1], -1)
        skipped = columns.start - first * per_group
        wanted = rows[..., skipped : skipped + columns.stop - columns.start]
        return as_stored(wanted, self.bits, self.dtype)


@dataclass(frozen=True, eq=False)
class WordFields(UnaryView):
    """Each word of the source holds codes that are neighbours along `axis`: one at each of `shifts`."""

    axis: int
    bits: int
    shifts: tuple[int, ...]

    def read(self, box: Box) -> Array:
        sizes = box_shape(box)
        if 0 in sizes:
            return np.empty(sizes, self.dtype.storage)
        per_word = len(self.shifts)
        part = box[self.axis]
        count = sizes[self.axis]
        first, skipped = divmod(part.start, per_word)
        last = -(-part.stop // per_word)
        words = flattened(self.source.read(with_part(box, self.axis, first, last)))
        n_outer = prod(sizes[: self.axis])
        words = words.reshape(n_outer, last - first, -1)
        if count < per_word:
            # Splitting whole words would take many times the memory of the box.
            fields = self.shifts[skipped : skipped + count], self.shifts[: max(0, skipped + count - per_word)]
            parts = [self._split(words[:, at : at + 1], fields[at]) for at in range(last - first)]
            codes = np.concatenate(parts, axis=1)
        else:
            codes = self._split(words, self.shifts)[:, skipped : skipped + count]
        return as_stored(codes, self.bits, self.dtype).reshape(sizes)

    def _split(self, words: Array, shifts: Sequence[int]) -> Array:
        """Split along the middle one of three axes."""
        n_outer, _, width = words.shape
        return split_words(words.reshape(-1, width), self.bits, shifts).reshape(n_outer, -1, width)


def word_fields(
    words: Tensor, bits: int, axis: int, order: Sequence[int], signed: bool = False
) -> WordFields:
    """Return the codes in the words. `order` lists the fields of a word, which count from its lowest bits."""
    dtype = dtype_named(f"{'int' if signed else 'uint'}{max(8, bits)}")
    shape = list(words.shape)
    shape[axis] *= len(order)
    return WordFields(dtype, tuple(shape), words, axis, bits, tuple(field * bits for field in order))
