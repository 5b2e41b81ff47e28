"""The runs of `locate` are written to one temporary file, which has no name and so cannot be left behind."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, TypeVar, cast

import numpy as np

from tensorql.capture.recorder import Recorder, Row
from tensorql.capture.replay import Replay, like
from tensorql.core.blob import Blob
from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import os_errors
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.live import tensor_of
from tensorql.io.atomic import write_all
from tensorql.locate.perturbation import shaken

_PIECE = 8 * BLOCK
_WRITING = "keep the runs of locate in the folder that TMPDIR names"
T = TypeVar("T")
Key = tuple[str, int]
"""A tensor of a run is known by its name and its step."""


class Tape(Blob):
    def __init__(self) -> None:
        with os_errors(_WRITING):
            self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            done += os.preadv(self._file.fileno(), [buffer[done:]], offset + done)

    def append(self, dtype: DType, shape: Shape, pieces: Iterable[Array]) -> Tensor:
        start = self.size
        with os_errors(_WRITING):
            for piece in pieces:
                write_all(self._file.fileno(), np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
                self.size += piece.nbytes
        return ByteTensor(dtype, shape, self, start)

    def copy(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Undecodable):
            return tensor
        starts = range(0, tensor.numel, _PIECE)
        pieces = (tensor.read_flat(start, min(tensor.numel, start + _PIECE)) for start in starts)
        return self.append(tensor.dtype, tensor.shape, pieces)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Plan:
    """A `Plan` says what one run is fed, and what is kept of it. Names are those of the side that runs."""

    feed: Snapshot | None = None
    keeps: Callable[[str], bool] = lambda name: True
    shake: Callable[[Row], float] = lambda row: 0.0
    """`shake` gives the relative size of random error to add to a step's value before the run goes on."""
    expected: frozenset[str] = frozenset()
    """`expected` holds the names of steps that the other side has."""
    seed: int = 0


class TapeRecorder(Recorder):
    def __init__(self, tape: Tape, plan: Plan) -> None:
        super().__init__(None if plan.feed is None else Replay(plan.feed, "auto"))
        self._tape = tape
        self._plan = plan
        self._tensors: dict[Row, Tensor] = {}
        self._rng = np.random.default_rng(plan.seed)

    def expects(self, name: str) -> bool:
        return name in self._plan.expected or super().expects(name)

    def record(self, name: str, value: Any, **given: Any) -> Row | None:
        """Every tensor gets a step, so that the runs of all runtimes pair."""
        return super().record(name, value, **given | {"step": given.get("step") or 0})

    def has(self, name: str) -> bool:
        return any(row.name == name for row in self.rows)

    def _keep(self, row: Row, tensor: Tensor) -> None:
        if self._plan.keeps(row.name):
            self._tensors[row] = self._tape.copy(tensor)
        else:
            row.columns["problem"] = "its values were not kept"
            self._tensors[row] = Undecodable(row.dtype, row.shape, row.columns["problem"])

    def replayed(self, row: Row | None, value: T) -> T:
        value = super().replayed(row, value)
        if row is None or not (size := self._plan.shake(row)):
            return value
        array = shaken(tensor_of(value), size, self._rng)
        return value if array is None else cast(T, like(value, array))

    def finish(self) -> tuple[Snapshot, dict[Key, dict[str, Any]]]:
        """Return the trace, and the facts of its steps."""
        self._await_traced()
        if self._traced and self._traced.error:
            raise self._traced.error
        self.rows = [row for row in self.rows if not row.is_withdrawn]
        tensors = [self._tensors[row] for row in self.rows]
        extents = Snapshot.of([row.name for row in self.rows], tensors).extents
        facts = {(row.name, row.columns["step"]): row.facts for row in self.rows}
        return Snapshot(self._catalog(), tensors.__getitem__, extents), facts


def tensors_by_key(trace: Snapshot) -> dict[Key, Tensor]:
    """Return the tensors that have values, in execution order."""
    catalog = trace.catalog
    steps = catalog.column("step").tolist()
    rows = (row for row in catalog.default_order.tolist() if catalog.readable[row])
    return {(catalog.name[row], steps[row]): trace.tensor(row) for row in rows}


def rows_where(trace: Snapshot, flags: Iterable[bool]) -> Snapshot:
    return trace.take(np.flatnonzero(np.fromiter(flags, bool)))
