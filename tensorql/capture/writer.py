"""`db.writer` writes a snapshot one tensor at a time. Every framework's adapter records through it."""

from __future__ import annotations

import json
import mmap
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from numbers import Integral
from traceback import walk_stack
from types import TracebackType
from typing import Any, TypeVar, cast

import numpy as np

from tensorql.capture.distributed import whole
from tensorql.capture.names import Path, name_at, numbered, with_parts
from tensorql.capture.replay import Replay
from tensorql.core.boxes import Shape
from tensorql.core.catalog import COORDINATES, MAX_TENSORS, Catalog
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Undecodable
from tensorql.execution.session import Session, check_not_let
from tensorql.formats.live import is_tensor, tensor_of
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.store.layout import checked_codec
from tensorql.store.transaction import Transaction
from tensorql.store.writer import SnapshotWriter

KINDS = ("param", "buffer", "input", "output", "grad", "constant")
NOT_KEPT = "its values were not kept"

T = TypeVar("T")


@dataclass(eq=False)
class Row:
    """A row is a recorded tensor. Until the commit, an adapter may correct its columns and its place."""

    name: str
    dtype: DType
    shape: Shape
    columns: dict[str, Any]
    place: tuple[float, ...]
    """Execution order follows it. It starts as the number of rows that were recorded before."""
    equal_to: int | None = None
    """`equal_to` is the row of the replayed snapshot that holds its values, if they were not stored for that
    reason.
    """


