"""These files and folders appear whole or not at all."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from tensorql.core.errors import os_errors
from tensorql.io.permissions import ANYONE, OWNER_ONLY, Access, folder_mode_for, mode_within

_AT_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2
_WRITING_FAILS_TOO = (errno.EEXIST, errno.ENOENT, errno.ENOSPC, errno.EDQUOT)
"""Any other error from `link` is taken to mean that there are no hard links. File systems give many."""
_SUFFIX = ".tensorql-tmp"


class Draft:
    """A `Draft` is a new, empty file or folder under a hidden name, which `publish` moves to `target`.

    It lies beside the target, or in the folder `scratch`. `close` removes it unless it was published.
    A file has `mode` less the umask, and a folder keeps out whoever that mode does.
    """

    def __init__(
        self, target: str, *, is_folder: bool = False, scratch: str | None = None, mode: int = ANYONE
    ) -> None:
        self.target = target
        self._is_folder = is_folder
        self.path = _hidden_path(target, scratch)
        self.descriptor = -1
        try:
            if is_folder:
                os.mkdir(self.path, folder_mode_for(mode))
                self.descriptor = os.open(self.path, os.O_RDONLY)
            else:
                self.descriptor = _create(self.path, mode)
        except BaseException:
            self.close()
            raise

    def publish(self, *, exclusive: bool = False) -> bool:
        """Flush the draft and give it the target's name. Return False if `exclusive` and that file exists.

        The caller syncs the target's folder, so that one sync can serve many files.
        """
        if self._is_folder:
            for folder, _, _ in os.walk(self.path):
                sync(folder)
        else:
            os.fsync(self.descriptor)
        if exclusive:
            return _link(self.path, self.target)
        if self._is_folder and os.path.exists(self.target):
            _swap_folders(self.path, self.target)
        else:
            os.replace(self.path, self.target)
        return True

    def close(self) -> None:
        descriptor = self.descriptor
        self.descriptor = -1
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)
        _remove(self.path)


@contextmanager
def replacing(
    path: str, *, is_folder: bool = False, clear_abandoned: bool = False, inputs: Iterable[str] = ()
) -> Iterator[str]:
    """Yield an empty file or folder to fill; on success it takes the place of a user's `path`.

    It keeps the permissions of what it replaces. A new one is no wider than the files in `inputs`.
    `clear_abandoned` is for large outputs: it removes the drafts that killed processes left.
    """
    target = os.path.realpath(os.path.expanduser(path))
    with os_errors(f"write '{path}'"):
        if os.path.exists(target) and not os.path.isfile(target) and not os.path.isdir(target):
            yield target  # A device or a pipe is written to, never replaced.
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if clear_abandoned:
            _clear_abandoned(target)
        replaces = os.path.isdir(target) if is_folder else os.path.isfile(target)
        mode = OWNER_ONLY if replaces else mode_within(inputs, os.path.dirname(target)) | OWNER_ONLY
        with closing(Draft(target, is_folder=is_folder, mode=mode)) as draft:
            access = Access.of(target if replaces else draft.path)
            if not replaces:
                access = replace(access, file_mode=access.file_mode & mode)
            if clear_abandoned:
                with suppress(OSError):  # The lock ends with its process, which marks a draft as abandoned.
                    _lock(draft.descriptor)
            yield draft.path
            access.give_to(draft.path)
            draft.publish()
            sync(os.path.dirname(target))


def sync(path: str) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: memoryview | bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def write_new(path: str, data: bytes, mode: int = ANYONE) -> None:
    """Write a file that must not exist, in place. A crash can leave a part of it."""
    descriptor = _create(path, mode)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)


def _create(path: str, mode: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def _lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _prefix(target: str) -> str:
    return f".{os.path.basename(target)[:40]}."


def _hidden_path(target: str, folder: str | None = None) -> str:
    name = f"{_prefix(target)}{os.urandom(6).hex()}{_SUFFIX}"
    return os.path.join(folder or os.path.dirname(target), name)


def _clear_abandoned(target: str) -> None:
    """Remove the drafts of `target` that killed processes left."""
    parent = os.path.dirname(target)
    draft_name = re.compile(f"{re.escape(_prefix(target))}[0-9a-f]+{re.escape(_SUFFIX)}")
    for name in filter(draft_name.fullmatch, os.listdir(parent)):
        path = os.path.join(parent, name)
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                _lock(descriptor)
                _remove(path)
            finally:
                os.close(descriptor)


def _link(draft: str, target: str) -> bool:
    """Link `draft` as `target`, or return False if that exists.

    Without hard links, it is created and then filled.
    """
    with suppress(FileExistsError):
        try:
            os.link(draft, target)
        except OSError as error:
            if error.errno in _WRITING_FAILS_TOO:
                raise
            with open(draft, "rb") as file:
                write_new(target, file.read(), os.stat(draft).st_mode & ANYONE)
            sync(target)
        return True
    return False


def _swap_folders(draft: str, target: str) -> None:
    """Put `draft` in the place of `target`.

    The old folder may be left at `draft`; only Linux swaps in one step.
    """
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (os.fsencode(draft), os.fsencode(target))
    if swap and swap(_AT_CURRENT_FOLDER, paths[0], _AT_CURRENT_FOLDER, paths[1], _RENAME_EXCHANGE) == 0:
        return
    aside = _hidden_path(target)
    os.rename(target, aside)
    try:
        os.rename(draft, target)
    except BaseException:
        os.rename(aside, target)
        raise
    _remove(aside)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, _, _ in os.walk(path):
            with suppress(OSError):  # Nothing can be deleted from a folder that is read-only.
                os.chmod(folder, folder_mode_for(OWNER_ONLY))
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)
