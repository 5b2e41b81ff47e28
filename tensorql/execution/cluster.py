"""Runs tasks on a dask.distributed cluster."""

from __future__ import annotations

import io
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NoReturn

from tensorql.core.blob import MemoryBlob
from tensorql.core.errors import TensorQLError, require
from tensorql.core.task import T, Task, run_task
from tensorql.core.tensor import ArrayTensor
from tensorql.core.units import KIB
from tensorql.execution.executor import Executor
from tensorql.formats.live import SlicedTensor
from tensorql.formats.live_torch import TorchTensor

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 30

_TASKS_PER_THREAD = 8
_POLL_SECONDS = 1.0
_MAX_LIVE_BYTES = 256 * KIB


def cluster_executor(scheduler: Any) -> Executor:
    """For a scheduler's address, or a `distributed.Client`, which stays the caller's to close."""
    distributed = require("distributed", "cluster", "running on a cluster")
    if isinstance(scheduler, str):
        return ClusterExecutor(address=scheduler)
    if not isinstance(scheduler, distributed.Client) or scheduler.asynchronous:
        kind = type(scheduler).__name__
        raise TensorQLError(f"a scheduler is an address or a synchronous distributed.Client, not a {kind}")
    return ClusterExecutor(
        address=getattr(scheduler.scheduler, "address", "a closed client"), given=scheduler
    )


@dataclass
class ClusterExecutor(Executor):
    """Keeps a window of tasks in flight, so that no worker waits for the slowest task of a wave.

    A task whose values are in this process's memory runs here, on `workers` threads: sending the values
    would cost more than working on them.
    """

    address: str = ""
    given: Any = None
    _own: Any = field(default=None, init=False, repr=False)

    def run(self, tasks: Iterable[Task[T]], activity: str, total_bytes: int) -> Iterator[T]:
        report = self.progress or (lambda *_: None)
        pending, done = iter(tasks), 0
        window: deque[tuple[Task[T], Any]] = deque()
        try:
            size = 1  # Until there is a task, the cluster is not even asked for its size.
            while True:
                if len(window) <= size // 2 and (batch := list(islice(pending, 1))):
                    size = _TASKS_PER_THREAD * self._threads()
                    batch += islice(pending, max(0, size - len(window) - 1))
                    window += zip(batch, self._submit(batch))
                if not window:
                    return
                report(activity, min(done, total_bytes - 1), total_bytes)
                local = [task for task, _ in takewhile(lambda entry: entry[1] is None, window)]
                for result in self.run_wave(local) if local else [self._result(*window[0])]:
                    done += window.popleft()[0].nbytes
                    yield result
        finally:
            if futures := [future for _, future in window if future is not None]:
                with suppress(Exception):  # The cluster may be what failed.
                    self._client().cancel(futures)
            report(activity, total_bytes, total_bytes)

    def close(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            own.close()

    def _client(self) -> Any:
        if self.given is not None:
            return self.given
        if self._own is None or self._own.status != "running":
            from distributed import Client

            self.close()
            try:
                self._own = Client(self.address, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                hint = "start one with 'dask scheduler', and give its address as tcp://HOST:PORT"
                message = f"cannot reach the scheduler at '{self.address}': {error}"
                raise TensorQLError(message, hints=[hint]) from error
        return self._own

    def _threads(self) -> int:
        deadline = time.monotonic() + WORKER_WAIT_SECONDS
        with self._cluster_errors():
            while not (threads := sum(self._client().nthreads().values())):
                if getattr(self._client().cluster, "_adaptive", None):
                    return 1  # It starts workers only once it has tasks.
                if time.monotonic() > deadline:
                    hint = f"start one with: dask worker {self.address}"
                    raise TensorQLError(f"the cluster at '{self.address}' has no workers", hints=[hint])
                time.sleep(0.1)
        return int(threads)

    def _submit(self, tasks: list[Task[T]]) -> list[Any]:
        """A future for each task, or None for one that stays here."""
        self.workers_for(max(task.memory for task in tasks))  # Refuses a budget that is too small.
        parcels = [_parcel(task) for task in tasks]
        sent = [parcel for parcel in parcels if parcel is not None]
        token = os.urandom(8).hex()  # A key that was used before would give its old result.
        keys = [("tensorql", token, number) for number in range(len(sent))]
        with self._cluster_errors():
            futures = iter(
                self._client().map(_run_parcel, sent, key=keys, version=_version()) if sent else ()
            )
        return [None if parcel is None else next(futures) for parcel in parcels]

    def _result(self, task: Task[T], future: Any) -> T:
        with self._cluster_errors():
            while not future.done():
                try:
                    future.exception(timeout=_POLL_SECONDS)
                except TimeoutError:
                    self._threads()
            outcome: T | _Failure = future.result()
        return _explain(task, outcome) if isinstance(outcome, _Failure) else outcome

    @contextmanager
    def _cluster_errors(self) -> Iterator[None]:
        try:
            yield
        except TensorQLError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[:400]}"
            hints = []
            if isinstance(error, ImportError) or "deserializ" in cause:
                hints = ["install the same TensorQL and extras on the scheduler and on every worker"]
            raise TensorQLError(f"the cluster at '{self.address}' failed ({cause})", hints=hints) from error


@dataclass(frozen=True)
class _Failure:
    """Returned and not raised, so that the worker logs no traceback for a user's mistake."""

    worker: str
    message: str
    hints: tuple[str, ...]


def _version() -> str:
    return str(sys.modules["tensorql"].__version__)  # Importing the package would point up the layers.


def _run_parcel(parcel: bytes, version: str) -> Any:
    try:
        if version != _version():
            hint = f"install TensorQL {version} on every worker"
            raise TensorQLError(f"it has TensorQL {_version()}", hints=[hint])
        return run_task(pickle.loads(parcel))
    except TensorQLError as error:
        from distributed import get_worker

        return _Failure(get_worker().address, error.message, error.hints)


def _explain(task: Task[T], failure: _Failure) -> NoReturn:
    run_task(task)  # If the data are at fault, this raises what a run without a cluster would.
    hint = "every worker must see the same files at the same paths: use a shared file system, or a URL"
    message = f"the worker at {failure.worker} failed at what this process can do: {failure.message}"
    raise TensorQLError(message, hints=(*failure.hints, hint))


class _HoldsValues(Exception):
    pass


class _Packer(pickle.Pickler):
    live_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ArrayTensor):
            self.live_bytes += value.array.nbytes
        elif isinstance(value, MemoryBlob):
            self.live_bytes += value.size
        if self.live_bytes > _MAX_LIVE_BYTES or isinstance(value, TorchTensor | SlicedTensor):
            raise _HoldsValues
        return NotImplemented


def _parcel(task: Task[Any]) -> bytes | None:
    parcel = io.BytesIO()
    try:
        _Packer(parcel, pickle.HIGHEST_PROTOCOL).dump(task)
    except _HoldsValues:
        return None
    return parcel.getvalue()
