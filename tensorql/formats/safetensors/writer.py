"""This writes one safetensors file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from math import prod

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.formats.export.carried import metadata_of
from tensorql.formats.export.writer import FormatWriter, Part
from tensorql.formats.packed import packed_size
from tensorql.formats.safetensors.reader import METADATA, ORDER_KEY, TYPES
from tensorql.io.limits import check_size

_CODES = {dtype: code for code, dtype in TYPES.items()}


class SafetensorsWriter(FormatWriter):
    name = "safetensors"
    suffix = ".safetensors"
    kept_columns = ("seq",)
    holds_metadata = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        names = self.catalog.name.tolist()
        self.refuse_names([name for name in names if name == METADATA], "it keeps for itself")
        self.refuse_names([name for name in names if not is_unicode(name)], "is not valid Unicode")
        metadata = {"format": "pt"}  # transformers refuses a file that names no format.
        for key, value in metadata_of(snapshot.plain_values).items():
            metadata[key] = value if isinstance(value, str) else _compact(value)
        if self.catalog.ordered:
            metadata[ORDER_KEY] = _compact(names)
        entries: dict[str, object] = {METADATA: metadata}
        self._offsets: dict[int, int] = {}
        end = 0
        for row in sorted(range(len(names)), key=lambda row: -self.dtypes[row].bits):  # Keeps all aligned.
            dtype = self.dtypes[row]
            self._offsets[row] = end
            offsets = end, (end := end + packed_size(dtype, int(self.catalog.numel[row])))
            entries[names[row]] = {
                "dtype": _CODES[dtype],
                "shape": self.catalog.shape[row],
                "data_offsets": offsets,
            }
        text = _compact(entries).encode()
        text += b" " * (-len(text) % 8)
        check_size(len(text), "the safetensors header")
        self._header = len(text).to_bytes(8, "little") + text

    @staticmethod
    def holds(dtype: DType, shape: Shape) -> bool:
        # torch pairs float4 values along the last axis, and its loader refuses a file where it cannot.
        packed = prod(shape[-1:] if dtype.bits == 4 else shape)
        return dtype in _CODES and packed * dtype.bits % 8 == 0

    def parts(self) -> Iterator[Part]:
        yield Part("", 0, self._header)
        for row, offset in self._offsets.items():
            yield from self.values(row, "", len(self._header) + offset)

    def check(self, draft: str) -> None:
        """Have the format's own library open the file, which checks the header against the file's size.

        The library cannot do the writing, since it takes every tensor whole.
        """
        from safetensors import SafetensorError, safe_open

        try:
            # The library maps the file, which a limit on the address space or the file system may forbid.
            with suppress(MemoryError, OSError), safe_open(draft, "numpy"):
                pass
        except SafetensorError as error:
            raise TensorQLError(f"the safetensors library refuses the exported file: {error}") from None


def is_unicode(name: str) -> bool:
    """Return False for a name made from a file name that was not UTF-8."""
    return name.isascii() or name.encode(errors="ignore").decode() == name


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
