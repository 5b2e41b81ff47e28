"""Runs tasks through dask in ordered waves: one path for progress, early stop, Ctrl-C and the budget."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import ClassVar, Generic, TypeVar

import numpy as np

from tensorql.engine.budget import affordable_workers, default_workers
from tensorql.sources.blob import reading
from tensorql.units import MIB

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Called with an activity, bytes done and bytes in all. The last call has done equal to all."""

_TASKS_PER_WORKER = 16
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


@dataclass
class Runner:
    workers: int | None = None
    memory: int | None = None
    progress: Progress | None = None

    def run(self, tasks: Iterable[Task[T]], activity: str, total_bytes: int) -> Iterator[T]:
        """The result of each task, in order. `tasks` is consumed a wave at a time."""
        report = self.progress or (lambda *_: None)
        pending, done = iter(tasks), 0

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            report(activity, min(done, total_bytes - 1), total_bytes)

        try:
            while wave := list(islice(pending, self.wave_size())):
                advance(0)
                yield from self.run_wave(wave, advance)
        finally:
            report(activity, total_bytes, total_bytes)

    def wave_size(self) -> int:
        return _TASKS_PER_WORKER * (self.workers or default_workers())

    def workers_for(self, task_memory: int) -> int:
        return affordable_workers(self.workers or default_workers(), self.memory, task_memory)

    def run_wave(self, wave: list[Task[T]], advance: Callable[[int], None] = lambda _: None) -> list[T]:
        """`advance` hears of each task's bytes as it ends, in this thread."""
        workers = self.workers_for(max(task.memory for task in wave))
        pool, cancelled = ThreadPoolExecutor(workers, "tensorql"), threading.Event()
        try:
            if len(wave) == 1:  # Importing dask would take longer than the task.
                return [pool.submit(run_task, wave[0], cancelled).result()]
            from dask.task_spec import Task as Node
            from dask.threaded import get

            keys = [("task", number) for number in range(len(wave))]
            graph = {key: Node(key, run_task, task, cancelled) for key, task in zip(keys, wave)}
            after_task = (None, None, None, lambda key, *_: advance(wave[key[1]].nbytes), None)
            return list(get(graph, keys, pool=pool, callbacks=[after_task]))
        finally:
            cancelled.set()
            # Ctrl-C need not wait for a kernel to load, but nothing may write while its files are cleared.
            pool.shutdown(wait=any(task.writes for task in wave))

    def close(self) -> None:
        """Release what the runner holds. Threads end with each wave, so this one holds nothing."""
