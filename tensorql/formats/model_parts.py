"""Besides its main weights, a model folder may hold adapters, heads, an optimiser's state and configs."""

from __future__ import annotations

import re
from dataclasses import replace

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import UnreadPart
from tensorql.core.snapshot import Snapshot
from tensorql.formats import folder as any_folder
from tensorql.formats.folder import check_depth, placed
from tensorql.formats.registry import Candidate
from tensorql.formats.side_files import is_litter, is_side_file, side_files, unused, why_passed_over
from tensorql.formats.source import format_of, joined, open_candidate
from tensorql.formats.unread import unread_file

_OTHER_FORM = re.compile(
    r".*\.(onnx|gguf|h5|keras|msgpack|ot|tflite|pt2|pte)([._].*)?"
    r"|((diffusion_)?pytorch_|openvino_)?model(-[0-9]+-of-[0-9]+)?\..*"
    r"|consolidated[-.].*",
    re.IGNORECASE,
)
"""These files hold the main weights once more: for another library, in another type, or left from a save."""
_OTHER_COPY = re.compile(r"checkpoint-[0-9]+|original")
"""These subfolders hold the whole model once more."""
_UNKNOWN = "it is not in a format that TensorQL reads"


def other_parts(folder: Candidate, why_not_read: str, depth: int = 0) -> Snapshot:
    """Return all that is not read yet in the folder, each part with its file's or folder's name in front.

    Other forms of the model itself are unread, for the reason given.
    """
    check_depth(depth)
    parts: dict[str, Snapshot] = {}
    others = []
    stems_read = {path.rpartition("/")[2].partition(".")[0] for path in _files_read(folder)}
    # Of two forms of one part, safetensors is the one that loaders prefer.
    for name in sorted(unused(folder), key=lambda name: not name.endswith(".safetensors")):
        is_folder = folder.entries[name]
        stem = name.partition(".")[0]
        if why_passed_over(name, is_folder) or is_side_file(name):
            others.append(name)
        elif is_folder:
            parts[name] = _subfolder(folder, name, why_not_read, depth)
        elif _OTHER_FORM.fullmatch(name) or (stem in stems_read and name.endswith(".bin")):
            parts[name] = _unread(folder, name, why_not_read, depth)
        elif (part := _file(folder, name)) is not None:
            parts[name] = part
            stems_read.add(stem)
        else:
            others.append(name)
    parts["."] = side_files(folder, sorted(others), _UNKNOWN)
    snapshot = joined(parts)
    return replace(snapshot, unread=dict(sorted(snapshot.unread.items())))


def _files_read(folder: Candidate) -> list[str]:
    paths = (folder.location.child(name).path for name in folder.entries)
    return [path for path in paths if path in folder.ledger.files]


def _file(folder: Candidate, name: str) -> Snapshot | None:
    """Open a file, or return None if it is in no format.

    A damaged part does not keep the rest from being compared.
    """
    try:
        entry = folder.child(name)
        found = format_of(entry)
        if found is None:
            return None
        part = open_candidate(entry, found)
    except TensorQLError as error:
        return _damaged(name, error)
    if not len(part.catalog):
        part = replace(part, warnings=())  # A scheduler's state is all plain values, as it should be.
    is_bare_array = part.catalog.name.tolist() == [entry.stem] and not part.plain_values
    return placed(part, () if is_bare_array else (entry.stem,), (name,))


def _subfolder(folder: Candidate, name: str, why_not_read: str, depth: int) -> Snapshot:
    inner = folder.child(name)
    found = format_of(inner)
    is_plain_folder = found is any_folder.FORMAT
    holds_other_form = is_plain_folder and any(map(_OTHER_FORM.fullmatch, inner.entries))
    if holds_other_form or _OTHER_COPY.fullmatch(name):
        return _unread(folder, name, why_not_read, depth)
    if is_plain_folder:
        return placed(other_parts(inner, why_not_read, depth + 1), (name,), (name,))
    try:
        return placed(open_candidate(inner, found), (name,), (name,))
    except TensorQLError as error:
        return _damaged(name, error)


def _unread(folder: Candidate, name: str, reason: str, depth: int) -> Snapshot:
    """Name a file, or each file of a subfolder, as unread."""
    check_depth(depth)
    if not folder.entries[name]:
        return Snapshot.of([], []).with_unread({name: unread_file(reason, folder.location.child(name))})
    inner = folder.child(name)
    parts = {
        entry: _unread(inner, entry, reason, depth + 1) for entry in inner.entries if not is_litter(entry)
    }
    return placed(joined(parts), (), (name,))


def _damaged(name: str, error: TensorQLError) -> Snapshot:
    return Snapshot.of([], []).with_unread({name: UnreadPart.damaged(error.message)})
