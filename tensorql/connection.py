"""These are the Python entry points."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.secrets import without_secrets
from tensorql.core.units import parse_size
from tensorql.execution.executors.executor import Executor
from tensorql.execution.session import Session
from tensorql.language import ast
from tensorql.planner.settings import checked_workers
from tensorql.result import Result
from tensorql.statements.call import statement_of_call
from tensorql.statements.outputs import check_outputs
from tensorql.statements.query import Query
from tensorql.statements.script import has_effect, run, run_script, statements_of, with_parameters
from tensorql.store.store import Store

if TYPE_CHECKING:
    from tensorql.capture.store_recorder import StoreRecorder
    from tensorql.capture.writer import Writer
    from tensorql.core.snapshot import Snapshot
    from tensorql.lazy import LazySnapshot
    from tensorql.runtimes.torch.selection import Choice

_DEFAULT_STORE = "tensorql.zarr"


class Connection:
    """A connection is a store, with its own settings, names and cached states. `connect` makes one."""

    def __init__(self, state: Session) -> None:
        self._state = state

    def query(self, text: str, /, **parameters: object) -> Result:
        """Bind and plan one statement. It runs when its result is first used, or now if it has an effect."""
        statements = statements_of(text, parameters)
        if len(statements) != 1:
            raise TensorQLError(
                f"query() takes one statement, not {len(statements)}", hints=["execute() runs a script"]
            )
        return self._planned(Query(self._state, statements[0], parameters))

    def execute(self, text: str, /, **parameters: object) -> list[Result]:
        """Run a script now. A gate that fails raises nothing: look at each result's `passed`."""
        statements = statements_of(text, parameters)
        answers = run_script(self._state, statements, parameters)
        return [
            Result(Query(self._state, statement, parameters), answer)
            for statement, answer in zip(statements, answers)
        ]

    def ingest(self, source: object, name: str, *, replace: bool = False, codec: str | None = None) -> Result:
        """Copy a path, URL, dict, list, state dict or torch module into the store."""
        options = () if codec is None else (ast.Option("codec", ast.Parameter("codec")),)
        statement = ast.Statement(
            "ingest",
            (ast.Parameter("source"),),
            ast.Parameter("name"),
            ast.Clauses(options=options),
            replace=replace,
        )
        return self._built(statement, {"source": source, "name": name, "codec": codec})

    def capture(
        self,
        model: Any,
        name: str,
        *,
        include: Choice = None,
        exclude: Choice = None,
        grads: bool | Literal["final"] = False,
        cache: bool = False,
        replace: bool = False,
        codec: str | None = None,
        ops: bool = False,
        replay: object = None,
        optimizer: Any = None,
        first_step: int = 0,
        eager: bool = False,
    ) -> AbstractContextManager[Writer]:
        """Inside this context, store the output of each module of a torch model, in execution order."""
        from tensorql.runtimes.torch.capture import capture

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
            ops=ops,
            optimizer=optimizer,
            first_step=first_step,
            eager=eager,
            replay=self._snapshot(replay),
        )

    def capture_onnx(
        self, model: Any, name: str, inputs: Any, replay: object = None, *, replace: bool = False
    ) -> dict[str, Any]:
        """Run an ONNX model on `inputs`, store each node's output, and return the model's outputs."""
        from tensorql.runtimes.onnx.recorder import OnnxModel

        loaded = OnnxModel(model)
        with self._recorder(name, replace, None, replay) as recorder:
            return loaded.record(recorder, loaded.feeds_of(inputs))

    def capture_jax(
        self,
        function: Any,
        name: str,
        /,
        *args: Any,
        replay: object = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Call a JAX function, store each equation's output, and return what the function returns."""
        from tensorql.runtimes.jax.recorder import JaxProgram

        with self._recorder(name, replace, None, replay) as recorder:
            return JaxProgram(function, args, kwargs).record(recorder)

    def writer(
        self, name: str, *, replace: bool = False, codec: str | None = None, replay: object = None
    ) -> Writer:
        """Return a context whose `add(name, array)` streams into a new snapshot, in execution order."""
        from tensorql.capture.writer import Writer

        return Writer(self._recorder(name, replace, codec, replay))

    def _recorder(self, name: str, replace: bool, codec: str | None, replay: object) -> StoreRecorder:
        from tensorql.capture.store_recorder import StoreRecorder

        return StoreRecorder(self._state, name, replace, codec, replay=self._snapshot(replay))

    def __getitem__(self, snapshot: str) -> LazySnapshot:
        """Return the lazy tensors of a snapshot: a name, a path, or text such as `run[step=3]`."""
        from tensorql.lazy import LazySnapshot

        node: ast.Node = ast.Parameter("snapshot")
        if isinstance(snapshot, str) and snapshot.endswith(("]", ")")) and snapshot not in self:
            node = statements_of(f"list {snapshot}", {})[0].snapshots[0]
        opened = self._state.binder({"snapshot": snapshot}).snapshot(node)
        return LazySnapshot(opened.snapshot, self._state.settings["kernel"])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._state.lets or name in self._state.store)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.names())

    def close(self) -> None:
        """Release the cache, and the cluster's client if this connection made it."""
        self._state.close()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorql.Connection to {without_secrets(self._state.store.location)}>"

    def _snapshot(self, given: Any) -> Snapshot | None:
        """Return what `db[given]` holds, for an option that takes a snapshot."""
        from tensorql.lazy import LazySnapshot

        if given is None:
            return None
        lazy = given if isinstance(given, LazySnapshot) else self[given]
        return lazy._snapshot

    def _built(self, statement: ast.Statement, parameters: Mapping[str, object], text: str = "") -> Result:
        """Run now a statement that was built from nodes: live tensors may change once the caller moves on."""
        query = Query(self._state, with_parameters(statement, parameters), parameters)
        check_outputs(self._state, [query.statement], parameters)
        return Result(query, run(dataclasses.replace(query.plan(), text=text), self._state))

    def _planned(self, query: Query) -> Result:
        check_outputs(self._state, [query.statement], query.parameters)
        plan = query.plan()
        return Result(query, run(plan, self._state) if has_effect(plan) else plan)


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
    workers = workers if workers is None else checked_workers(workers)
    memory = memory if memory is None else parse_size(memory)
    opened = Store(location)
    executor = Executor()
    if scheduler is not None:
        from tensorql.execution.executors.cluster import cluster_executor

        executor = cluster_executor(scheduler)
    state = Session(opened, executor)
    state.change("workers", workers)
    state.change("memory", memory)
    return Connection(state)


@dataclass(frozen=True)
class _Path:
    """This text is a path or a URL, and never a snapshot's name."""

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
    """Compare any two sources now, with no store.

    `options` are those of `with`, such as `atol`, other clauses such as `order_by`, and `against`.
    """
    return _compared("diff", ref, act, {"where": where, "allow": allow, "expect": expect}, options)


def why(
    ref: object,
    act: object,
    *,
    where: str | None = None,
    allow: str | None = None,
    expect: str | None = None,
    **options: object,
) -> Result:
    """Name the cause of each difference between two sources now. `options` are as in `diff`, and `base`."""
    return _compared("why", ref, act, {"where": where, "allow": allow, "expect": expect}, options)


def _compared(
    verb: str, ref: object, act: object, clauses: Mapping[str, object], options: Mapping[str, object]
) -> Result:
    statement, text = statement_of_call(verb, {**clauses, **options})
    sources = {"ref": ref, "act": act, "against": options.get("against")}
    paths = {key: _Path(source) for key, source in sources.items() if isinstance(source, str)}
    return connect(os.devnull)._built(statement, {**options, **sources, **paths}, text)
