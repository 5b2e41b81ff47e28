"""The unit of work that threads and clusters run."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from functools import cache
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from tensorql.core.blob import reading
from tensorql.core.units import MIB

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

_HEAP_THRESHOLD = 12 * MIB


class Task(ABC, Generic[T_co]):
    """Tens of MiB of work. It pickles, may run twice, and returns something small."""

    nbytes: int
    """Its share of the progress bar."""
    memory: int
    """The most bytes that it holds at once."""
    writes: ClassVar[bool] = True

    @abstractmethod
    def run(self) -> T_co: ...


class TaskRunner(Protocol):
    """What the layers below `execution` need of an executor."""

    def run(self, tasks: Iterable[Task[T]], activity: str, total_bytes: int) -> Generator[T]:
        """The result of each task, in order. `activity` and `total_bytes` are for the progress bar."""


class _Worker(threading.local):
    cancelled: threading.Event | None = None


_worker = _Worker()


def check_cancelled() -> None:
    """For tasks that can run long: stop if the query was interrupted."""
    if _worker.cancelled is not None and _worker.cancelled.is_set():
        raise KeyboardInterrupt


@cache
def _keep_temporaries_on_the_heap() -> None:
    """glibc returns each freed 1 MiB array to the system, and faults the next one in, until it has seen a
    larger one freed. That made the numpy path 3.5 times slower. The pages of this one are never touched."""
    np.empty(_HEAP_THRESHOLD, np.uint8)


def run_task(task: Task[T], cancelled: threading.Event | None = None) -> T:
    _keep_temporaries_on_the_heap()
    _worker.cancelled = cancelled
    check_cancelled()
    with reading():
        return task.run()
