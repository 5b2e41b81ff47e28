"""`tql.locate` judges each step of a port on the same inputs as its reference, and then the real calls."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.answer.answer import Sides as SideNames
from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import MIB
from tensorql.locate.alignment import align
from tensorql.locate.answer import answer_of
from tensorql.locate.end_to_end import RealCalls
from tensorql.locate.results import pair_results, recorded_results
from tensorql.locate.runs import Run, Runner
from tensorql.locate.selection import Selection
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Plan, Tape, rows_where
from tensorql.locate.verdict import conclude
from tensorql.locate.weights import prove_weights
from tensorql.output.files import check_report_path, write_report
from tensorql.output.progress import ProgressBar
from tensorql.output.redaction import redacted
from tensorql.result import Result, result_of
from tensorql.runtimes.randomness import RandomState
from tensorql.runtimes.registry import runtime_of
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.torch.selection import Choice
from tensorql.trace.lineage import replay_mark
from tensorql.trace.precision import EXACT, Precision, precision_named

_SMALL_RUN = 32 * MIB
_USUAL_RUNS = 7
"""A sound port takes about this many runs. The progress bar makes room for more as they come."""


def locate(
    reference: Any,
    port: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ops: bool = False,
    store: str | os.PathLike[str] | Connection | None = None,
    into: str | os.PathLike[str] | None = None,
    precision: Any = None,
    include: Choice = None,
    exclude: Choice = None,
) -> Result:
    """Find every step at which `port` computes something other than `reference` does, beyond its noise.

    Each is a torch module, an ONNX model's path or a function, and is called with `args` and `kwargs`.
    `reference` may also be a recorded snapshot. The rows are the steps where error is born.
    `precision` declares arithmetic that the types do not show, such as `'tf32'` or `'int8'`. `include` and
    `exclude` choose steps, and `ops` adds the torch functions between modules. `store` keeps the runs for
    further queries, and `into` writes a report, such as `locate.html`.
    """
    started = time.perf_counter()
    if into is not None:
        check_report_path(into)
    if isinstance(args, Mapping):
        raise TensorQLError("args is a tuple of positional arguments", hints=["pass a mapping as kwargs="])
    arguments = Arguments(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    declared = EXACT if precision is None else precision_named(precision)
    selection = Selection(include, exclude)
    random_state = RandomState()
    runtimes: list[Runtime | None] = []
    with ExitStack() as stack:
        db = store if isinstance(store, Connection) else stack.enter_context(connect(store))
        session = stack.enter_context(connect(os.devnull))._state
        tape = stack.enter_context(closing(Tape()))
        runner = Runner(session, tape, arguments, random_state, stack.enter_context(_progress()))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        stack.enter_context(np.errstate(all="ignore"))
        warnings.simplefilter("always")
        try:
            runtimes = [runtime_of(side, arguments, ops) for side in (reference, port)]
            of_reference = runtimes[0] or _recorded(db, reference)
            of_port = runtimes[1] or _refuse(port)
            answer = _located(
                runner, of_reference, of_port, declared, selection, None if store is None else db
            )
            random_state.restore()
        except BaseException:
            # An interrupt may have come while a run was putting things back.
            for runtime in filter(None, runtimes):
                runtime.restore()
            random_state.restore()
            raise
    ours = [each for each in caught if each.category is UserWarning]
    answer.warnings = list(dict.fromkeys(str(each.message) for each in ours))
    answer.summary.bytes_read = runner.bytes_read
    answer.summary.seconds = time.perf_counter() - started
    answer.sides = SideNames((_title("the reference", reference), _title("the port", port)))
    answer = redacted(answer)
    if into is not None:
        write_report([answer], into)
    return result_of(session, answer)


def _located(
    runner: Runner,
    reference: Runtime | Snapshot,
    port: Runtime,
    declared: Precision,
    selection: Selection,
    db: Connection | None,
) -> Answer:
    # Each side is recorded before it is called untouched, since recording sees which parameters it writes to.
    port_run = runner.record(port, "recording the port", Plan())
    port_names = frozenset(port_run.trace.catalog.name)
    if isinstance(reference, Runtime):
        runtime = reference
        reference_run = _outline(runner, runtime, port_names)
    else:
        runtime = None
        reference_run = Run(reference, recorded_results(reference))
    port_run = _with_steps_of(runner, port, port_run, reference_run)
    reference_call = runner.call(runtime, reference_run) if runtime else None
    port_call = runner.call(port, port_run)
    port_results = port_run.results
    if runtime is None and {leaf.name for leaf in reference_run.results} <= port_names:
        port_results = reference_run.results
    compares_arguments = bool(runtime and runtime.can_change_arguments and port.can_change_arguments)
    results = pair_results(reference_run.results, port_results, selection.excludes, compares_arguments)
    alignment = align(runner, reference_run, port_run.trace, port, results)
    alignment = alignment.without(
        selection.left_out(reference_run.trace, runtime) - results.port_names.keys()
    )
    if db is not None:
        db.ingest(reference_run.values, "locate_reference", replace=True)  # It borrows no weight yet.
    weights = prove_weights(runtime, port, declared)
    weights.wrong = [pair for pair in weights.wrong if selection.chooses_module(pair.module, runtime)]
    sides = Sides(runner, runtime, port, reference_run, port_run, alignment, results, weights, declared)
    real_calls = RealCalls(sides, reference_call, port_call)
    conclusion = conclude(sides, real_calls)
    snapshots = {} if db is None else _keep(db, conclusion.sides)
    return answer_of(conclusion, real_calls.rel_l2(), snapshots)


def _outline(runner: Runner, reference: Runtime, port_names: frozenset[str]) -> Run:
    """A sound port is judged without the reference's own values, so a large run does not keep them yet."""
    record = partial(runner.record, reference, "recording the reference")
    run = record(Plan(expected=port_names, room=_SMALL_RUN))
    return replace(run, again=lambda: record(Plan(expected=port_names)))


