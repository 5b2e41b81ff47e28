"""`db.writer`: a snapshot written one tensor at a time."""

from __future__ import annotations

import sys
import threading
import warnings
from itertools import takewhile
from numbers import Integral
from traceback import walk_stack
from types import TracebackType
from typing import Any

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.catalog import MAX_TENSORS, Catalog
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.tensor import Undecodable
from tensorql.execution.session import Session, check_not_let
from tensorql.formats.live import tensor_of
from tensorql.store.layout import checked_codec
from tensorql.store.transaction import Transaction
from tensorql.store.writer import SnapshotWriter

KINDS = ("param", "buffer", "input", "output", "grad", "constant")


class Writer:
    """Streams tensors to the store. Leaving the `with` block commits them; an exception commits nothing."""

    def __init__(
        self,
        state: Session,
        name: str,
        replace: bool = False,
        codec: str | None = None,
        *,
        source: str = "a writer",
    ) -> None:
        self._state, self._name, self._replace, self._source = state, name, replace, source
        self._codec = checked_codec(codec)
        self._transaction: Transaction | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Writer:
        if self._transaction is not None:
            raise TensorQLError(f"the writer of '{self._name}' is already open")
        check_not_let(self._name, self._state.lets)
        self._rows: list[tuple[str, DType, Shape, dict[str, Any]]] = []
        self._keys: set[tuple[object, ...]] = set()
        self._torn = False
        self._transaction = self._state.store.draft(self._name, self._replace, self._codec)
        self._writer = SnapshotWriter(self._transaction)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._lock:
            transaction, self._transaction = self._transaction, None
            assert transaction is not None
            try:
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
    ) -> None:
        """Copy an array or a tensor, from any device, now. The order of the calls is the execution order."""
        integers = {"step": step, "rank": rank, "graph": graph, "slot": slot}
        columns = {key: _whole_number(key, given) for key, given in integers.items() if given is not None}
        columns |= {
            key: _text(key, given) for key, given in (("op", op), ("node", node)) if given is not None
        }
        if kind is not None and kind not in KINDS:
            raise TensorQLError(f"unknown kind {kind!r}", hints=[f"use one of {', '.join(KINDS)}"])
        key = _text("a tensor's name", name), *(columns.get(key) for key in ("step", "rank", "graph"))
        tensor = tensor_of(value)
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
            problem = tensor.problem if isinstance(tensor, Undecodable) else None
            columns |= {"kind": kind, "problem": problem}
            self._rows.append((name, tensor.dtype, tensor.shape, columns))
            self._keys.add(key)
            self._torn = False

    def _check_whole(self) -> None:
        if self._torn:
            raise TensorQLError(f"'{self._name}' cannot be completed, since writing a tensor failed midway")

    def _commit(self) -> None:
        self._check_whole()
        if not self._rows:
            raise TensorQLError(f"no tensor was recorded, so '{self._name}' was not written")
        names, dtypes, shapes, columns = zip(*self._rows)
        optional = {key: [row.get(key) for row in columns] for key in sorted(set().union(*columns))}
        catalog = Catalog.build(names, dtypes, shapes, seq=np.arange(len(names)), **optional)
        self._writer.commit(catalog, self._source)
        if unread := list(dict.fromkeys(catalog.name[~catalog.readable].tolist())):
            warn(f"these have no readable values, and stay unchecked: {some_of(unread)}")


def warn(message: str) -> None:
    """Warn at the user's `with` statement, however many context managers lie between."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe())
    )
    ours = takewhile(("tensorql", "contextlib").__contains__, packages)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def _whole_number(key: str, given: object) -> Any:
    if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < 1 << 63:
        raise TensorQLError(f"{key} must be a whole number from 0 up, not {given!r}")
    return int(given)


def _text(what: str, given: object) -> Any:
    if not isinstance(given, str):
        raise TensorQLError(f"{what} must be text, not a {type(given).__name__}")
    return given
