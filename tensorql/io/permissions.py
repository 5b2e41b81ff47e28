"""New files get modes such that nobody can read a copy who could not read the original."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from tensorql.core.records import dataclass
from tensorql.io.urls import is_url

ANYONE = 0o666
"""This mode leaves everything to the umask."""
OWNER_ONLY = 0o600


@dataclass(frozen=True)
class Access:
    """`Access` says who may use a file, or a folder and all that it holds."""

    owner: int
    group: int
    mode: int
    file_mode: int
    """`file_mode` is what all the files have in common."""
    folder_mode: int
    """`folder_mode` is what all the folders have in common."""

    @staticmethod
    def of(path: str) -> Access:
        top = os.stat(path)
        mode = stat.S_IMODE(top.st_mode)
        if not stat.S_ISDIR(top.st_mode):
            return Access(top.st_uid, top.st_gid, mode & 0o777, mode & ANYONE, 0o777)
        file_modes = set()
        folder_mode = mode
        for inner in _inside(path):
            with suppress(FileNotFoundError):
                found = os.stat(inner)
                inner_mode = _in_group(found.st_mode, found.st_gid, top.st_gid)
                if stat.S_ISDIR(found.st_mode):
                    folder_mode &= inner_mode
                else:
                    file_modes.add(inner_mode)
        file_mode = ANYONE
        for inner_mode in file_modes or {mode}:
            file_mode &= inner_mode
        return Access(top.st_uid, top.st_gid, mode, file_mode, folder_mode)

    @property
    def audience(self) -> Hashable:
        """Return a key that is equal where the files have one mode, and the same users can read them."""
        is_private = not self.file_mode & (stat.S_IRGRP | stat.S_IROTH)
        group_counts = _without_group(self.file_mode) != self.file_mode
        return self.file_mode, self.owner if is_private else None, self.group if group_counts else None

    def give_to(self, path: str) -> None:
        """Set the modes under `path`.

        A folder comes after its content, so that it keeps others out until all is set.
        """
        for inner in _inside(path):
            self._set(inner, self.folder_mode if os.path.isdir(inner) else self.file_mode)
        self._set(path, self.mode)

    def _set(self, path: str, mode: int) -> None:
        # A user may be refused each of these, and some file systems refuse them to everyone.
        with suppress(OSError):
            os.chown(path, -1, self.group)
        with suppress(OSError):
            os.chmod(path, _in_group(mode, self.group, os.stat(path).st_gid))
        with suppress(OSError):
            os.chown(path, self.owner, -1)


def mode_within(inputs: Iterable[str], folder: str) -> int:
    """Return the widest mode for a new file in `folder` that is no wider than any of the local `inputs`."""
    paths = [path for path in inputs if not is_url(path)]
    folders = [path for path in paths if os.path.isdir(path)]
    # A store is an input beside the folder of its snapshot, and its other snapshots do not count.
    containers = {outer for outer in folders if any(inner.startswith(f"{outer}/") for inner in folders)}
    group = _group_of_new_files(folder)
    mode = ANYONE
    for path in set(paths) - containers:
        try:
            access = Access.of(path)
        except OSError:
            mode &= OWNER_ONLY
        else:
            reachable = access.file_mode & _for_those_with(0o111, access.folder_mode)
            mode &= _in_group(reachable, access.group, group)
    return mode | stat.S_IRUSR


def folder_mode_for(file_mode: int) -> int:
    """Return the mode of a folder that keeps out whoever cannot read its files."""
    return _for_those_with(0o444, file_mode) | stat.S_IRWXU


def _for_those_with(permission: int, mode: int) -> int:
    """Return every permission, for those of the owner, the group and others who have this one in `mode`."""
    return sum(users for users in (stat.S_IRWXU, stat.S_IRWXG, stat.S_IRWXO) if mode & permission & users)


def _in_group(mode: int, meant: int, actual: int) -> int:
    return mode if meant == actual else _without_group(mode)


def _without_group(mode: int) -> int:
    """The group and others get only what both had, so that it does not matter who is in the group."""
    common = mode & (mode >> 3) & stat.S_IRWXO
    return (mode & ~0o077) | (common << 3) | common


def _group_of_new_files(folder: str) -> int:
    found = os.stat(folder)
    is_inherited = found.st_mode & stat.S_ISGID or sys.platform == "darwin"
    return found.st_gid if is_inherited else os.getegid()


def _inside(path: str) -> Iterator[str]:
    """Yield the files and folders under a folder, the deepest first."""
    for folder, folders, files in os.walk(path, topdown=False):
        yield from (os.path.join(folder, name) for name in (*files, *folders))
