"""`tql.locate` judges each step of a port on the same inputs as its reference, and then the real calls."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tensorql.answer.answer import Sides as SideNames
from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError
from tensorql.locate.answer import add_errors_of_run, answer_of
from tensorql.locate.opening import open_port, open_reference
from tensorql.locate.pipeline import compare
from tensorql.locate.running import running, title_of
from tensorql.locate.selection import Selection
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Plan
from tensorql.result import Result
from tensorql.runtimes.runtime import Arguments, Request, Runtime
from tensorql.runtimes.torch.selection import Choice
from tensorql.trace.lineage import replay_mark
from tensorql.trace.precision import EXACT, precision_named

_USUAL_RUNS = 7
"""A sound port takes about this many runs."""


def locate(
    reference: Any,
    port: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ops: bool = False,
    grads: bool = False,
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
    `exclude` choose steps, and `ops` adds the torch functions between modules. `grads` adds the backward
    pass. `store` keeps the runs for further queries, and `into` writes a report, such as `locate.html`.
    """
    arguments = Arguments.of(args, kwargs)
    if text is not None and (arguments.args or arguments.kwargs):
        raise TensorQLError("give either a text or arguments, not both")
    declared = EXACT if precision is None else precision_named(precision)
    selection = Selection(include, exclude)
    with running(into, _USUAL_RUNS) as work, ExitStack() as stack:
        db = store if isinstance(store, Connection) else stack.enter_context(connect(store))
        request = Request(arguments, ops=ops, trust_remote_code=trust_remote_code)
        of_reference = open_reference(reference, request, db)
        work.runtimes += [of_reference] if isinstance(of_reference, Runtime) else []
        of_port, work.runner.arguments = open_port(port, runtime, of_reference, request, text)
        work.runtimes.append(of_port)
        kept = None if store is None else db
        conclusion = compare(work.runner, of_reference, of_port, declared, selection, kept, grads)
        answer = answer_of(conclusion, _keep(kept, conclusion.sides) if kept is not None else {})
        if into is not None:
            add_errors_of_run(answer, conclusion.sides)
    answer.sides = SideNames((title_of("the reference", reference), title_of("the port", port)))
    return work.result(answer)


def _keep(db: Connection, sides: Sides) -> dict[str, str]:
    """Store the port's free run, and the port as it is replayed on the reference's values."""
    reference = sides.reference_run.values
    replayed = sides.run_port("replaying the port", Plan(reference))
    db.ingest(sides.port_trace, "locate_port", replace=True)
    mark = replay_mark(db._state.store.open("locate_reference"))
    marks = [mark if own else None for own in replayed.catalog.column("replayed")]
    db.ingest(replayed.with_columns(replayed=marks), "locate_replayed", replace=True)
    return {role: f"locate_{role}" for role in ("reference", "port", "replayed")}
