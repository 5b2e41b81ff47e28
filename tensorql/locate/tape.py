"""The runs of `locate` are written to one temporary file, which has no name and so cannot be left behind."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from itertools import pairwise
from tempfile import TemporaryFile
from typing import Any, TypeVar, cast

import numpy as np

from tensorql.capture.recorder import NOISE, WEIGHTS, Recorder, Row
from tensorql.capture.replay import Replay, like
from tensorql.core.blob import Blob
from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import os_errors
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, FlatTensor, Tensor, Undecodable
from tensorql.formats.live import tensor_of
from tensorql.io.atomic import write_all
from tensorql.locate.perturbation import shaken
from tensorql.runtimes.results import is_result
from tensorql.trace.precision import Precision, precision_named
from tensorql.trace.tokens.passes import first_call

_PIECE = 8 * BLOCK
_FIRST_ELEMENTS = 256
NOT_KEPT = "its values were not kept"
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
    shake: Callable[[Row], float | Array] = lambda row: 0.0
    """`shake` gives the relative size of random error to add to a step's value before the run goes on."""
    expected: frozenset[str] = frozenset()
    """`expected` holds the names of steps that the other side has."""
    seed: int = 0
    room: float = np.inf
    """Once a run has written this many bytes, it keeps only its results and its choices."""
    shake_of_saved: float = 0.0
    """This shakes each value that is saved for a backward pass by itself, as rounding it would."""


class TapeRecorder(Recorder):
    def __init__(self, tape: Tape, plan: Plan, replay: Replay | None = None) -> None:
        """`replay` gives the plan's values in a way of its own."""
        super().__init__(replay or (Replay(plan.feed, "auto") if plan.feed else None))
        self._tape = tape
        self._plan = plan
        self._tensors: dict[Row, Tensor] = {}
        self._start = tape.size
        self._latest: Tensor | None = None
        self._is_as_fed: set[Row] = set()
        self._rng = np.random.default_rng(plan.seed)

    def expects(self, name: str) -> bool:
        """A module may be called once on all tokens by one side, and once for each by the other."""
        names = name, first_call(name)
        return any(each in self._plan.expected or Recorder.expects(self, each) for each in names)

    def record(self, name: str, value: Any, **given: Any) -> Row | None:
        """Every tensor gets a step, so that the runs of all runtimes pair."""
        weights = given.pop(WEIGHTS, None)
        noise = given.pop(NOISE, None)
        row = super().record(name, value, **given | {"step": given.get("step") or 0})
        if row and weights:
            row.facts[WEIGHTS] = [weights] if isinstance(weights, str) else list(weights)
        if row and noise:
            row.facts[NOISE] = noise if isinstance(noise, Precision) else precision_named(noise)
        return row

    def has(self, name: str) -> bool:
        return any(row.name == name for row in self.rows)

    def _keep(self, row: Row, tensor: Tensor) -> None:
        """Values that are on the tape already, as those that were fed are, are not written again."""
        is_over = self._tape.size - self._start + tensor.numel * tensor.dtype.itemsize > self._plan.room
        if not self._plan.keeps(row.name) or (is_over and row.dtype.inexact and not is_result(row.name)):
            row.columns["problem"] = NOT_KEPT
            self._tensors[row] = Undecodable(row.dtype, row.shape, NOT_KEPT)
            return
        if tensor.numel <= BLOCK and not isinstance(tensor, Undecodable):  # It is read several times below.
            tensor = _Flat(tensor.dtype, tensor.shape, tensor.read_flat(0, tensor.numel))
        fed = self.replay.tensor(row.name, row.columns) if self.replay else None
        if fed is not None and _has_same_bytes(fed, tensor):
            self._tensors[row] = fed
            self._is_as_fed.add(row)
        elif self._latest is not None and _has_same_bytes(self._latest, tensor):
            self._tensors[row] = self._latest  # A module often returns what its last child did.
        else:
            self._latest = self._tape.copy(tensor)
            self._tensors[row] = self._latest

    def replayed(self, row: Row | None, value: T) -> T:
        if row is None:
            return value
        if self.replay and row in self._is_as_fed:
            row.columns["replayed"] = self.replay.mark
        else:
            value = super().replayed(row, value)
        size = self._plan.shake(row)
        array = shaken(tensor_of(value), size, self._rng) if np.any(size) else None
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


@dataclass(frozen=True, eq=False)
class _Flat(FlatTensor):
    dtype: DType
    shape: Shape
    stored: Array

    def read_flat(self, start: int, stop: int) -> Array:
        return self.stored[start:stop]


def _has_same_bytes(kept: Tensor, tensor: Tensor) -> bool:
    if isinstance(kept, Undecodable) or isinstance(tensor, Undecodable):
        return False
    if kept.dtype is not tensor.dtype or kept.shape != tensor.shape:
        return False
    # Most tensors that differ do so at once.
    edges = [0, *range(min(_FIRST_ELEMENTS, tensor.numel), tensor.numel, BLOCK), tensor.numel]
    for start, stop in pairwise(edges):
        ours, theirs = (each.read_flat(start, stop).view(np.uint8) for each in (kept, tensor))
        if not np.array_equal(ours, theirs):
            return False
    return True


def tensors_by_key(trace: Snapshot) -> dict[Key, Tensor]:
    """Return the tensors that have values, in execution order."""
    catalog = trace.catalog
    steps = catalog.column("step").tolist()
    rows = (row for row in catalog.default_order.tolist() if catalog.readable[row])
    return {(catalog.name[row], steps[row]): trace.tensor(row) for row in rows}


def rows_where(trace: Snapshot, flags: Iterable[bool]) -> Snapshot:
    return trace.take(np.flatnonzero(np.fromiter(flags, bool)))
