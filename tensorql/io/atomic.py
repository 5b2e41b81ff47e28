"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorql.core.errors import os_errors


def sync(path: str) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_path(path: str) -> str:
    """A fresh hidden name beside `path`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tensorql-tmp")


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield a path to write; on success that file takes the place of `path`."""
    target = os.path.realpath(os.path.expanduser(path))
    draft = draft_path(target)
    with os_errors(f"write '{path}'"):
        if os.path.exists(target) and not os.path.isfile(target) and not os.path.isdir(target):
            yield target  # A device or a pipe is written to, never replaced.
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            yield draft
            sync(draft)
            os.replace(draft, target)
            sync(os.path.dirname(target))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
