"""The place where an export is built, so that it appears whole or not at all."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tensorql.core.errors import TensorQLError, os_errors
from tensorql.io.atomic import draft_path, sync

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_target(target: str, marker: str | None, inputs: Iterable[str]) -> None:
    """Refuse a real path whose replacement would lose an input, or anything but an earlier export."""
    exists = os.path.lexists(target)
    # If nothing is there yet, only a folder that is read whole can be harmed.
    for path in inputs if exists else filter(os.path.isdir, inputs):
        real = os.path.realpath(path)
        same = exists and os.path.exists(real) and os.path.samefile(real, target)
        if same or _within(real, target) or _within(path, target) or _within(target, real):
            raise TensorQLError(f"exporting to '{target}' would change '{path}', which must stay as it is")
    if not exists or (marker is None and os.path.isfile(target)):
        return
    if marker is None or not os.path.isdir(target):
        raise TensorQLError(f"'{target}' exists and is not a {'file' if marker is None else 'folder'}")
    with os_errors(f"list '{target}'"):
        if os.listdir(target) and not _untouched_export(target, os.path.join(target, marker)):
            hint = "choose another path, or remove the folder first"
            raise TensorQLError(f"the folder '{target}' holds files that export did not write", hints=[hint])


@contextmanager
def drafting(target: str, is_folder: bool) -> Iterator[str]:
    """Yield an empty file or folder; on success it takes the place of `target`."""
    parent, draft = os.path.dirname(target), draft_path(target)
    with os_errors(f"write '{target}'"):
        os.makedirs(parent, exist_ok=True)
        _clear_abandoned(draft)
        try:
            if is_folder:
                os.mkdir(draft)
            with _held(draft, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT | os.O_EXCL):
                yield draft
                for folder, _, _ in os.walk(draft):
                    sync(folder)
                (_replace_folder if is_folder and os.path.exists(target) else os.replace)(draft, target)
                sync(parent)
        finally:
            _remove(draft)


def _within(inner: str, outer: str) -> bool:
    return inner.startswith(outer.rstrip("/") + "/")


def _untouched_export(folder: str, marker: str) -> bool:
    if not os.path.isfile(marker):
        return False
    with open(marker, "rb") as file:
        if not re.search(rb'"tensorql": \{"arrays"|^Written by TensorQL', file.read(1000)):
            return False
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    finished = os.lstat(marker).st_ctime_ns
    return all(os.lstat(file).st_ctime_ns <= finished for file in files if not file.endswith("/.DS_Store"))


@contextmanager
def _held(path: str, flags: int) -> Iterator[bool]:
    """Whether the lock was got. It goes when its process does, which tells a dead export from a live one."""
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except OSError:
            locked = False
        yield locked
    finally:
        os.close(descriptor)


def _clear_abandoned(draft: str) -> None:
    parent, name = os.path.split(draft)
    stem, _, suffix = name.rsplit(".", 2)
    like_it = re.compile(rf"{re.escape(stem)}\.[0-9a-f]+\.{re.escape(suffix)}")
    for other in filter(like_it.fullmatch, os.listdir(parent)):
        with suppress(OSError), _held(path := os.path.join(parent, other), os.O_RDONLY) as abandoned:
            if abandoned:
                _remove(path)


def _replace_folder(draft: str, target: str) -> None:
    """Leaves the old folder at `draft`. Only Linux can swap two in one step."""
    swap, paths = getattr(ctypes.CDLL(None), "renameat2", None), (os.fsencode(draft), os.fsencode(target))
    if swap and swap(_AT_CURRENT_FOLDER, paths[0], _AT_CURRENT_FOLDER, paths[1], _RENAME_EXCHANGE) == 0:
        return
    aside = draft_path(target)
    os.rename(target, aside)
    try:
        os.rename(draft, target)
    except BaseException:
        os.rename(aside, target)
        raise
    _remove(aside)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)
