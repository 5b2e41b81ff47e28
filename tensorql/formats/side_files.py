"""Each file that lies beside the tensors in a folder gives plain values, or is named as unread."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import UnreadPart
from tensorql.core.snapshot import Snapshot
from tensorql.formats.foreign import failed_download
from tensorql.formats.plain import PlainValues, digest_of
from tensorql.formats.registry import Candidate
from tensorql.formats.tokenizer_files import tokenizer_file
from tensorql.formats.unread import unread_file
from tensorql.io.region import Region

_LITTER = re.compile(
    r"\.(git.*|DS_Store|_.*|cache|huggingface|ipynb_checkpoints|tensorql)|__MACOSX|__pycache__|Thumbs\.db"
)
_LEFTOVER = re.compile(
    r".*(~|\.(part|partial|incomplete|crdownload|download|tmp|temp|bak|backup|old|orig|swp))|#.*#",
    re.IGNORECASE,
)
_SETTINGS = re.compile(
    r"(.*config.*|trainer_state|model_index|modules|params|metadata|special_tokens_map)\.json", re.IGNORECASE
)
_DIGESTED = re.compile(
    r"(tokenizer|vocab|added_tokens|merges|normalizer|tekken)\.(json|txt)"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|.*\.(tiktoken|jinja)|chat_template\.(json|txt)"
    r"|(readme|licen[sc]e|notice|use_policy)(\.md|\.txt)?"
    r"|(modeling|modular|configuration|tokenization|(\w+_)?processing)_\w+\.py"
    r"|(.*config.*|h?params)\.(ya?ml|toml|ini)",
    re.IGNORECASE,
)
_END_BYTES = 256


def is_litter(name: str) -> bool:
    """Tell whether a file is the bookkeeping of git, a download cache or a desktop, and no part of the
    source.
    """
    return _LITTER.fullmatch(name) is not None


def why_passed_over(name: str, is_folder: bool) -> str | None:
    """Say why an entry is not read, whatever it holds."""
    if not is_folder and _LEFTOVER.fullmatch(name):
        return "it is named like a backup or an unfinished download"
    return "it is hidden" if name.startswith(".") else None


def unused(folder: Candidate) -> list[str]:
    """Return the entries from which nothing has been read."""
    used = folder.ledger.files
    start = len(folder.location.path) + 1
    entered = {path[start:].partition("/")[0] for path in used if path.startswith(f"{folder.location.path}/")}
    return [name for name in folder.entries if name not in entered and not is_litter(name)]


def is_side_file(name: str) -> bool:
    """Tell whether a file is read as plain values."""
    return bool(_SETTINGS.fullmatch(name) or _DIGESTED.fullmatch(name))


def beside(snapshot: Snapshot, others: Snapshot) -> Snapshot:
    """Add the plain values and the unread parts of `others`. A name that is taken gets `@file` after it."""
    taken = snapshot.plain_values
    values = {f"{name}@file" if name in taken else name: value for name, value in others.plain_values.items()}
    return snapshot.with_values(values).with_unread(others.unread)


def side_files(folder: Candidate, names: Iterable[str], reason: str) -> Snapshot:
    """Read configs as values, a tokenizer or a model card as its digest, and name the rest as unread."""
    found = PlainValues()
    for name in names:
        if is_litter(name):
            continue
        location = folder.location.child(name)
        passed_over = why_passed_over(name, folder.entries[name])
        if passed_over or not is_side_file(name) or not location.is_file():
            found.unread[name] = unread_file(passed_over or reason, location)
            continue
        try:
            _read(folder.child(name), name, found)
        except TensorQLError as error:  # The tensors can be compared all the same.
            found.unread[name] = UnreadPart.damaged(error.message)
    return found.onto(Snapshot.of([], []))


def _read(side_file: Candidate, name: str, found: PlainValues) -> None:
    if failure := failed_download(side_file):
        raise failure
    file = Region.whole(side_file.content)
    if _SETTINGS.fullmatch(name):
        found.add_json(side_file.stem, file, name)
        return
    if name.lower().endswith(".json") and not _ends_as_json(file):
        raise TensorQLError("it is cut short")
    found.values[name] = tokenizer_file(name, file) or digest_of(file)


def _ends_as_json(file: Region) -> bool:
    """Check only the end, which shows most damage. A tokenizer is too large to parse at each opening."""
    length = min(file.size, _END_BYTES)
    return file.part(file.size - length, length).head(length).rstrip().endswith((b"}", b"]"))
