"""A task is the unit of work that threads and clusters run."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Generic, Protocol, TypeVar
from weakref import WeakSet

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Task(ABC, Generic[T_co]):
    """A task is tens of MiB of work. It pickles, may run twice, and returns something small."""

    nbytes: int
    """`nbytes` is its share of the progress bar."""
    memory: int
    """`memory` is the most bytes that it holds at once."""
    writes: ClassVar[bool] = True

    @abstractmethod
    def run(self) -> T_co: ...


class TaskRunner(Protocol):
    """A `TaskRunner` is what the layers below `execution` need of an executor."""

    kernel: str

    def run(self, tasks: Iterable[Task[T]], activity: str, total_bytes: int) -> Generator[T]:
        """Yield the result of each task, in order. `activity` and `total_bytes` are for the progress bar."""


thread_bound: WeakSet[object] = WeakSet()
"""While any of these handles is alive, tasks run in the caller's thread, one at a time.

CUDA's current stream belongs to a thread, and MPS crashes under two.
"""


class _Worker(threading.local):
    cancelled: threading.Event | None = None


_worker = _Worker()


def check_cancelled() -> None:
    """Stop a task that runs long, if the query was interrupted."""
    if _worker.cancelled is not None and _worker.cancelled.is_set():
        raise KeyboardInterrupt


@contextmanager
def cancelled_by(event: threading.Event | None) -> Iterator[None]:
    """Have `check_cancelled` watch an event in this thread."""
    _worker.cancelled = event
    try:
        check_cancelled()
        yield
    finally:
        _worker.cancelled = None
