"""This reads the archives of `torch.export.save`, in each layout that its releases have used."""

from __future__ import annotations

import json
import re
from functools import partial
from math import prod
from typing import Any

from tensorql.core.dtypes import UNKNOWN, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.parts import UnreadPart
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.nested import dotted
from tensorql.formats.plain import PlainValues, digest_of
from tensorql.formats.pytorch import reader as pytorch
from tensorql.formats.pytorch.tensors import strided_tensor
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.source import joined
from tensorql.formats.unread import unread_bytes
from tensorql.io.limits import checked_shape, parse_json
from tensorql.io.region import Region
from tensorql.io.zips import has_member, zip_members

_MARKER = re.compile(r"([^/]+/)?(archive_format|serialized_exported_program\.json)")
_TABLE = re.compile(r"data/(?P<part>weights|constants)/(?P<model>[^/]+)_(?P=part)_config\.json")
_SAVED = re.compile(
    r"data/(weights|constants)/(?P<model>[^/]+)\.pt|serialized_(state_dict|constants)\.(pt|json)"
)
_BOOKKEEPING = re.compile(r"archive_(format|version)|byteorder|version|\.data/.*")
_GRAPH = re.compile(r"models/.*\.json|serialized_exported_program.*")
_EXAMPLES = re.compile(r"data/sample_inputs/.*|serialized_example_inputs.*")
_PROVENANCE = ("metadata", "torch_version")
"""These keys of a graph hold stack traces and the like."""
# By the numbers of `ScalarType` in torch's export schema.
_TYPES = dict(enumerate("u8 i8 i16 i32 i64 f16 f32 f64 unknown c64 c128 bool bf16".split(), 1))  # noqa: SIM905
_TYPES |= {28: "u16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz"}
_TYPES |= {33: "float8_e8m0fnu", 34: "u32", 35: "u64"}


def probe(candidate: Candidate) -> bool:
    if candidate.blob is None:
        return False
    return has_member(
        Region.whole(candidate.blob), candidate.head, lambda name: bool(_MARKER.fullmatch(name))
    )


def open_file(candidate: Candidate) -> Snapshot:
    path = candidate.location.path
    resources = candidate.resources
    listed = zip_members(Region.whole(candidate.content), path, resources)
    root = next(match[1] or "" for match in map(_MARKER.fullmatch, listed) if match)
    members = {name.removeprefix(root): member for name, member in listed.items()}
    big_endian = "byteorder" in members and members["byteorder"].head(3) == b"big"
    matches = [match for name in members if (match := _TABLE.fullmatch(name) or _SAVED.fullmatch(name))]
    several = len({match["model"] for match in matches}) > 1
    parts = {}
    used = {match[0] for match in matches}
    for match in matches:
        name = match[0]
        model = match["model"] if several else None
        if match.re is _SAVED:
            if members[name].size:
                parts[name] = pytorch.parse(members[name], path, resources).snapshot(model, candidate.stem)
            continue
        keys = []
        tensors = []
        kinds = []
        for key, entry in parse_json(members[name].read(name), name)["config"].items():
            used.add(place := f"data/{match['part']}/{entry['path_name']}")
            if place not in members:
                raise TensorQLError(f"its member '{place}' is missing")
            full_name = str(dotted(model, key))
            if not entry["use_pickle"]:
                keys.append(full_name)
                tensors.append(_tensor(entry["tensor_meta"], members[place], big_endian))
                if match["part"] == "constants":
                    kinds.append("constant")
                else:
                    kinds.append("param" if entry["is_param"] else "buffer")
            elif entry["tensor_meta"] is not None:
                parts[place] = pytorch.parse(members[place], path, resources).snapshot(full_name, key)
            else:
                used.remove(place)  # An object of a custom class.
        parts[name] = Snapshot.of(keys, tensors, kind=kinds)
    found = PlainValues()
    for name in members:
        if name.startswith("extra/") and members[name].size <= 1 << 20:
            found.add(f"metadata.{name.removeprefix('extra/')}", members[name].read(name))
        elif name not in used and members[name].size and not _BOOKKEEPING.fullmatch(name):
            found.unread[name] = _unread(name, members[name])
    return found.onto(joined(parts))


def _unread(name: str, member: Region) -> str:
    if _EXAMPLES.fullmatch(name):
        return "it holds example inputs, not weights"
    if _GRAPH.fullmatch(name):
        return UnreadPart(
            "it is the program's graph, which is compared only as a whole", partial(_digest, member)
        )
    return unread_bytes("it is neither a weight nor a constant", member)


def _digest(graph: Region) -> str:
    def without_provenance(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_provenance(item) for key, item in value.items() if key not in _PROVENANCE}
        return list(map(without_provenance, value)) if isinstance(value, list) else value

    kept = without_provenance(parse_json(graph.read("its graph"), "its graph"))
    return digest_of(Region.holding(json.dumps(kept, sort_keys=True).encode()))


def _tensor(described: dict[str, Any], data: Region, big_endian: bool) -> Tensor:
    shape, strides, (start,) = (
        checked_shape([number["as_int"] for number in numbers])
        for numbers in (described["sizes"], described["strides"], [described["storage_offset"]])
    )
    if (dtype := dtype_named(_TYPES.get(described["dtype"], "unknown"))) is UNKNOWN:
        return Undecodable(dtype, shape, f"its type, number {described['dtype']}, is not supported")
    if prod(shape) and not data.size:
        return Undecodable(dtype, shape, "it was exported from a fake or meta tensor, with no values")
    return strided_tensor(dtype, shape, strides, data, start, big_endian)


FORMAT = Format(
    "torch-export",
    "the weights and constants of a torch.export archive (.pt2)",
    probe,
    open_file,
    cacheable=True,
)
