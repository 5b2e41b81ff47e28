"""`db.writer` and captures record into the store, one tensor at a time."""

from __future__ import annotations

import mmap
import os
from types import TracebackType

from tensorql.capture.recorder import Recorder, Row, warn
from tensorql.capture.replay import Replay
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.execution.session import Session, check_not_let
from tensorql.store.layout import checked_codec
from tensorql.store.transaction import Transaction
from tensorql.store.writer import SnapshotWriter


class StoreRecorder(Recorder):
    """A `StoreRecorder` streams tensors to the store.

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
    ) -> None:
        super().__init__(None if replay is None else Replay(replay, state.settings["kernel"]))
        self._state = state
        self._name = name
        self._replace = replace
        self._source = source
        self._codec = checked_codec(codec)
        self._transaction: Transaction | None = None
        self._process = os.getpid()

    def __enter__(self) -> StoreRecorder:
        if self._transaction is not None:
            raise TensorQLError(f"the writer of '{self._name}' is already open")
        check_not_let(self._name, self._state.lets)
        self._begin()
        self._torn = False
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

    def _keep(self, row: Row, tensor: Tensor) -> None:
        if self._transaction is None:
            raise TensorQLError("the writer is not open", hints=["use it as: with db.writer(NAME) as w:"])
        self._check_whole()
        self._torn = True
        self._writer.append(tensor, self._state.settings["kernel"])
        self._torn = False

    def is_in_child(self) -> bool:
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
        rows = self.rows
        messages = list(self.replay.warnings() if self.replay else ())
        if self._used_in_child[0]:
            forked = "forked processes, such as a DataLoader's workers"
            messages.append(f"'{self._name}' holds nothing of what ran in {forked}: they cannot record")
        if not rows:
            raise TensorQLError(f"no tensor was recorded, so '{self._name}' was not written", hints=messages)
        self._writer.commit(self._catalog(), self._source)
        if unread := {row.name: None for row in rows if row.columns["problem"]}:
            messages.append(f"these have no readable values, and stay unchecked: {some_of(list(unread))}")
        for message in messages:
            warn(message)
