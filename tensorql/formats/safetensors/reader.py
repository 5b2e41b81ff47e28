"""This reads safetensors files. The header becomes columns, with no object per tensor."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from tensorql.core.catalog import NULL, Catalog, objects
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Extents, Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.packed import tensor_in
from tensorql.formats.plain import PlainValues
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import check_count, check_present, check_size, parse_json
from tensorql.io.region import Region

METADATA = "__metadata__"
ORDER_KEY = "tensorql.seq"
"""Under this key, the metadata has a JSON list of the names in execution order."""
SLICES_KEY = "DCP_SHARDING_INFO"
"""Under this key, the metadata has JSON that says where in a whole tensor each of the file's slices lies."""

TYPES = {
    code: dtype_named(name)
    for code, name in {
        **{code: code for code in "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64".split()},  # noqa: SIM905
        "F4": "float4_e2m1fn",
        "F6_E2M3": "packed_float6_e2m3",
        "F6_E3M2": "packed_float6_e3m2",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E8M0": "float8_e8m0fnu",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
    }.items()
}

# An entry as the official writer spells it, with the comma that follows.
_COMPACT_ENTRY = re.compile(
    r'"([^"\\\x00-\x1f]*+)":\{("dtype":"\w++","shape":\[[0-9,]*+\]),'
    r'"data_offsets":\[([0-9]{1,18}+,[0-9]{1,18}+)\]\},'
)
_FILE_START = re.compile(rb'.{5}\0\0\0\s*\{\s*(["}]|$)', re.DOTALL)
_METADATA_START = f'{{"{METADATA}":'


@dataclass(frozen=True)
class _Header:
    names: list[str]
    layouts: list[dict[str, Any]]
    """`layouts` holds the distinct pairs of dtype and shape, which are few."""
    layout: Array
    offsets: Array
    metadata: object


def is_safetensors(head: bytes) -> bool:
    # The count of tensors in a GGUF file can look like the start of JSON.
    return _FILE_START.match(head) is not None and not head.startswith(b"GGUF")


def open_file(candidate: Candidate) -> Snapshot:
    snapshot, metadata = read_header(Region.whole(candidate.content), candidate.head)
    order = metadata.pop(ORDER_KEY, None)
    found = PlainValues()
    found.add("metadata", metadata)
    snapshot = found.onto(snapshot)
    if SLICES_KEY in metadata and candidate.location.name.startswith("shard-"):
        snapshot = snapshot.warning(
            f"'{candidate.location}' holds one rank's slices; its folder gives whole tensors"
        )
    return snapshot if order is None else with_order(snapshot, order, candidate)


def read_header(file: Region, head: bytes | None = None) -> tuple[Snapshot, dict[Any, Any]]:
    """Return the tensors and the metadata. `head` is the start of the file."""
    blob = file.blob
    length = int.from_bytes((head or file.head(8))[:8], "little")
    check_size(length, "its header")
    try:
        text = blob.read(file.part(8, length).offset, length).decode().strip(" \t\r\n")
    except UnicodeDecodeError:
        raise TensorQLError("its header is not UTF-8 text") from None
    header = _compact_header(text) or _any_header(text)
    del text
    check_count(len(header.names))

    codes = [layout["dtype"] for layout in header.layouts]
    unknown = [None if code in TYPES else code for code in codes]
    layouts = Catalog.build(
        codes,
        [TYPES.get(code, dtype_named("unknown")) for code in codes],
        [tuple(layout["shape"]) for layout in header.layouts],
        storage=unknown,
        problem=[None if code is None else f"its type, {code}, is not supported" for code in unknown],
    )
    rows = layouts.take(header.layout)
    catalog = Catalog(objects(header.names), rows.dtype_code, rows.shape, rows.numel, rows.optional)
    bits = catalog.by_dtype(lambda dtype: dtype.bits)
    _check_offsets(catalog, bits, header.offsets, 8 + length, file.size)
    starts = header.offsets[:, 0] + file.offset + 8 + length

    def tensor(row: int) -> Tensor:
        if not catalog.readable[row]:
            return Undecodable(catalog.dtype(row), catalog.shape[row], catalog.optional["problem"][row])
        return tensor_in(blob, int(starts[row]), catalog.dtype(row), catalog.shape[row])

    plain = (bits >= 8) & catalog.readable if "problem" in catalog.optional else bits >= 8
    extents = Extents([blob], np.where(plain, 0, NULL), starts, np.full(len(catalog), NULL))
    metadata = header.metadata if isinstance(header.metadata, dict | None) else {"value": header.metadata}
    return Snapshot(catalog, tensor, extents), metadata or {}


