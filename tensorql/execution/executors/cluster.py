"""Run tasks on a dask.distributed cluster."""

from __future__ import annotations

import io
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import field
from typing import Any, NoReturn

from tensorql.core.blob import MemoryBlob
from tensorql.core.errors import TensorQLError, require
from tensorql.core.records import dataclass
from tensorql.core.task import T, Task
from tensorql.core.tensor import ArrayTensor
from tensorql.core.units import KIB
from tensorql.execution.executors.executor import Executor, ThreadPool, run_task
from tensorql.formats.live import SlicedTensor
from tensorql.formats.live_torch import TorchTensor

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 30

_TASKS_PER_THREAD = 8
_POLL_SECONDS = 1.0
_MAX_LIVE_BYTES = 256 * KIB


def cluster_executor(scheduler: Any) -> Executor:
    """Make an executor for a scheduler's address, or for a `distributed.Client`, which stays the caller's to
    close.
    """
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
    """A `ClusterExecutor` sends tasks to a cluster's workers."""

    address: str = ""
    given: Any = None
    _own: Any = field(default=None, init=False, repr=False)

    def open_pool(self) -> ThreadPool:
        return ClusterPool(self)

    def close(self) -> None:
        own = self._own
        self._own = None
        if own is not None:
            own.close()

    def client(self) -> Any:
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


class ClusterPool(ThreadPool):
    """A task whose values are in this process's memory stays on its threads: sending them would cost more."""

    def __init__(self, executor: ClusterExecutor) -> None:
        super().__init__(executor)
        self._client = executor.client
        self._address = executor.address

    def window_size(self) -> int:
        return _TASKS_PER_THREAD * self._worker_threads()

    def submit(self, tasks: Sequence[Task[Any]]) -> list[Any]:
        self._executor.workers_for(max(task.memory for task in tasks))  # Refuses a budget that is too small.
        parcels = [_parcel(task) for task in tasks]
        sent = [parcel for parcel in parcels if parcel is not None]
        kept = [task for task, parcel in zip(tasks, parcels) if parcel is None]
        token = os.urandom(8).hex()  # A key that was used before would give its old result.
        keys = [("tensorql", token, number) for number in range(len(sent))]
        with self._cluster_errors():
            options = {"version": _version(), "kernel": self._executor.kernel}
            remote = iter(self._client().map(_run_parcel, sent, key=keys, **options) if sent else ())
        local = iter(super().submit(kept) if kept else ())
        return [next(local if parcel is None else remote) for parcel in parcels]

    def close(self, unfinished: Sequence[Any]) -> None:
        if remote := [future for future in unfinished if not isinstance(future, Future)]:
            with suppress(Exception):  # The cluster may be what failed.
                self._client().cancel(remote)
        super().close(unfinished)

    def result(self, task: Task[T], future: Any) -> T:
        if isinstance(future, Future):
            return super().result(task, future)
        with self._cluster_errors():
            while not future.done():
                try:
                    future.exception(timeout=_POLL_SECONDS)
                except TimeoutError:
                    self._worker_threads()
            outcome: T | _Failure = future.result()
        if isinstance(outcome, _Failure):
            _explain(task, outcome, self._executor.kernel)
        return outcome

    def _worker_threads(self) -> int:
        deadline = time.monotonic() + WORKER_WAIT_SECONDS
        with self._cluster_errors():
            while not (threads := sum(self._client().nthreads().values())):
                if getattr(self._client().cluster, "_adaptive", None):
                    return 1  # It starts workers only once it has tasks.
                if time.monotonic() > deadline:
                    hint = f"start one with: dask worker {self._address}"
                    raise TensorQLError(f"the cluster at '{self._address}' has no workers", hints=[hint])
                time.sleep(0.1)
        return int(threads)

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
            raise TensorQLError(f"the cluster at '{self._address}' failed ({cause})", hints=hints) from error


@dataclass(frozen=True)
class _Failure:
    """A failure is returned and not raised, so that the worker logs no traceback for a user's mistake."""

    worker: str
    message: str
    hints: tuple[str, ...]


def _version() -> str:
    return str(sys.modules["tensorql"].__version__)  # Importing the package would point up the layers.


def _run_parcel(parcel: bytes, version: str, kernel: str) -> Any:
    try:
        if version != _version():
            hint = f"install TensorQL {version} on every worker"
            raise TensorQLError(f"it has TensorQL {_version()}", hints=[hint])
        return run_task(pickle.loads(parcel), kernel)
    except TensorQLError as error:
        from distributed import get_worker

        return _Failure(get_worker().address, error.message, error.hints)


def _explain(task: Task[T], failure: _Failure, kernel: str) -> NoReturn:
    run_task(task, kernel)  # If the data are at fault, this raises what a run without a cluster would.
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
