"""Codes of a few bits, out of the integers that they are packed in. A code comes as one byte."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType, dtype_named
from tensorql.core.tensor import Tensor, flattened
from tensorql.quantization import compiled

UINT8 = dtype_named("uint8")


@dataclass(frozen=True, eq=False)
class BitStream(Tensor):
    """Each row of `words` is one little-endian string of bits, so a code may straddle two words."""

    dtype: DType
    shape: Shape
    words: Tensor
    bits: int
    high_first: bool = False
    """Whether the two 4-bit codes of a byte are the other way round."""

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), np.uint8)
        *outer, columns = box
        per_group = 8 * self.words.dtype.itemsize  # This many codes fill `bits` words.
        first = columns.start // per_group
        last = -(-columns.stop // per_group)
        stop = min(last * self.bits, self.words.shape[-1])
        words = self.words.read((*outer, slice(first * self.bits, stop)))
        if lacking := last * self.bits - stop:
            words = np.pad(words, [(0, 0)] * len(outer) + [(0, lacking)])
        codes = _split(flattened(words).view(np.uint8), self.bits, self.high_first)
        skipped = columns.start - first * per_group
        return codes.reshape(*words.shape[:-1], -1)[..., skipped : skipped + columns.stop - columns.start]


def _split(data: Array, bits: int, high_first: bool) -> Array:
    if bits == 8:
        return data
    codes = np.empty(len(data) * 8 // bits, np.uint8)
    if compiled.is_worthwhile(len(codes)):
        from tensorql.quantization import kernels

        compiled.run(kernels.split_bits(bits, high_first), data, codes, len(codes))
    elif bits == 4:
        codes[high_first::2] = data & 15
        codes[1 - high_first :: 2] = data >> 4
    else:
        eights = np.pad(data.reshape(-1, bits), [(0, 0), (0, 8 - bits)]).view("<u8").reshape(-1)
        for position in range(8):
            codes[position::8] = eights >> position * bits & (1 << bits) - 1
    return codes


@dataclass(frozen=True, eq=False)
class WordRows(Tensor):
    """Each row of 32-bit `words` holds several rows of codes: one at each of `shifts`."""

    dtype: DType
    shape: Shape
    words: Tensor
    bits: int
    shifts: tuple[int, ...]

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), np.uint8)
        rows, columns = box
        first = rows.start // len(self.shifts)
        last = -(-rows.stop // len(self.shifts))
        words = flattened(self.words.read((slice(first, last), columns))).reshape(last - first, -1)
        words = words.view(np.uint32)
        shifts = self.shifts
        codes = np.empty((len(words) * len(shifts), words.shape[1]), np.uint8)
        if compiled.is_worthwhile(codes.size):
            from tensorql.quantization import kernels

            compiled.run(kernels.split_word_rows(self.bits, shifts), words, codes, *words.shape)
        else:
            for position, shift in enumerate(shifts):
                codes[position :: len(shifts)] = words >> shift & (1 << self.bits) - 1
        return codes[rows.start - first * len(shifts) : rows.stop - first * len(shifts)]


@dataclass(frozen=True, eq=False)
class Transposed(Tensor):
    dtype: DType
    shape: Shape
    source: Tensor

    @staticmethod
    def of(source: Tensor) -> Tensor:
        *outer, rows, columns = source.shape
        return Transposed(source.dtype, (*outer, columns, rows), source)

    def read(self, box: Box) -> Array:
        return self.source.read((*box[:-2], box[-1], box[-2])).swapaxes(-1, -2)
