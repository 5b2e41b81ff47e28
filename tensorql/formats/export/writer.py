"""A format's writer lists the parts of its output, and tasks write them."""

from __future__ import annotations

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

import numpy as np

from tensorql.core.boxes import SLAB, Shape
from tensorql.core.dtypes import FLOAT32, Array, DType, dtype_named
from tensorql.core.errors import TensorQLError, os_errors, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB
from tensorql.formats.packed import pack, packed_size

TASK_BYTES = 32 * MIB
TASK_MEMORY = 96 * MIB
_MAX_PARTS = 1024
_PIECE_BYTES = 16 * MIB


@dataclass(frozen=True)
class Values:
    """`Values` are the C-order positions `start` to `stop` of a tensor, written as `dtype`."""

    tensor: Tensor
    start: int
    stop: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return packed_size(self.dtype, self.stop - self.start)

    def encoded(self) -> Array:
        values = self.tensor.read_flat(self.start, self.stop)
        source = self.tensor.dtype
        if self.dtype is not source and not source.native and self.dtype is FLOAT32:
            values = source.decode(values)
        return pack(values, self.dtype.bits) if self.dtype.bits < 8 else np.ascontiguousarray(values)


@dataclass(frozen=True)
class Part:
    """A `Part` is bytes at a fixed place, so that parts can be written in any order, and twice."""

    file: str
    """`file` is a path within the exported folder. It is empty if the export is one file."""
    offset: int
    content: bytes | Values

    @property
    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.nbytes


class FormatWriter(ABC):
    """A new writer checks that its format can hold the snapshot, and notes what it will change."""

    name: ClassVar[str]
    suffix: ClassVar[str | None] = None
    marker: ClassVar[str | None] = None
    """`marker` is the file of a folder that is written last, and shows that TensorQL made the folder."""
    kept_columns: ClassVar[tuple[str, ...]] = ()
    holds_metadata: ClassVar[bool] = False
    """`holds_metadata` says whether it writes the plain values, which must be those that `carried_values`
    gives.
    """
    needs_checksums: ClassVar[bool] = False

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.catalog = snapshot.catalog
        self.warnings: list[str] = []
        self.dtypes = [self._written_dtype(row) for row in range(len(self.catalog))]
        widened = [row for row, dtype in enumerate(self.dtypes) if dtype is not self.catalog.dtype(row)]
        if widened:
            types = ", ".join(sorted({f"{self.catalog.dtype(row)} as {self.dtypes[row]}" for row in widened}))
            names = some_of(self.catalog.name[widened].tolist())
            self.warnings.append(f"{self.name} gets {types}, with the same values: {names}")

    @staticmethod
    @abstractmethod
    def holds(dtype: DType, shape: Shape) -> bool: ...

    @abstractmethod
    def parts(self) -> Iterator[Part]: ...

    def closing_parts(self, checksums: list[tuple[int, int]]) -> Iterable[Part]:
        """Return the parts that are written last.

        The others' lengths and CRC-32s are given if `needs_checksums`.
        """
        return ()

    def check(self, draft: str) -> None:  # noqa: B027
        """Raise if the finished draft is not a sound file of the format. It then replaces nothing."""

    def values(self, row: int, file: str, offset: int, span: range | None = None) -> Iterator[Part]:
        """Yield a tensor, or a span of its positions, in pieces that fit in memory."""
        tensor = self.snapshot.tensor(row)
        dtype = self.dtypes[row]
        span = range(tensor.numel) if span is None else span
        step = min(SLAB, _PIECE_BYTES // dtype.itemsize)
        for start in span[::step]:
            content = Values(tensor, start, min(start + step, span.stop), dtype)
            yield Part(file, offset + packed_size(dtype, start - span.start), content)

    def refuse_names(self, names: list[str], reason: str) -> None:
        if names:
            message = (
                f"{self.name} cannot hold a name that {reason}: {some_of([name[:80] for name in names])}"
            )
            raise TensorQLError(message, hints=["rename it in a view, or export to zarr"])

    def _written_dtype(self, row: int) -> DType:
        dtype = self.catalog.dtype(row)
        if self.holds(dtype, self.catalog.shape[row]):
            return dtype
        if dtype.kind in ("int", "float"):
            return FLOAT32 if dtype.kind == "float" else dtype_named(dtype.storage.name)
        hint = "convert it in a view, leave it out with where, or export to zarr"
        message = f"{self.name} has no type for '{self.catalog.label(row)}', which is {dtype}"
        raise TensorQLError(message, hints=[hint])


@dataclass(frozen=True)
class WriteTask(Task[list[tuple[int, int]]]):
    """It makes neither the draft nor a folder, so a late repeat cannot bring back what was cleared."""

    draft: str
    target: str
    parts: tuple[Part, ...]
    checksums: bool
    nbytes: int = 0
    memory: int = TASK_MEMORY

    def run(self) -> list[tuple[int, int]]:
        checksums = []
        for file, parts in groupby(self.parts, lambda part: part.file):
            with os_errors(f"write '{self.target}'"):
                path = os.path.join(self.draft, file) if file else self.draft
                descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT if file else 0), 0o666)
                try:
                    for part in parts:
                        check_cancelled()
                        content = part.content
                        data = (
                            content if isinstance(content, bytes) else content.encoded().view(np.uint8).data
                        )
                        _write(descriptor, memoryview(data), part.offset)
                        if self.checksums:
                            checksums.append((len(data), zlib.crc32(data)))
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        return checksums


def tasks(parts: Iterable[Part], empty: WriteTask) -> Iterator[WriteTask]:
    """Yield copies of `empty` that share the parts out."""
    batch: list[Part] = []
    nbytes = 0
    for part in parts:
        batch.append(part)
        nbytes += part.nbytes
        if nbytes >= TASK_BYTES or len(batch) >= _MAX_PARTS:
            yield replace(empty, parts=tuple(batch), nbytes=nbytes)
            batch = []
            nbytes = 0
    if batch:
        yield replace(empty, parts=tuple(batch), nbytes=nbytes)


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data = data[written:]
        offset = offset + written
