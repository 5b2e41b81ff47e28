"""A writer is what `db.writer` and `db.capture` hand to the user's code."""

from __future__ import annotations

from collections.abc import Iterable
from types import TracebackType
from typing import Any, TypeVar

from tensorql.capture.store_recorder import StoreRecorder

T = TypeVar("T")


class Writer:
    """A writer streams tensors to the store.

    Leaving its `with` block commits them, unless by an exception.
    """

    def __init__(self, recorder: StoreRecorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> Writer:
        self._recorder.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._recorder.__exit__(kind, error, traceback)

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
        precision: object = None,
    ) -> None:
        """Copy an array or a tensor, from any device, now. The order of the calls is the execution order."""
        self._recorder.record(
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
            precision=precision,
        )

    def tap(self, name: str, value: T, **columns: Any) -> T:
        """Record `value`, and return what the run should go on with: under replay, the reference's value.

        It takes the options of `add`, and tuples or dicts of tensors. A repeated name gets `@1`, `@2`.
        """
        return self._recorder.tap(name, value, **columns)
