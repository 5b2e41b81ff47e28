"""Some files are sound, but in formats that are not read. They must not be called damaged."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice

from tensorql.core.errors import TensorQLError
from tensorql.formats.protobuf import Wire
from tensorql.formats.registry import Candidate
from tensorql.io.region import Region

_STARTS = {
    rb"\x1f\x8b": "it is a gzip archive; unpack it first",
    rb"\x28\xb5\x2f\xfd": "it is a zstd archive; unpack it first",
    rb"\xfd7zXZ": "it is an xz archive; unpack it first",
    rb"BZh[1-9]1AY": "it is a bzip2 archive; unpack it first",
    rb"7z\xbc\xaf\x27\x1c": "it is a 7z archive; unpack it first",
    rb".{257}ustar": "it is a tar archive, as a .nemo file is; unpack it first",
    rb"PK\x03\x04": "it is a zip archive with no arrays, PyTorch checkpoint or Keras weights in it",
    rb"\x80([\x04\x05]\x95|[\x02\x03][c}\]])": (
        "it is a plain pickle; save the tensors with torch.save or safetensors"
    ),
    rb".{4}TFL3": "it is a TensorFlow Lite model, which is not supported",
    rb".{4}ET[0-9]{2}": "it is an ExecuTorch program, which is not supported",
    rb".{4}ORTM": "it is an ONNX Runtime .ort model, which is not supported",
    rb"lmgg|fmgg|tjgg|algg": "it is in a GGML format from before GGUF, which is not supported",
    rb"[\xd8-\xda]\x5e\x3a\x7f": "it is an encrypted MindSpore file; save it without enc_key",
    rb"MATLAB 5\.0": "it is a MATLAB file from before version 7.3, which is not supported",
    rb"CDF[\x01\x02\x05]": "it is a classic netCDF file, which is not supported",
    rb"PAR1|ARROW1": "it is a Parquet or Arrow table, which is not supported",
}
_TABLE_END = bytes.fromhex("57fb808b247547db")
_MAX_FIELDS = 100_000
_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGE = (b"<!doctype html", b"<html")


def failed_download(candidate: Candidate) -> TensorQLError | None:
    """Return the error for a file that only stands in for the one that was meant."""
    if candidate.head.startswith(_LFS_POINTER):
        return TensorQLError("it is a Git LFS pointer, not the file itself", hints=["run: git lfs pull"])
    may_be_a_page = candidate.location.name.lower().endswith((".html", ".htm", ".md"))
    if candidate.head.lstrip().lower().startswith(_WEB_PAGE) and not may_be_a_page:
        return TensorQLError("it is a web page, so the download probably failed")
    return None


def foreign_format(candidate: Candidate) -> str | None:
    """Say what a file is, and what to do about it."""
    if not candidate.head:
        return None
    for start, reason in _STARTS.items():
        if re.match(start, candidate.head, re.DOTALL):
            return reason
    file = Region.whole(candidate.content)
    name = candidate.location.name.lower()
    if name.endswith(".index") and file.size > 8 and file.part(file.size - 8, 8).head(8) == _TABLE_END:
        return "it is a TensorFlow checkpoint, which is not supported"
    if name.endswith((".pb", ".mindir")):
        with suppress(TensorQLError):
            if all(field.number for field in islice(Wire(file).fields(), _MAX_FIELDS)):
                return "it is a protocol buffer, such as a TensorFlow graph, but no ONNX model or tensor"
    return None
