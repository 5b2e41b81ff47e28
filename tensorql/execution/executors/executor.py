"""One loop submits all tasks. It gives ordered results, progress, Ctrl-C and the memory budget."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import field
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from tensorql.core.records import dataclass
from tensorql.core.task import T, Task, cancelled_by, thread_bound
from tensorql.core.units import MIB
from tensorql.execution.executors.budget import BudgetError, affordable_workers, default_workers
from tensorql.io.local_file import reading
from tensorql.jit.policy import kernel_setting

Progress = Callable[[str, int, int], None]
"""It is called with an activity, the bytes done and the bytes in all. In the last call the two are equal."""

_TASKS_PER_WORKER = 16
_HEAP_THRESHOLD = 12 * MIB


def run_task(task: Task[T], kernel: str, cancelled: threading.Event | None = None) -> T:
    """Run a task in this thread, under this value of the `kernel` setting."""
    _keep_temporaries_on_the_heap()
    with cancelled_by(cancelled), kernel_setting(kernel), reading():
        return task.run()


@cache
def _keep_temporaries_on_the_heap() -> None:
    """Free one large array, whose pages are never touched.

    Until glibc has seen that, it returns each freed 1 MiB array to the system and faults the next one in.
    That made the numpy path 3.5 times slower.
    """
    np.empty(_HEAP_THRESHOLD, np.uint8)


@dataclass
class Executor:
    workers: int | None = None
    memory: int | None = None
    progress: Progress | None = None
    kernel: str = "auto"
    """`kernel` is the setting of that name, under which the tasks run."""
    kept: int = 0
    """`kept` is the memory of the results that `let` has named."""
    _held: int = field(default=0, init=False, repr=False)

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Meanwhile, tasks have this much less of the budget."""
        self._held += nbytes
        try:
            yield
        finally:
            self._held -= nbytes

    def run(self, tasks: Iterable[Task[T]], activity: str, total_bytes: int) -> Generator[T]:
        """Yield the result of each task, in order. Only a window of `tasks` is taken and in flight at a time.

        Close the generator before clearing what the tasks write: that waits for those still running.
        """
        report = self.progress or (lambda *_: None)
        pending = iter(tasks)
        pool = self.open_pool()
        window: deque[tuple[Task[T], Any]] = deque()
        # Until there is a task, a cluster is not even asked for its size.
        size = 1
        done = 0
        try:
            while True:
                is_low = len(window) <= size // 2
                batch = list(islice(pending, 1)) if is_low else []
                if batch:
                    size = pool.window_size()
                    batch += islice(pending, max(0, size - len(window) - 1))
                    window += zip(batch, pool.submit(batch))
                if not window:
                    return
                report(activity, min(done, total_bytes - 1), total_bytes)
                result = pool.result(*window[0])
                done += window.popleft()[0].nbytes
                yield result
        except BudgetError as error:
            raise error.covering(max((task.memory for task in pending), default=0)) from None
        finally:
            pool.close([future for _, future in window])
            report(activity, total_bytes, total_bytes)

    def open_pool(self) -> ThreadPool:
        return CallersThread(self) if thread_bound else ThreadPool(self)

    def workers_for(self, task_memory: int) -> int:
        held = self._held + self.kept
        return affordable_workers(self.workers or default_workers(), self.memory, task_memory, held)

    def close(self) -> None:
        """Release what the executor holds. Threads end with each run, so this one holds nothing."""


class ThreadPool:
    """A pool is where the tasks of one run execute: on as many threads as the memory budget affords."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._cancelled = threading.Event()
        self._threads: ThreadPoolExecutor | None = None
        self._n_threads = 0
        self._writes = False

    def window_size(self) -> int:
        return _TASKS_PER_WORKER * (self._executor.workers or default_workers())

    def submit(self, tasks: Sequence[Task[Any]]) -> list[Any]:
        """Return a future for each task."""
        n_threads = self._executor.workers_for(max(task.memory for task in tasks))
        if self._threads is None or n_threads != self._n_threads:
            if self._threads:
                self._threads.shutdown()
            self._threads = ThreadPoolExecutor(n_threads, "tensorql")
            self._n_threads = n_threads
        self._writes |= any(task.writes for task in tasks)
        kernel = self._executor.kernel
        return [self._threads.submit(run_task, task, kernel, self._cancelled) for task in tasks]

    def result(self, task: Task[T], future: Any) -> T:
        result: T = future.result()
        return result

    def close(self, unfinished: Sequence[Any]) -> None:
        self._cancelled.set()
        if self._threads:
            # Ctrl-C need not wait for a kernel to load, but nothing may write while its files are cleared.
            self._threads.shutdown(wait=self._writes, cancel_futures=True)


class CallersThread(ThreadPool):
    """This pool has no threads. It runs each task when its result is asked for."""

    def submit(self, tasks: Sequence[Task[Any]]) -> list[Any]:
        self._executor.workers_for(
            max(task.memory for task in tasks)
        )  # It raises if the budget is too small.
        return [None] * len(tasks)

    def result(self, task: Task[T], future: Any) -> T:
        return run_task(task, self._executor.kernel)
