"""`tql.locate`: record the reference, replay the port against it, and judge each step by its own error."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer, Culprit, Gate, Judgement, Sides
from tensorql.answer.summary import Located, TraceVerdict
from tensorql.capture.names import is_output
from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EXTRA
from tensorql.execution.executors.executor import Executor
from tensorql.execution.session import Session
from tensorql.locate.alignment import align
from tensorql.locate.findings import describe, origin_rows, places_in_port
from tensorql.locate.noise_floor import NoiseFloor
from tensorql.locate.outputs import Outputs, output_names
from tensorql.locate.runs import PortRuns, rows_where
from tensorql.locate.shared_steps import shared_steps
from tensorql.output.files import check_report_path, write_report
from tensorql.output.redaction import redacted
from tensorql.result import Result
from tensorql.runtimes.adapters import side_of
from tensorql.runtimes.side import Arguments, ModelSide
from tensorql.statements.shared.summary import summarise
from tensorql.store.scratch import scratch_store
from tensorql.trace.origins import Evidence, epsilons_of, find_origins
from tensorql.trace.verdict import too_little_paired


def locate(
    reference: Any,
    port: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ops: bool = False,
    store: str | os.PathLike[str] | Connection | None = None,
    into: str | os.PathLike[str] | None = None,
) -> Result:
    """Find every step at which `port` computes something other than `reference` does, beyond rounding.

    Each is a torch module, an ONNX model's path, or a function that takes `tap=`, and is called with `args`
    and `kwargs`. `reference` may also be a recorded snapshot. The rows are the steps where error is born.
    `ops` also judges the torch functions between modules. `store` keeps the runs for further queries.
    `into` writes a report, such as `locate.html`.
    """
    started = time.perf_counter()
    if into is not None:
        check_report_path(into)
    ref_side, port_side = side_of(reference, ops), side_of(port, ops)
    if port_side is None:
        hints = ["give a torch module, an ONNX model's path, or a function that takes tap="]
        hints.append("to compare two recorded runs, use: diff ref act having born")
        raise TensorQLError(f"locate must run the port, and cannot run a {type(port).__name__}", hints=hints)
    if isinstance(args, Mapping):
        raise TensorQLError("args is a tuple of positional arguments", hints=["pass a mapping as kwargs="])
    arguments = Arguments(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    with _connected(store) as db, _working_state(db, store is not None) as state:
        runs = PortRuns(state, arguments, kept=store is not None)
        with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
            warnings.simplefilter("always")
            answer = _located(runs, ref_side or _recorded(db, reference), port_side)
    answer.warnings = list(
        dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)
    )
    answer.summary.bytes_read = runs.bytes_read
    answer.summary.seconds = time.perf_counter() - started
    answer.sides = Sides((_title("the reference", reference), _title("the port", port)))
    answer = redacted(answer)
    if into is not None:
        write_report([answer], into)
    return Result(_NoQuery(), answer)  # type: ignore[arg-type]


def _title(role: str, side: object) -> str:
    if isinstance(side, str | os.PathLike):
        return f"{role} ({os.fspath(side)})"
    return f"{role} ({getattr(side, '__name__', type(side).__name__)})"


def _located(runs: PortRuns, reference: ModelSide | Snapshot, port: ModelSide) -> Answer:
    ref_side = reference if isinstance(reference, ModelSide) else None
    named = output_names(reference) if isinstance(reference, Snapshot) else []
    free = runs.record("port", port, keeps=lambda name: is_output(name) or name in named)
    if isinstance(reference, ModelSide):
        reference = runs.record("reference", reference, partners=free.catalog.name.tolist())
    reference = shared_steps(reference, free)

    def trial(replay: Snapshot | None) -> Snapshot:
        alike = set(free.catalog.name[np.isin(free.catalog.numel, reference.catalog.numel)].tolist())
        return runs.record("trial", port, replay, alike.__contains__)

    alignment = align(runs.state, reference, free, trial)
    alignment = replace(alignment, replay=alignment.replay.derived_from([reference], object()))
    replayed = alignment.as_reference(runs.record("replayed", port, alignment.replay))
    comparison, results = runs.compare(reference, replayed)
    join, evidence = comparison.join, Evidence.of(comparison, [(comparison.rows, results)])
    floor = NoiseFloor(runs, ref_side, port, reference, replayed, alignment)
    origins = find_origins(join, replace(evidence, floor=floor.of_steps(join, evidence)))

    answer, rows = Answer("locate", text="locate"), origin_rows(join, origins)
    summarise(answer, comparison, comparison, results, len(join), origins)
    outputs = Outputs.of(runs, reference, alignment.as_reference(free))
    trace = answer.summary.trace or TraceVerdict()
    if reason := too_little_paired(join, origins, comparison.rows):
        rows = []  # With so little to go by, the first pair that differs is no place of birth.
    elif not rows:
        epsilon = float(epsilons_of(join)[evidence.status > EXTRA].max(initial=0))
        reason = outputs.unpaired() or trace.reason or outputs.doubt(epsilon, floor.of_outputs)
    if reason:
        trace = replace(trace, verdict="undecided", reason=reason, origins=[])
    elif trace.verdict == "equal" and not outputs.equal:
        trace = replace(trace, verdict="rounding")
    answer.summary.trace = trace
    answer.summary.located = Located(
        paired=int((evidence.status > EXTRA).sum()),
        output_rel_l2=outputs.rel_l2,
        floor=floor.measured_in.name if floor.measured_in else None,
        view=alignment.view,
        snapshots=runs.names if runs.kept else {},
    )
    answer.table = describe(join, origins, rows, ref_side, port)
    answer.table |= places_in_port(join, rows, alignment.port_names)
    answer.gate = _gate(
        answer, trace, list(dict.fromkeys(join.catalog.name[evidence.status > EXTRA].tolist()))
    )
    return answer


def _gate(answer: Answer, trace: TraceVerdict, names: list[str]) -> Gate:
    failures = {row["name"]: row["change"] or row["detail"] or row["status"] for row in answer.rows()}
    if trace.verdict == "undecided":
        names, failures = [*names, "the verdict"], {"the verdict": f"undecided: {trace.reason}"}
    judgements = [Judgement(name, failures.get(name)) for name in names]
    culprit = next((Culprit(name, failure) for name, failure in failures.items()), None)
    return Gate("not born", len(names), len(failures), False, culprit, judgements.copy)


def _recorded(db: Connection, given: object) -> Snapshot:
    snapshot = db._snapshot(given)
    if snapshot is None or not snapshot.catalog.ordered:
        hint = "record it with db.capture or db.writer, or give a model or a function that takes tap="
        raise TensorQLError("the reference cannot be run, and records no execution order", hints=[hint])
    return rows_where(snapshot, ~np.isin(snapshot.catalog.column("kind"), ("grad", "buffer")))


@contextmanager
def _connected(store: str | os.PathLike[str] | Connection | None) -> Iterator[Connection]:
    if isinstance(store, Connection):
        yield store
    else:
        with connect(store) as db:
            yield db


@contextmanager
def _working_state(db: Connection, kept: bool) -> Iterator[Session]:
    if kept:
        yield db._state
    else:
        with scratch_store() as store:
            yield Session(store, Executor())


class _NoQuery:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        hint = "pass store=, and query the snapshots that it keeps"
        raise TensorQLError("the result of locate comes from runs, and has no plan", hints=[hint])
