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

from tensorql.aggregations.compiled import worthwhile
from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.catalog import MAX_TENSORS, Catalog
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.live import tensor_of
from tensorql.planner.binder import Session
from tensorql.statements.storing import check_not_let
from tensorql.store.chunks import Appender
from tensorql.store.layout import ArraySpec, checked_codec, longest_chunk, start_of, values_key
from tensorql.store.records import describe_blocks
from tensorql.store.transaction import Transaction

KINDS = ("param", "buffer", "input", "output", "grad", "constant")
_SLAB = 8 * BLOCK
_ONE_BLOCK = np.zeros(1, np.int64)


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
        self._draft: Transaction | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Writer:
        if self._draft is not None:
            raise TensorQLError(f"the writer of '{self._name}' is already open")
        check_not_let(self._name, self._state)
        self._rows: list[tuple[str, DType, Shape, int, int, dict[str, Any]]] = []
        self._keys: set[tuple[object, ...]] = set()
        self._arrays: dict[DType, Appender] = {}
        self._elements, self._torn = 0, False
        self._draft = self._state.store.draft(self._name, self._replace, self._codec)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._lock:
            draft, self._draft = self._draft, None
            assert draft is not None
            try:
                if kind is None:
                    self._commit(draft)
            finally:
                draft.close()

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
            if self._draft is None:
                raise TensorQLError("the writer is not open", hints=["use it as: with db.writer(NAME) as w:"])
            self._check_whole()
            if key in self._keys:
                hint = "give each its own name, or its own step"
                raise TensorQLError(f"a tensor named '{name}' was already added", hints=[hint])
            if len(self._rows) >= MAX_TENSORS:
                raise TensorQLError(f"a snapshot can hold at most {MAX_TENSORS:,} tensors")
            self._torn, first_block = True, self._draft.n_blocks
            problem = tensor.problem if isinstance(tensor, Undecodable) else None
            offset = self._write(self._draft, tensor) if problem is None and tensor.numel else 0
            columns |= {"kind": kind, "problem": problem}
            self._rows.append((name, tensor.dtype, tensor.shape, offset, first_block, columns))
            self._keys.add(key)
            self._torn = False

    def _write(self, draft: Transaction, tensor: Tensor) -> int:
        dtype, chunk = tensor.dtype, longest_chunk(tensor.dtype, draft.folder.remote)
        if dtype not in self._arrays:
            spec = ArraySpec(dtype.storage.name, 0, chunk, codec=self._codec)
            self._arrays[dtype] = draft.appender(values_key(dtype), spec)
        array = self._arrays[dtype]
        offset = start_of(tensor.numel, array.length, chunk)
        array.append(memoryview(bytes((offset - array.length) * dtype.itemsize)))
        self._elements += tensor.numel
        compiled = worthwhile(self._state.settings["kernel"], self._elements)
        for start in range(0, tensor.numel, _SLAB):
            values = tensor.read_flat(start, min(tensor.numel, start + _SLAB))
            blocks = (values[at : at + BLOCK] for at in range(0, len(values), BLOCK))
            draft.add_records(
                np.concatenate([describe_blocks(b, dtype, _ONE_BLOCK, compiled) for b in blocks])
            )
            array.append(values.view(np.uint8).data)
        return offset

    def _check_whole(self) -> None:
        if self._torn:
            raise TensorQLError(f"'{self._name}' cannot be completed, since writing a tensor failed midway")

    def _commit(self, draft: Transaction) -> None:
        self._check_whole()
        if not self._rows:
            raise TensorQLError(f"no tensor was recorded, so '{self._name}' was not written")
        names, dtypes, shapes, offsets, first_blocks, columns = zip(*self._rows)
        optional = {key: [row.get(key) for row in columns] for key in sorted(set().union(*columns))}
        catalog = Catalog.build(names, dtypes, shapes, seq=np.arange(len(names)), **optional)
        specs = {dtype: array.finish() for dtype, array in self._arrays.items()}
        draft.commit(catalog, np.array(offsets), np.array(first_blocks), specs, self._source)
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
