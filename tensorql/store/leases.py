"""What keeps `drop` and `vacuum` away from snapshots that are being written or read."""

from __future__ import annotations

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from tensorql.core.errors import TensorQLError
from tensorql.store.folder import Folder
from tensorql.store.layout import METADATA, SNAPSHOTS

LEASE_SUFFIX = ".lease"
LEASE_SECONDS = 15 * 60
_RENEW_SECONDS = 60


class Lease:
    """A writer's claim on a fresh id, taken before anything is written under it.

    It is a file that the writer renews. On a file system the writer also locks it, so that on the same
    host its death is known at once.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._descriptor = folder, -1
        self._released, self._renewing = threading.Event(), threading.Lock()
        self.id = os.urandom(16).hex()
        while not self._take():
            self.id = os.urandom(16).hex()
        # A weak reference, so that a writer which is forgotten stops holding its lease.
        arguments = weakref.ref(self), self._released
        threading.Thread(target=_keep_renewing, args=arguments, name="tensorql-lease", daemon=True).start()

    def renew(self) -> bool:
        """False if the lease was lost, after which the snapshot must not be committed."""
        key = _lease_key(self.id)
        with self._renewing:
            if self._released.is_set() or self._folder.modified(key) is None:
                return False
            if self._folder.remote:
                return self._folder.put(key, _host(), exclusive=False)
            with self._folder.writing():
                os.utime(self._descriptor)
            return True

    def release(self) -> None:
        with self._renewing:
            self._released.set()
            with suppress(TensorQLError):  # One that is left behind expires.
                self._folder.remove([_lease_key(self.id)])
            if not self._folder.remote:
                self._close()

    def _take(self) -> bool:
        key = _lease_key(self.id)
        if self._folder.remote:
            return self._folder.put(key, _host(), exclusive=False)
        with self._folder.writing():
            self._descriptor = os.open(self._folder.at(key), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            try:
                if _lock(self._descriptor, fcntl.LOCK_EX) is not False:
                    os.write(self._descriptor, _host())
                    if os.path.exists(self._folder.at(key)):
                        return True
            except BaseException:
                self.release()
                raise
            self._close()  # A vacuum came between creating the file and locking it.
            return False


def _keep_renewing(reference: weakref.ref[Lease], released: threading.Event) -> None:
    while not released.wait(_RENEW_SECONDS) and (lease := reference()):
        with suppress(TensorQLError):
            lease.renew()
        del lease


def revoke_lease(folder: Folder, snapshot_id: str) -> bool:
    """Remove the lease of a writer that is gone. False if its writer may be alive."""
    key = _lease_key(snapshot_id)
    modified = folder.modified(key)
    if modified is None:
        return True
    expired = time.time() - modified > LEASE_SECONDS
    with _locked(folder, key) as locked:
        # Some network file systems keep locks per host, so a free lock says nothing about other hosts.
        gone = (
            expired if locked is None else locked and (expired or _host().startswith(folder.read(key) or b""))
        )
        if gone:
            folder.remove([key])
    return gone


class Pin:
    """While it lives, other processes leave a snapshot's files alone, though its name may go."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


_pins: weakref.WeakValueDictionary[str, Pin] = weakref.WeakValueDictionary()
_pins_lock = threading.Lock()


def pin(folder: Folder, snapshot_id: str) -> Pin | Literal[False] | None:
    """False if another process is deleting the snapshot; None if there is nothing to lock."""
    if folder.remote:
        return None
    path = os.path.realpath(folder.at(_manifest_key(snapshot_id)))
    with _pins_lock, suppress(OSError):
        held = _pins[path] = _pins.get(path) or Pin(os.open(path, os.O_RDONLY))
        return _lock(held.descriptor, fcntl.LOCK_SH) is not False and held
    return None


@contextmanager
def unread(folder: Folder, snapshot_id: str) -> Iterator[bool]:
    """Whether no other process has the snapshot open. This one has asked to delete it, so does not count."""
    key = _manifest_key(snapshot_id)
    if not folder.remote and (own := _pins.get(os.path.realpath(folder.at(key)))):
        _lock(own.descriptor, fcntl.LOCK_UN)
    with _locked(folder, key) as locked:
        yield locked is not False


@contextmanager
def _locked(folder: Folder, key: str) -> Iterator[bool | None]:
    descriptor = None
    with suppress(OSError):
        descriptor = None if folder.remote else os.open(folder.at(key), os.O_RDWR)
    try:
        yield None if descriptor is None else _lock(descriptor, fcntl.LOCK_EX)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _lock(descriptor: int, operation: int) -> bool | None:
    """Whether the lock was granted; None where there are no locks."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _host() -> bytes:
    return os.fsencode(os.uname().nodename) + b"\n"


def _lease_key(snapshot_id: str) -> str:
    return f"{SNAPSHOTS}/{snapshot_id}{LEASE_SUFFIX}"


def _manifest_key(snapshot_id: str) -> str:
    return f"{SNAPSHOTS}/{snapshot_id}/{METADATA}"
