"""The Python entry points."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.core.units import parse_size
from tensorql.execution.executor import Executor
from tensorql.language import ast as n
from tensorql.planner.binder import Context, Session
from tensorql.planner.settings import checked_workers
from tensorql.result import Result
from tensorql.statements.script import bind, run_script, statements_of
from tensorql.store.store import Store

if TYPE_CHECKING:
    from tensorql.capture.hooks import Choice
    from tensorql.capture.writer import Writer
    from tensorql.lazy import LazySnapshot

_DEFAULT_STORE = "tensorql.zarr"


class Connection:
    """A store, with this connection's settings, names and cached partials. Made by `connect`."""

    def __init__(self, state: Session) -> None:
        self._state = state

    def query(self, text: str, /, **parameters: object) -> Result:
        """Bind and plan one statement. It runs when its result is first used, or now if it has an effect."""
        statements = statements_of(text, parameters)
        if len(statements) != 1:
            raise TensorQLError(
                f"query() takes one statement, not {len(statements)}", hints=["execute() runs a script"]
            )
        self._state.cache.trim()
        bound = bind(statements[0], Context(self._state, parameters))
        if bound.has_effect:
            return self._finished(bound.run(), parameters)
        return Result(text, bound.run, lambda: self._explained(text, parameters))

    def execute(self, text: str, /, **parameters: object) -> list[Result]:
        """Run a script now. A gate that fails raises nothing: look at each result's `passed`."""
        return [self._finished(answer, parameters) for answer in self._stream(text, parameters)]

    def ingest(self, source: object, name: str, *, replace: bool = False, codec: str | None = None) -> Result:
        """Copy a path, URL, dict, list, state dict or torch module into the store."""
        text = (
            f"ingest $source as $name{' replace' * bool(replace)}{' with codec=$codec' * (codec is not None)}"
        )
        return self.query(text, source=source, name=name, codec=codec)

    def capture(
        self,
        model: Any,
        name: str,
        *,
        include: Choice = None,
        exclude: Choice = None,
        grads: bool = False,
        cache: bool = False,
        replace: bool = False,
        codec: str | None = None,
    ) -> AbstractContextManager[Writer]:
        """Inside this context, store the output of each module of a torch model, in execution order."""
        from tensorql.capture.hooks import capture

        return capture(
            self._state,
            model,
            name,
            include=include,
            exclude=exclude,
            grads=grads,
            cache=cache,
            replace=replace,
            codec=codec,
        )

    def writer(self, name: str, *, replace: bool = False, codec: str | None = None) -> Writer:
        """A context whose `add(name, array)` streams tensors into a new snapshot, in execution order."""
        from tensorql.capture.writer import Writer

        return Writer(self._state, name, replace=replace, codec=codec)

    def __getitem__(self, snapshot: str) -> LazySnapshot:
        """The lazy tensors of a snapshot: a name, a path, or text such as `run[step=3]`."""
        from tensorql.lazy import LazySnapshot

        node: n.Node = n.Parameter("snapshot")
        if isinstance(snapshot, str) and snapshot.endswith(("]", ")")) and snapshot not in self:
            node = statements_of(f"list {snapshot}", {})[0].snapshots[0]
        return LazySnapshot(Context(self._state, {"snapshot": snapshot}).snapshot(node))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._state.lets or name in self._state.store)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.names())

    def close(self) -> None:
        """Release the cache, and the cluster's client if this connection made it."""
        self._state.cache.entries.clear()
        self._state.store.close()
        self._state.executor.close()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorql.Connection to {self._state.store.location}>"

    def _stream(
        self, text: str, parameters: Mapping[str, object], origin: str | None = None
    ) -> Iterator[Answer]:
        return run_script(self._state, statements_of(text, parameters, origin), parameters)

    def _explained(self, text: str, parameters: Mapping[str, object]) -> Answer:
        return bind(statements_of(text, parameters)[0], Context(self._state, parameters)).explain()

    def _finished(self, answer: Answer, parameters: Mapping[str, object]) -> Result:
        result = Result(answer.text, lambda: answer, lambda: self._explained(answer.text, parameters))
        result._answer  # noqa: B018
        return result


def connect(
    store: str | os.PathLike[str] | None = None,
    *,
    scheduler: Any = None,
    workers: int | None = None,
    memory: int | str | None = None,
) -> Connection:
    """Connect to a store: a path or URL, else `TENSORQL_STORE`, else `./tensorql.zarr`.

    The first ingest creates it. `scheduler` is a dask scheduler's address or a `distributed.Client`.
    """
    if not isinstance(store, str | os.PathLike | None):
        raise TensorQLError(f"a store is a path or a URL, not {store!r}")
    location = os.fspath(store) if store is not None else os.environ.get("TENSORQL_STORE") or _DEFAULT_STORE
    workers, memory = (
        workers if workers is None else checked_workers(workers),
        memory if memory is None else parse_size(memory),
    )
    opened, executor = Store(location), Executor()
    if scheduler is not None:
        from tensorql.execution.cluster import cluster_executor

        executor = cluster_executor(scheduler)
    state = Session(opened, executor)
    state.change("workers", workers)
    state.change("memory", memory)
    return Connection(state)


@dataclass(frozen=True)
class _Path:
    """Text that is a path or a URL, and never a snapshot's name."""

    text: str

    def __fspath__(self) -> str:
        return self.text


def diff(
    ref: object,
    act: object,
    *,
    where: str | None = None,
    allow: str | None = None,
    expect: str | None = None,
    **options: object,
) -> Result:
    """Compare any two sources now, with no store. `options` are those of `with`, such as `atol`."""
    given = {key: value for key, value in options.items() if value is not None}
    listed = ", ".join(f"{key}=${key}" for key in given) or None
    clauses = {"where": where, "with": listed, "allow": allow, "expect": expect}
    text = "\n".join(
        ["diff $ref $act", *(f"{key} {clause}" for key, clause in clauses.items() if clause is not None)]
    )
    ref, act = (_Path(side) if isinstance(side, str) else side for side in (ref, act))
    result = connect(os.devnull).query(text, ref=ref, act=act, **given)
    result._answer  # noqa: B018  Live tensors may change once the caller has moved on.
    return result
