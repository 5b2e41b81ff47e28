"""`tql.locate` judges each step of a port on the same inputs as its reference, and then the real calls."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from tensorql.answer.answer import Sides as SideNames
from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError
from tensorql.locate.answer import answer_of
from tensorql.locate.opening import open_port, open_reference
from tensorql.locate.pipeline import compare
from tensorql.locate.runs import Runner
from tensorql.locate.selection import Selection
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Plan, Tape
from tensorql.output.files import check_report_path, write_report
from tensorql.output.progress import ProgressBar
from tensorql.output.redaction import redacted
from tensorql.result import Result, result_of
from tensorql.runtimes.randomness import RandomState
from tensorql.runtimes.runtime import Arguments, Request, Runtime
from tensorql.runtimes.torch.selection import Choice
from tensorql.trace.lineage import replay_mark
from tensorql.trace.precision import EXACT, precision_named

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
    text: str | None = None,
    runtime: str | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Find every step at which `port` computes something other than `reference` does, beyond its noise.

    Each is a module, a function, or the path of a model, and is called with `args` and `kwargs`. Without
    those, a language model gets the tokens of `text`, or seeded ones. `reference` may also be a recorded
    snapshot. The rows are the steps where error is born. `runtime` names what is to run the port.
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
    if text is not None and (arguments.args or arguments.kwargs):
        raise TensorQLError("give either a text or arguments, not both")
    declared = EXACT if precision is None else precision_named(precision)
    selection = Selection(include, exclude)
    random_state = RandomState()
    runtimes: list[Runtime] = []
    with ExitStack() as stack:
        db = store if isinstance(store, Connection) else stack.enter_context(connect(store))
        session = stack.enter_context(connect(os.devnull))._state
        tape = stack.enter_context(closing(Tape()))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        stack.enter_context(np.errstate(all="ignore"))
        warnings.simplefilter("always")
        try:
            request = Request(arguments, ops=ops, trust_remote_code=trust_remote_code)
            of_reference = open_reference(reference, request, db)
            runtimes += [of_reference] if isinstance(of_reference, Runtime) else []
            of_port, arguments = open_port(port, runtime, of_reference, request, text)
            runtimes.append(of_port)
            runner = Runner(session, tape, arguments, random_state, stack.enter_context(_progress()))
            conclusion = compare(
                runner, of_reference, of_port, declared, selection, None if store is None else db
            )
            answer = answer_of(conclusion, {} if store is None else _keep(db, conclusion.sides))
            random_state.restore()
        except BaseException:
            # An interrupt may have come while a run was putting things back.
            for each in runtimes:
                each.restore()
            random_state.restore()
            raise
        finally:
            for each in runtimes:
                each.close()
    ours = [each for each in caught if each.category is UserWarning]
    answer.warnings = list(dict.fromkeys(str(each.message) for each in ours))
    answer.summary.bytes_read = runner.bytes_read
    answer.summary.seconds = time.perf_counter() - started
    answer.sides = SideNames((_title("the reference", reference), _title("the port", port)))
    answer = redacted(answer)
    if into is not None:
        write_report([answer], into)
    return result_of(session, answer)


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


@contextmanager
def _progress() -> Iterator[Callable[[str, int], None]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda purpose, n_runs: None
        return
    with closing(ProgressBar(counts_bytes=False)) as bar:
        yield lambda purpose, n_runs: bar(purpose, n_runs, max(_USUAL_RUNS, n_runs + 2))
