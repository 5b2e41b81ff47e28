"""This writes a zarr v3 group with one uncompressed N-d array for each tensor."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import count, takewhile
from math import prod

from tensorql.core.boxes import Shape, flat_range, grid_shape, tile_shape, tiles
from tensorql.core.dtypes import UNKNOWN, DType, dtype_named
from tensorql.core.parts import PlainValue
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import MIB
from tensorql.formats.export.carried import metadata_of
from tensorql.formats.export.writer import FormatWriter, Part
from tensorql.formats.zarr.reader import EXPORT_KEY, V3

_CHUNK_BYTES = 16 * MIB
_UNSAFE = re.compile(r"[/\\:\x00-\x1f\ud800-\udfff]|^\.|^__")


class ZarrWriter(FormatWriter):
    name = "zarr"
    suffix = ".zarr"
    marker = V3
    kept_columns = ("seq",)
    holds_metadata = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        # Types that zarr lacks are kept as their storage type, and named in an attribute.
        self.dtypes = [dtype_named(dtype.storage.name) for dtype in self.dtypes]
        self._folders = list(self._folder_names())
        # An attribute is read back under its array's folder, so that must be the tensor's name.
        arrays = {name for name, folder in zip(self.catalog.name, self._folders) if name == folder}
        self._attributes = _by_node(_with_lists(metadata_of(snapshot.plain_values)), arrays)

    @staticmethod
    def holds(dtype: DType, shape: Shape) -> bool:
        return dtype is not UNKNOWN

    def _folder_names(self) -> Iterator[str]:
        taken = {V3}
        for row, name in enumerate(self.catalog.name):
            folder = _UNSAFE.sub("_", name).encode()[:200].decode(errors="ignore") or "_"
            while folder.casefold() in taken:  # Some file systems ignore case.
                folder += f"~{row}"
            taken.add(folder.casefold())
            yield folder

    def parts(self) -> Iterator[Part]:
        for row, folder in enumerate(self._folders):
            shape = self.catalog.shape[row]
            dtype = self.dtypes[row]
            chunk = _chunk_shape(shape, dtype)
            yield Part(f"{folder}/{V3}", 0, self._metadata(row, chunk))
            for box in tiles(shape, chunk):
                file = f"{folder}/" + ".".join(["c", *(str(part.start // n) for part, n in zip(box, chunk))])
                span = range(*flat_range(box, shape) or ())
                yield from self.values(row, file, 0, span)
                if len(span) < prod(chunk):  # The last chunk is stored at full size; the gap reads as zeros.
                    yield Part(file, prod(chunk) * dtype.itemsize - 1, b"\0")

    def closing_parts(self, checksums: list[tuple[int, int]]) -> Iterator[Part]:
        yield Part(V3, 0, _node("group", {"arrays": len(self.catalog)}, self._attributes.get(None, {})))

    def _metadata(self, row: int, chunk: Shape) -> bytes:
        dtype = self.dtypes[row]
        order = {"seq": row} if self.catalog.ordered else {}
        return _node(
            "array",
            {"name": self.catalog.name[row], "dtype": self.catalog.dtype(row).name, **order},
            self._attributes.get(self.catalog.name[row], {}),
            shape=self.catalog.shape[row],
            data_type=dtype.name,
            chunk_grid={"name": "regular", "configuration": {"chunk_shape": chunk}},
            chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
            fill_value={"bool": False, "complex": [0, 0]}.get(dtype.kind, 0),
            codecs=[{"name": "bytes", "configuration": {"endian": "little"}}],
        )


def _chunk_shape(shape: Shape, dtype: DType) -> Shape:
    """Choose chunks that are contiguous in C order, and of even sizes, so that little is padding."""
    padded = tuple(max(size, 1) for size in shape)
    return grid_shape(padded, grid_shape(padded, tile_shape(padded, _CHUNK_BYTES // dtype.itemsize)))


def _with_lists(metadata: Mapping[str, PlainValue]) -> dict[str, object]:
    """Keys such as `sizes.0` and `sizes.1` become the list that they were read from."""
    joined: dict[str, object] = dict(metadata)
    for stem in (key.removesuffix(".0") for key in metadata if key.endswith(".0")):
        if stem not in metadata and stem != EXPORT_KEY:
            keys = takewhile(metadata.__contains__, (f"{stem}.{at}" for at in count()))
            joined[stem] = [joined.pop(key) for key in keys]
    return joined


def _by_node(
    attributes: Mapping[str, object], arrays: Collection[str]
) -> dict[str | None, dict[str, object]]:
    """A key such as `w.unit` belongs to the array `w`. The others belong to the group, which is None."""
    nodes: dict[str | None, dict[str, object]] = {}
    for key, value in attributes.items():
        array, _, own_key = key.rpartition(".")
        if array in arrays and own_key != EXPORT_KEY:
            nodes.setdefault(array, {})[own_key] = value
        else:
            nodes.setdefault(None, {})[key] = value
    return nodes


def _node(node_type: str, ours: dict[str, object], others: Mapping[str, object], **fields: object) -> bytes:
    attributes = {EXPORT_KEY: ours, **others}  # Ours comes first, where a later export looks for it.
    metadata = {"zarr_format": 3, "node_type": node_type, **fields, "attributes": attributes}
    return json.dumps(metadata).encode()
