"""Polygraphy saves outputs and inputs as JSON. Its base64 is decoded by range, in place."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB
from tensorql.formats import npy
from tensorql.formats.live import is_tensor, tensor_of
from tensorql.formats.plain import snapshot_of_tree
from tensorql.formats.pytorch.reader import saved_tensors
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import beside, side_files, unused
from tensorql.io.limits import blaming, check_size, parse_json
from tensorql.io.region import Region
from tensorql.io.zips import MAGIC as ZIP_MAGIC
from tensorql.io.zips import zip_members

# The start of a .npy file or a zip archive, in base64.
_PAYLOAD = re.compile(rb'(?<!\\)"(?:array|tensor)": ?(?="(?:k05VTVBZ|UEsDB))')
_START = re.compile(
    rb'\s*[\[{].*("outputs": ?\{.*"values": ?[{\[]|"(array|tensor)": ?"(k05VTVBZ|UEsDB))', re.DOTALL
)
_ITERATION_FILE = re.compile(r"[0-9]{10}\.json")
_CLASS_KEY = re.compile("polygraphy_class|__polygraphy_encoded_")
_OVERLAP = 32


@dataclass(frozen=True)
class Base64(Blob):
    text: Region
    size: int
    path: str

    @property
    def slow_to_seek(self) -> bool:
        return self.text.blob.slow_to_seek

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with blaming(self.path):
            for done in range(0, len(buffer), MIB):
                start = offset + done
                stop = offset + min(len(buffer), done + MIB)
                quads = self.text.part(start // 3 * 4, (-(-stop // 3) - start // 3) * 4)
                decoded = base64.b64decode(quads.head(quads.size), validate=True)
                buffer[done : done + stop - start] = decoded[start % 3 :][: stop - start]


def probe(candidate: Candidate) -> bool:
    first = next(filter(_ITERATION_FILE.fullmatch, candidate.entries), None)
    return _START.match(candidate.child(first).head if first else candidate.head) is not None


def open_results(candidate: Candidate) -> Snapshot:
    files = [candidate.child(name) for name in candidate.entries if _ITERATION_FILE.fullmatch(name)]
    runners: dict[str, list[dict[str, Any]]] = {}
    for file in files or [candidate]:
        with blaming(file.location):
            for runner, outputs in _iterations(parse_json(_skeleton(file.content), "it")):
                runners.setdefault(runner, []).append(
                    {name: _decoded(value, file) for name, value in outputs.items()}
                )
    several_steps = any(len(iterations) > 1 for iterations in runners.values())
    parts = []
    for runner, iterations in runners.items():
        for step, outputs in enumerate(iterations):
            tree = {runner: outputs} if len(runners) > 1 else outputs
            coordinates = {"step": step} if several_steps else {}
            parts.append(snapshot_of_tree(tree, "").at(coordinates))
    others = side_files(candidate, unused(candidate), "it is not one of Polygraphy's iterations")
    return beside(npy.warned_of_untyped(Snapshot.concat(parts)), others)


def _skeleton(blob: Blob) -> bytes:
    """Return the JSON with each payload replaced by its offset and length."""
    file = Region.whole(blob)
    skeleton = bytearray()
    # `window` is the file from `start` on; `at` is how much is dealt with.
    window = b""
    start = 0
    at = 0
    payload: int | None = None
    while True:
        if payload is None and (match := _PAYLOAD.search(window, at)):
            skeleton += window[at : match.end()]
            at = match.end() + 1
            payload = start + at
        elif payload is not None and (end := window.find(b'"', at)) >= 0:
            skeleton += f"[{payload},{start + end - payload}]".encode()
            at = end + 1
            payload = None
        elif start + len(window) == file.size:
            if payload is not None:
                raise TensorQLError("it is truncated in the middle of an array")
            return bytes(skeleton + window[at:])
        else:
            settled = max(at, len(window) - _OVERLAP)
            if payload is None:
                skeleton += window[at:settled]
            check_size(len(skeleton), "its JSON, apart from base64 arrays,")
            start = start + settled
            at = 0
            window = file.part(start, file.size - start).head(4 * MIB)


def _iterations(content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(content, list):  # Inputs: a feed dict for each iteration.
        yield from (("", feed) for feed in content)
    elif "lst" in content:
        yield from ((runner, one["outputs"]) for runner, iterations in content["lst"] for one in iterations)
    else:
        yield "", content["outputs"] if "runner_name" in content else content


def _decoded(value: Any, file: Candidate) -> Any:
    """Put a handle in place of each array and number.

    An ONNX sequence is a list, and a ZipMap a list of dicts.
    """
    if isinstance(value, list):
        return tensor_of(value) if is_tensor(value) else [_decoded(item, file) for item in value]
    if not isinstance(value, dict):
        return tensor_of(value) if is_tensor(value) else value
    inside = {key: item for key, item in value.items() if not _CLASS_KEY.match(key)}
    if list(inside) == ["values"]:
        return _decoded(inside["values"], file)
    if "tensor" in inside or "array" in inside:
        return _tensor(inside, file)
    return {key: _decoded(item, file) for key, item in inside.items()}


def _tensor(value: dict[str, Any], file: Candidate) -> Tensor:
    path = file.location.path
    payload = value["tensor"] if "tensor" in value else value["array"]
    if isinstance(payload, str):  # Old versions wrote bytes as latin-1 text.
        data = Region.holding(payload.encode("latin-1"))
    else:
        text = Region.whole(file.content).part(*payload)
        padding = text.part(text.size - 2, 2).head(2).count(b"=")
        data = Region.whole(Base64(text, text.size // 4 * 3 - padding, path))
    if "tensor" in value:
        return saved_tensors(data, path, file.resources)[0].tensor
    if data.head(4).startswith(ZIP_MAGIC):
        data = next(iter(zip_members(data, path, file.resources).values()))
    return npy.npy_tensor(data)


FORMAT = Format(
    "polygraphy",
    "outputs or inputs saved by Polygraphy: a JSON file, or a folder with one for each iteration",
    probe,
    open_results,
    cacheable=True,
)
