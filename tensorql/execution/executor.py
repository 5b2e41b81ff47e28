"""Runs tasks through dask in ordered waves: one path for progress, early stop, Ctrl-C and the budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from tensorql.core.task import T, Task, run_task
from tensorql.execution.budget import affordable_workers, default_workers

Progress = Callable[[str, int, int], None]
"""Called with an activity, bytes done and bytes in all. The last call has done equal to all."""

_TASKS_PER_WORKER = 16


@dataclass
class Executor:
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