class Writer:
    """A writer streams tensors to the store.

    Leaving its `with` block commits them, unless by an exception.
    """

    def __init__(
        self,
        state: Session,
        name: str,
        replace: bool = False,
        codec: str | None = None,
        *,
        replay: Snapshot | None = None,
        source: str = "a writer",
        keeps: Callable[[str], bool] | None = None,
        partners: Collection[str] = (),
    ) -> None:
        """`keeps` and `partners` serve `locate`.

        With `keeps`, values are stored only for the names that it accepts, and only if they are not the
        replayed snapshot's. `partners` are the other side's names.
        """
        self._state = state
        self._name = name
        self._replace = replace
        self._source = source
        self._codec = checked_codec(codec)
        self._replay = None if replay is None else Replay(replay, state.settings["kernel"])
        self._keeps = keeps
        self._partners = {*partners, *(() if replay is None else replay.catalog.name.tolist())}
        self._transaction: Transaction | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()

    def __enter__(self) -> Writer:
        if self._transaction is not None:
            raise TensorQLError(f"the writer of '{self._name}' is already open")
        check_not_let(self._name, self._state.lets)
        self._rows: list[Row] = []
        self._keys: set[tuple[object, ...]] = set()
        self._taps: Counter[tuple[object, ...]] = Counter()
        self._torn = False
        self._traced: Any = None
        self._process = os.getpid()
        self._used_in_child = mmap.mmap(-1, 1)  # Shared with forked processes.
        self._transaction = self._state.store.draft(self._name, self._replace, self._codec)
        self._writer = SnapshotWriter(self._transaction)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != self._process:
            return  # The files are the parent's, to commit or to delete.
        self._await_traced()
        with self._lock:
            transaction = self._transaction
            self._transaction = None
            assert transaction is not None
            try:
                if kind is None and self._traced and self._traced.error:
                    raise self._traced.error
                if kind is None:
                    self._commit()
            finally:
                transaction.close()

    def add(
        self,
        name: str,
        value: Any,
        *,
        step: int | None = None,
        rank: int | None = None,
        graph: int | None = None,
        kind: str | None = None,
        op: str | None = None,
        node: str | None = None,
        slot: int | None = None,
        inputs: Iterable[str] | None = None,
    ) -> None:
        """Copy an array or a tensor, from any device, now. The order of the calls is the execution order."""
        self._record(
            name,
            value,
            step=step,
            rank=rank,
            graph=graph,
            kind=kind,
            op=op,
            node=node,
            slot=slot,
            inputs=inputs,
        )

    def tap(self, name: str, value: T, **columns: Any) -> T:
        """Record `value`, and return what the run should go on with: under replay, the reference's value.

        It takes the options of `add`, and tuples or dicts of tensors. A repeated name gets `@1`, `@2`.
        """
        if self._in_child():
            return value
        if "jax" in sys.modules and self._transaction:
            from tensorql.capture.jax_tap import TracedTaps, is_traced

            if is_traced(value):
                self._traced = self._traced or TracedTaps()
                return cast(T, self._traced.tap(value, lambda known: self.tap(name, known, **columns)))
        self._await_traced()
        with self._lock:
            coordinates = tuple(columns.get(key) for key in COORDINATES)
            base = numbered(_text("a tensor's name", name), self._taps, coordinates)

        def tapped(keys: Path, part: Any) -> Any:
            if keys and not is_tensor(part):
                return part
            first = keys == (0,) and isinstance(value, list | tuple)
            row = self._record(base if first else name_at(base, keys), part, **columns)
            return self._replayed(row, part)

        return with_parts(value, tapped)

    def _record(self, name: str, value: Any, **given: Any) -> Row | None:
        """This is `add` for adapters. It returns None in a forked process."""
        if self._in_child():
            return None
        self._await_traced()
        columns = {key: _checked(key, item) for key, item in given.items() if item is not None}
        key = _text("a tensor's name", name), *(columns.get(key) for key in COORDINATES)
        _check_not_transformed(name, value)
        tensor = tensor_of(whole(value))
        equal_to = None
        if self._keeps:
            equal_to = self._replay.equal_row(name, columns, tensor) if self._replay else None
            if equal_to is not None or not self._keeps(name):
                tensor = Undecodable(tensor.dtype, tensor.shape, NOT_KEPT)
        with self._lock:
            if self._transaction is None:
                raise TensorQLError("the writer is not open", hints=["use it as: with db.writer(NAME) as w:"])
            self._check_whole()
            if key in self._keys:
                hint = "give each its own name, or its own step"
                raise TensorQLError(f"a tensor named '{name}' was already added", hints=[hint])
            if len(self._rows) >= MAX_TENSORS:
                raise TensorQLError(f"a snapshot can hold at most {MAX_TENSORS:,} tensors")
            self._torn = True
            self._writer.append(tensor, self._state.settings["kernel"])
            columns["problem"] = tensor.problem if isinstance(tensor, Undecodable) else None
            row = Row(name, tensor.dtype, tensor.shape, columns, (len(self._rows),), equal_to)
            self._rows.append(row)
            self._keys.add(key)
            self._torn = False
        return row

    def _replayed(self, row: Row | None, value: T) -> T:
        """Return what follows the recording of `value` as `row`: the reference's value if possible, else
        `value`.
        """
        if row is None or self._replay is None:
            return value
        is_equal = row.equal_to is not None
        replacement = value if is_equal else self._replay.replacement(row.name, row.columns, value)
        if replacement is None:
            return value
        row.columns["replayed"] = self._replay.mark
        return replacement

    def _await_traced(self) -> None:
        if self._traced:
            self._traced.wait()

    def _in_child(self) -> bool:
        """A forked process shares the open files, so a write from it would damage them."""
        if os.getpid() == self._process:
            return False
        if self._transaction is not None:
            self._used_in_child[0] = 1
        return True

    def _check_whole(self) -> None:
        if self._torn:
            raise TensorQLError(f"'{self._name}' cannot be completed, since writing a tensor failed midway")

    def _commit(self) -> None:
        self._check_whole()
        rows = self._rows
        messages = list(self._replay.warnings() if self._replay else ())
        if self._used_in_child[0]:
            forked = "forked processes, such as a DataLoader's workers"
            messages.append(f"'{self._name}' holds nothing of what ran in {forked}: they cannot record")
        if not rows:
            raise TensorQLError(f"no tensor was recorded, so '{self._name}' was not written", hints=messages)
        keys = sorted(set().union(*(row.columns for row in rows)))
        optional = {key: [row.columns.get(key) for row in rows] for key in keys}
        if "inputs" in optional:
            optional["inputs"] = [
                None if names is None else json.dumps(names) for names in optional["inputs"]
            ]
        seq = np.argsort(sorted(range(len(rows)), key=lambda at: rows[at].place))
        names, dtypes, shapes = zip(*((row.name, row.dtype, row.shape) for row in rows))
        self._writer.commit(Catalog.build(names, dtypes, shapes, seq=seq, **optional), self._source)
        if unread := {row.name: None for row in rows if row.columns["problem"] not in (None, NOT_KEPT)}:
            messages.append(f"these have no readable values, and stay unchecked: {some_of(list(unread))}")
        for message in messages:
            warn(message)


def warn(message: str) -> None:
    """Warn at the user's `with` statement, however many context managers lie between."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe())
    )
    ours = takewhile(("tensorql", "contextlib").__contains__, packages)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def _check_not_transformed(name: str, value: Any) -> None:
    if is_torch_tensor(value) and sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(value):
        raise TensorQLError(
            f"cannot record '{name}' inside torch.vmap or a torch.func transform, which hide its values",
            hints=["call the model on the batch itself; for gradients, use backward() and grads=True"],
        )


def _checked(key: str, given: Any) -> Any:
    if key in ("step", "rank", "graph", "slot"):
        if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < 1 << 63:
            raise TensorQLError(f"{key} must be a whole number from 0 up, not {given!r}")
        return int(given)
    if key in ("op", "node"):
        return _text(key, given)
    if key == "inputs":
        names = given if isinstance(given, list | tuple | set) else [given]
        return [_text("each of inputs", name) for name in names]
    if key != "kind":
        raise TensorQLError(
            f"unknown option '{key}'", hints=["use step, rank, graph, kind, op, node, slot or inputs"]
        )
    if given not in KINDS:
        raise TensorQLError(f"unknown kind {given!r}", hints=[f"use one of {', '.join(KINDS)}"])
    return given


def _text(what: str, given: object) -> Any:
    if not isinstance(given, str):
        raise TensorQLError(f"{what} must be text, not a {type(given).__name__}")
    return given
