"""The files that lie beside the tensors in a folder. Each gives plain values, or is named as unread."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import MIB
from tensorql.formats.plain import PlainValues, digest_of
from tensorql.formats.registry import Candidate
from tensorql.io.limits import check_size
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
_TEXT = re.compile(
    r"(tokenizer|vocab|added_tokens|merges|normalizer|chat_template)\.(json|txt|jinja)"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(readme|licen[sc]e|notice|use_policy)(\.md|\.txt)?"
    r"|(modeling|configuration|tokenization)_\w+\.py",
    re.IGNORECASE,
)
_MAX_TEXT_BYTES = 64 * MIB


def is_litter(name: str) -> bool:
    """Whether it is the bookkeeping of git, a download cache or a desktop, and no part of the source."""
    return _LITTER.fullmatch(name) is not None


def why_passed_over(name: str, is_folder: bool) -> str | None:
    """Why an entry is not read, whatever it holds."""
    if not is_folder and _LEFTOVER.fullmatch(name):
        return "it is named like a backup or an unfinished download"
    return "it is hidden" if name.startswith(".") else None


def unused(folder: Candidate) -> list[str]:
    """The entries from which nothing has been read."""
    used, start = folder.ledger.files, len(folder.location.path) + 1
    entered = {path[start:].partition("/")[0] for path in used if path.startswith(f"{folder.location.path}/")}
    return [name for name in folder.entries if name not in entered and not is_litter(name)]


def holds_only_side_files(folder: Candidate) -> bool:
    return all(
        is_litter(name) or _SETTINGS.fullmatch(name) or _TEXT.fullmatch(name) for name in folder.entries
    )


def beside(snapshot: Snapshot, others: Snapshot) -> Snapshot:
    """With the plain values and the unread parts of `others`. A name that is taken gets `@file` after it."""
    taken = snapshot.plain_values
    values = {f"{name}@file" if name in taken else name: value for name, value in others.plain_values.items()}
    return snapshot.with_values(values).with_unread(others.unread)


def side_files(folder: Candidate, names: Iterable[str], reason: str) -> Snapshot:
    """Settings as values, a tokenizer or a model card as its digest, and the rest as unread for `reason`."""
    found = PlainValues()
    for name in names:
        if is_litter(name):
            continue
        known, location = _SETTINGS.fullmatch(name) or _TEXT.fullmatch(name), folder.location.child(name)
        passed_over = why_passed_over(name, folder.entries[name])
        if passed_over or not known or not location.is_file():
            found.unread[name] = passed_over or reason
            continue
        try:
            file = Region.whole(folder.file(location))
            if _SETTINGS.fullmatch(name):
                found.add_json(location.stem, file, name)
            else:
                check_size(file.size, "it", _MAX_TEXT_BYTES)
                found.add(name, digest_of(file))
        except TensorQLError as error:  # The tensors can be compared all the same.
            found.unread[name] = error.message
    return found.onto(Snapshot.of([], []))