def with_order(snapshot: Snapshot, order: str | bytes, candidate: Candidate) -> Snapshot:
    """Add the execution order that export recorded, unless the file has gained tensors since."""
    try:
        position = {name: at for at, name in enumerate(json.loads(order))}
        return snapshot.with_columns(seq=np.array([position[name] for name in snapshot.catalog.name]))
    except (ValueError, TypeError, KeyError, RecursionError):
        where = candidate.location
        return snapshot.warning(f"the execution order in '{where}' does not fit its tensors and is ignored")


def _compact_header(text: str) -> _Header | None:
    """Parse a header in the library's own spelling, or return None.

    This is several times faster than a JSON parser, and takes a third of the memory.
    """
    metadata = None
    start = 1
    if text.startswith(_METADATA_START):
        try:
            metadata, end = json.JSONDecoder().raw_decode(text, len(_METADATA_START))
        except (ValueError, RecursionError):
            return None
        if text[end : end + 1] != ",":
            return None
        start = end + 1
    if text[:1] + text[-1:] != "{}":
        return None
    pieces = _COMPACT_ENTRY.split(text[start:-1] + ",")
    names = pieces[1::4]
    if any(pieces[::4]) or METADATA in names:
        return None
    distinct, layout = _numbered(pieces[2::4])
    offsets = np.fromstring(",".join(pieces[3::4]), np.int64, sep=",").reshape(-1, 2)
    layouts = parse_json("[{" + "},{".join(distinct) + "}]", "its header")
    return _Header(names, layouts, layout, offsets, metadata)


def _any_header(text: str) -> _Header:
    entries = parse_json(text, "its header")
    metadata = entries.pop(METADATA, None)
    keys = []
    offsets = []
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if all(
                type(number) is int and 0 <= number < 1 << 62 for number in (*shape, begin, end)
            ):
                keys.append((code, tuple(shape)))
                offsets.append((begin, end))
            case _:
                raise TensorQLError(f"the entry for '{name}' needs a valid dtype, shape and data_offsets")
    distinct, layout = _numbered(keys)
    layouts = [{"dtype": code, "shape": shape} for code, shape in distinct]
    return _Header(list(entries), layouts, layout, np.array(offsets, np.int64).reshape(-1, 2), metadata)


def _numbered(items: list[Any]) -> tuple[list[Any], Array]:
    """Return the distinct items, and the position of each item among them."""
    numbers = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))


def _check_offsets(catalog: Catalog, bits: Array, offsets: Array, data_start: int, file_size: int) -> None:
    begins, ends = offsets.T
    needed = catalog.numel * bits
    wrong = (needed % 8 != 0) | (ends - begins != needed // 8)
    if "problem" in catalog.optional:
        wrong = np.where(catalog.readable, wrong, ends < begins)
    if wrong.any():
        row = int(wrong.argmax())
        described = f"{catalog.dtype(row)} {list(catalog.shape[row])}"
        raise TensorQLError(
            f"'{catalog.name[row]}' has {ends[row] - begins[row]:,} bytes, which does not fit {described}"
        )
    order = np.lexsort([ends, begins])
    edges = np.concatenate([[0], ends[order]])
    if (misplaced := begins[order] != edges[:-1]).any():
        name = catalog.name[order[misplaced.argmax()]]
        raise TensorQLError(f"the bytes of '{name}' overlap another tensor's, or follow a gap")
    check_present(data_start + int(edges[-1]), file_size)
    if surplus := file_size - data_start - int(edges[-1]):
        raise TensorQLError(f"it has {surplus:,} bytes after its last tensor")


FORMAT = Format(
    "safetensors",
    "a safetensors file, of any dtype",
    lambda candidate: is_safetensors(candidate.head),
    open_file,
    suffixes=(".safetensors",),
    cacheable=True,
)
