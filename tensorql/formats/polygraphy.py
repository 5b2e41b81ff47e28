"""The JSON that Polygraphy saves outputs and inputs in. Its base64 is decoded by range, in place."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB
from tensorql.formats import npy
from tensorql.formats.pytorch import saved_tensors
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import blaming, check_size, parse_json
from tensorql.io.region import Region
from tensorql.io.zips import MAGIC as ZIP_MAGIC
from tensorql.io.zips import zip_members

# The start of a .npy file or a zip archive, in base64.
_PAYLOAD = re.compile(rb'(?<!\\)"(?:array|tensor)": ?(?="(?:k05VTVBZ|UEsDB))')
_START = re.compile(
    rb'\s*[\[{].*("outputs": ?\{.*"values": ?\{|"(array|tensor)": ?"(k05VTVBZ|UEsDB))', re.DOTALL
)
_ITERATION_FILE = re.compile(r"[0-9]{10}\.json")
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
                start, stop = offset + done, offset + min(len(buffer), done + MIB)
                quads = self.text.part(start // 3 * 4, (-(-stop // 3) - start // 3) * 4)
                decoded = base64.b64decode(quads.head(quads.size), validate=True)
                buffer[done : done + stop - start] = decoded[start % 3 :][: stop - start]


def probe(candidate: Candidate) -> bool:
    first = next(filter(_ITERATION_FILE.fullmatch, candidate.entries), None)
    return _START.match(candidate.child(first).head if first else candidate.head) is not None


def open_results(candidate: Candidate) -> Snapshot:
    files = [candidate.child(name) for name in candidate.entries if _ITERATION_FILE.fullmatch(name)]
    runners: dict[str, list[dict[str, Tensor]]] = {}
    for file in files or [candidate]:
        with blaming(file.location):
            for runner, outputs in _iterations(parse_json(_skeleton(file.content), "it")):
                tensors = {name: _tensor(value, file) for name, value in outputs.items()}
                runners.setdefault(runner, []).append(tensors)
    rows = [
        (f"{runner}.{name}" if len(runners) > 1 else name, tensor, step)
        for runner, iterations in runners.items()
        for step, tensors in enumerate(iterations)
        for name, tensor in tensors.items()
    ]
    steps = [step for _, _, step in rows]
    snapshot = npy.snapshot_of_arrays([name for name, _, _ in rows], [tensor for _, tensor, _ in rows])
    return snapshot.with_columns(step=steps if any(steps) else None)


def _skeleton(blob: Blob) -> bytes:
    """The JSON with each payload replaced by its offset and length."""
    file, skeleton = Region.whole(blob), bytearray()
    window, start, at = b"", 0, 0  # `window` is the file from `start` on; `at` is how much is dealt with.
    payload: int | None = None
    while True:
        if payload is None and (match := _PAYLOAD.search(window, at)):
            skeleton += window[at : match.end()]
            at = match.end() + 1
            payload = start + at
        elif payload is not None and (end := window.find(b'"', at)) >= 0:
            skeleton += f"[{payload},{start + end - payload}]".encode()
            at, payload = end + 1, None
        elif start + len(window) == file.size:
            if payload is not None:
                raise TensorQLError("it is truncated in the middle of an array")
            return bytes(skeleton + window[at:])
        else:
            settled = max(at, len(window) - _OVERLAP)
            if payload is None:
                skeleton += window[at:settled]
            check_size(len(skeleton), "its JSON, apart from base64 arrays,")
            start, at = start + settled, 0
            window = file.part(start, file.size - start).head(4 * MIB)


def _iterations(content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(content, list):  # Inputs: a feed dict for each iteration.
        yield from (("", feed) for feed in content)
    elif "lst" in content:
        yield from ((runner, one["outputs"]) for runner, iterations in content["lst"] for one in iterations)
    else:
        yield "", content["outputs"] if "runner_name" in content else content


def _tensor(value: dict[str, Any], file: Candidate) -> Tensor:
    value, path = value.get("values", value), file.location.path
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
