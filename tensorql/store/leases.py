"""Leases and pins keep `drop` and `vacuum` away from snapshots that are being written or read."""

from __future__ import annotations

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar, Literal

from tensorql.core.errors import TensorQLError
from tensorql.store.folder import Folder
from tensorql.store.layout import METADATA, snapshot_key

LEASE_SUFFIX = ".lease"
LEASE_SECONDS = 15 * 60
_RENEW_SECONDS = 60


class Lease:
    """A `Lease` is a writer's claim on a fresh id, taken before anything is written under it.

    It is a file that the writer renews. On a file system the writer also locks it, so that on the same
    host its death is known at once.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._descriptor = -1
        self._released = threading.Event()
        self._renewing = threading.Lock()
        self.id = os.urandom(16).hex()
        while not self._take():
            self.id = os.urandom(16).hex()
        # A weak reference, so that a writer which is forgotten stops holding its lease.
        arguments = weakref.ref(self), self._released
        threading.Thread(target=_keep_renewing, args=arguments, name="tensorql-lease", daemon=True).start()

    def renew(self) -> bool:
        """Renew the lease. Return False if it was lost, after which the snapshot must not be committed."""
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
    with try_lock(folder, key) as locked:
        # Some network file systems keep locks per host, so a free lock says nothing about other hosts.
        if locked is None:
            gone = expired
        elif locked:
            gone = expired or _host().startswith(folder.read(key) or b"")
        else:
            gone = False
        if gone:
            folder.remove([key])
    return gone


class Pin:
    """While it is held, other processes leave a snapshot's files alone, though its name may go."""

    def __init__(self, path: str, owner: Pins) -> None:
        self._owner = owner  # A snapshot may outlive its store, and must still be found.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def hold(self) -> bool:
        """Take the pin. Return False if another process is deleting the snapshot."""
        return _lock(self._descriptor, fcntl.LOCK_SH) is not False

    def release(self) -> None:
        _lock(self._descriptor, fcntl.LOCK_UN)


class Pins:
    """`Pins` holds those of one `Store`.

    Each lasts until `close`, or until its snapshot is no longer referred to.
    """

    # A process never keeps itself from deleting, whichever of its connections has the snapshot open.
    # This index serves only to find them, and keeps none alive.
    _in_process: ClassVar[weakref.WeakSet[Pins]] = weakref.WeakSet()
    _guard: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self) -> None:
        self._by_path: weakref.WeakValueDictionary[str, Pin] = weakref.WeakValueDictionary()

    def pin(self, folder: Folder, snapshot_id: str) -> Pin | Literal[False] | None:
        """Pin a snapshot. Return False if another process is deleting it, and None if there is nothing to
        lock.
        """
        if folder.remote:
            return None
        path = _manifest_path(folder, snapshot_id)
        with self._guard, suppress(OSError):
            self._in_process.add(self)
            # A script may name more snapshots than a process can open files. The rest are read without a pin.
            held = sum(len(pins._by_path) for pins in self._in_process)
            limit = os.sysconf("SC_OPEN_MAX")
            if path not in self._by_path and 0 < limit <= 2 * held:
                return None
            pin = self._by_path.get(path) or Pin(path, self)
            self._by_path[path] = pin
            return pin if pin.hold() else False
        return None

    def close(self) -> None:
        with self._guard:
            for pin in self._by_path.values():
                pin.release()
            self._by_path.clear()

    @classmethod
    def release_everywhere(cls, path: str) -> None:
        with cls._guard:
            for pins in cls._in_process:
                if pin := pins._by_path.get(path):
                    pin.release()


@contextmanager
def unread(folder: Folder, snapshot_id: str) -> Iterator[bool]:
    """Yield whether no other process has the snapshot open.

    This one has asked to delete it, so does not count.
    """
    if not folder.remote:
        Pins.release_everywhere(_manifest_path(folder, snapshot_id))
    with try_lock(folder, _manifest_key(snapshot_id)) as locked:
        yield locked is not False


@contextmanager
def try_lock(folder: Folder, key: str) -> Iterator[bool | None]:
    """Yield whether this process alone has the file's lock, or None where there are no locks."""
    with _opened(folder, key) as descriptor:
        yield None if descriptor is None else _lock(descriptor, fcntl.LOCK_EX)


@contextmanager
def shared_lock(folder: Folder, key: str) -> Iterator[None]:
    """Wait for the lock, where there are locks."""
    with _opened(folder, key) as descriptor:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


@contextmanager
def _opened(folder: Folder, key: str) -> Iterator[int | None]:
    descriptor = None
    if not folder.remote:
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = os.O_RDWR if os.access(folder.at(key), os.W_OK) else os.O_RDONLY
        with suppress(OSError):
            descriptor = os.open(folder.at(key), flags)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            _lock(descriptor, fcntl.LOCK_UN)  # A process that was forked meanwhile must not keep the lock.
            os.close(descriptor)


def _lock(descriptor: int, operation: int) -> bool | None:
    """Tell whether the lock was granted. Return None where there are no locks."""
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
    return f"{snapshot_key(snapshot_id)}{LEASE_SUFFIX}"


def _manifest_path(folder: Folder, snapshot_id: str) -> str:
    return os.path.realpath(folder.at(_manifest_key(snapshot_id)))


def _manifest_key(snapshot_id: str) -> str:
    return f"{snapshot_key(snapshot_id)}/{METADATA}"