def _with_steps_of(runner: Runner, port: Runtime, port_run: Run, reference_run: Run) -> Run:
    """A module's argument is a step only where code computed it. A port that lacks the code needs it."""
    ours = frozenset(reference_run.trace.catalog.name)
    theirs = set(port_run.trace.catalog.name)
    lacking = [name.removesuffix(":input") for name in ours - theirs if name.endswith(":input")]
    if any(name in theirs and port.module(name.partition("@")[0]) is not None for name in lacking):
        return runner.record(port, "recording the port", Plan(expected=ours))
    return port_run


def _keep(db: Connection, sides: Sides) -> dict[str, str]:
    """Store the port's free run, and the port as it is replayed on the reference's values."""
    reference = sides.reference_run.values
    replayed = sides.run_port("replaying the port", Plan(reference))
    db.ingest(sides.port_trace, "locate_port", replace=True)
    mark = replay_mark(db._state.store.open("locate_reference"))
    marks = [mark if own else None for own in replayed.catalog.column("replayed")]
    db.ingest(replayed.with_columns(replayed=marks), "locate_replayed", replace=True)
    return {role: f"locate_{role}" for role in ("reference", "port", "replayed")}


def _title(role: str, side: object) -> str:
    if isinstance(side, str | os.PathLike):
        return f"{role} ({os.fspath(side)})"
    return f"{role} ({getattr(side, '__name__', type(side).__name__)})"


def _refuse(port: object) -> NoReturn:
    hints = ["give a torch module, an ONNX model's path, or a function"]
    hints.append("to compare two recorded runs, use: diff ref act having born")
    raise TensorQLError(f"locate must run the port, and cannot run a {type(port).__name__}", hints=hints)


def _recorded(db: Connection, given: object) -> Snapshot:
    snapshot = db._snapshot(given)
    if snapshot is None or not snapshot.catalog.ordered:
        hint = "record it with db.capture or db.writer, or give a model or a function"
        raise TensorQLError("the reference cannot be run, and records no execution order", hints=[hint])
    steps = rows_where(snapshot, ~np.isin(snapshot.catalog.column("kind"), ("grad", "buffer")))
    numbers = steps.catalog.column("step").clip(min=0)
    return steps.with_columns(step=numbers - numbers.min(initial=np.iinfo(np.int64).max))


@contextmanager
def _progress() -> Iterator[Callable[[str, int], None]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda purpose, n_runs: None
        return
    with closing(ProgressBar(counts_bytes=False)) as bar:
        yield lambda purpose, n_runs: bar(purpose, n_runs, max(_USUAL_RUNS, n_runs + 2))
