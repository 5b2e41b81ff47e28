"""The progress bar appears only once work has proved long."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from tensorql.core.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 0.6


class ProgressBar:
    """A `ProgressBar` is an `Executor.progress` callback that draws on standard error."""

    def __init__(self, counts_bytes: bool = True) -> None:
        self._counts_bytes = counts_bytes
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._display: Progress | None = None
        self._state = ("", 0, 0)

    def __call__(self, activity: str, done: int, total: int) -> None:
        if done >= total:
            self.close()
            return
        with self._lock:
            self._state = (printable(activity), done, total)
            if self._display is not None:
                task = self._display.task_ids[0]
                self._display.update(task, description=self._state[0], completed=done, total=total)
            elif self._timer is None:
                self._timer = threading.Timer(_PATIENCE_SECONDS, self._appear)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._display is not None:
                self._display.stop()
            self._timer = None
            self._display = None

    def _appear(self) -> None:
        from rich import progress
        from rich.console import Console

        with self._lock:
            if self._timer is not threading.current_thread():
                return
            counters: list[progress.ProgressColumn] = [progress.TimeElapsedColumn()]
            if self._counts_bytes:
                counters = [
                    progress.DownloadColumn(binary_units=True),
                    progress.TransferSpeedColumn(),
                    progress.TimeRemainingColumn(),
                ]
            self._display = progress.Progress(
                progress.SpinnerColumn("line"),
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                *counters,
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            activity, done, total = self._state
            self._display.add_task(activity, completed=done, total=total)
            self._display.start()
