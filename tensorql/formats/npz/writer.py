"""This writes one uncompressed .npz archive."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from functools import lru_cache

from numpy.lib.format import write_array_header_1_0

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import DType
from tensorql.core.snapshot import Snapshot
from tensorql.formats.export.writer import FormatWriter, Part
from tensorql.formats.npy import TYPES
from tensorql.formats.safetensors.writer import is_unicode

NPY_CODES = {
    dtype: ("<" if dtype.itemsize > 1 else "|") + code for code, dtype in TYPES.items() if dtype.native
}
_MAX_NAME_BYTES = 65_000
_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONE = 1 << 31


class NpzWriter(FormatWriter):
    name = "npz"
    suffix = ".npz"
    needs_checksums = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        names = self.catalog.name.tolist()
        self.refuse_names(
            [name for name in names if "\0" in name or not is_unicode(name)], "is not plain text"
        )
        self.refuse_names([name for name in names if len(name.encode()) > _MAX_NAME_BYTES], "is so long")
        self._members: list[zipfile.ZipInfo] = []
        self._end = 0
        for row, name in enumerate(names):
            member = zipfile.ZipInfo(f"{name}.npy")
            size = len(self._npy_header(row)) + int(self.catalog.numel[row]) * self.dtypes[row].itemsize
            member.header_offset = self._end
            member.file_size = size
            member.compress_size = size
            member.CRC = 0
            self._end += len(member.FileHeader(zip64=True)) + size
            self._members.append(member)

    @staticmethod
    def holds(dtype: DType, shape: Shape) -> bool:
        return dtype in NPY_CODES

    def parts(self) -> Iterator[Part]:
        for row, member in enumerate(self._members):
            start = member.header_offset + len(member.FileHeader(zip64=True))
            header = self._npy_header(row)
            yield Part("", start, header)
            yield from self.values(row, "", start + len(header))

    def closing_parts(self, checksums: list[tuple[int, int]]) -> Iterator[Part]:
        pending = iter(checksums)
        for member in self._members:
            done = 0
            member.CRC = 0
            while done < member.file_size:
                length, crc = next(pending)
                done = done + length
                member.CRC = _multiply(member.CRC, _shift(length)) ^ crc
            yield Part("", member.header_offset, member.FileHeader(zip64=True))
        directory = _Tail(self._end)
        with zipfile.ZipFile(directory, "w") as archive:
            archive.filelist.extend(self._members)
        yield Part("", self._end, directory.getvalue())

    def _npy_header(self, row: int) -> bytes:
        return npy_header(self.dtypes[row], self.catalog.shape[row])


class _Tail(io.BytesIO):
    """A `_Tail` is the end of a file, in which zipfile writes the directory with the right offsets."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start + super().seek(offset - self._start, whence)


@lru_cache(maxsize=1024)
def npy_header(dtype: DType, shape: Shape) -> bytes:
    header = io.BytesIO()
    write_array_header_1_0(header, {"descr": NPY_CODES[dtype], "fortran_order": False, "shape": shape})
    return header.getvalue()


# The CRC of A then B is crc(A) * x^(bits of B) + crc(B), as polynomials. So pieces need no second pass.
def _multiply(first: int, second: int) -> int:
    product = 0
    while first:
        product ^= second if first & _CRC_ONE else 0
        first = first << 1 & 0xFFFFFFFF
        second = second >> 1 ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(n_bytes: int) -> int:
    """Return x to the power of the bits in `n_bytes`."""
    if not n_bytes:
        return _CRC_ONE
    half = _shift(n_bytes // 2)
    return _multiply(_multiply(half, half), _CRC_ONE >> 8 * (n_bytes % 2))
