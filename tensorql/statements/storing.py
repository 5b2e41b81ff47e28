"""`ingest`, `drop`, `verify` and `vacuum`."""

from __future__ import annotations

import os
from contextlib import closing

from tensorql.core.answer import Answer
from tensorql.core.errors import Span, TensorQLError, did_you_mean, located, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import counted, format_size
from tensorql.io.urls import without_secrets
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.planner.binder import Context, Session
from tensorql.planner.filter import select_tensors
from tensorql.statements.prepared import CostEstimate, Prepared, accept_only
from tensorql.store.ingest import Plan, ingest, verify
from tensorql.store.layout import checked_codec
from tensorql.store.vacuum import Cleared

_MAX_SOURCE_LENGTH = 1000


def prepare_ingest(statement: n.Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "with"))
    state, (name, span) = context.state, _target(statement)
    codec = _codec(statement.clauses.options)
    with located(span):
        check_not_let(name, state)
        state.store.check_free(name, statement.replace)
    whole = context.snapshot(statement.snapshots[0])
    snapshot = select_tensors(whole, statement.clauses.where, context.warnings)
    if not len(snapshot.catalog):
        reason = "'where' selects no tensor" if len(whole.catalog) else "the source holds no tensor"
        place = statement.clauses.written.get("where", statement.snapshots[0].span)
        raise TensorQLError(f"there is nothing to ingest: {reason}", place, context.warnings)
    _warn_of_unreadable(snapshot, context.warnings)
    plan = Plan(snapshot, codec, state.store.remote)

    def run() -> Answer:
        source = _origin(statement.snapshots[0], context)
        with located(span):
            draft = state.store.draft(name, statement.replace, codec)
        with closing(draft):
            record = ingest(plan, draft, state.executor, state.settings["kernel"], source)
        message = f"ingested {counted(record.tensors, 'tensor')} ({format_size(record.nbytes)}) as {name}"
        row = {"name": name, "tensors": record.tensors, "nbytes": record.nbytes}
        return _answer("ingest", row, message, bytes_read=plan.nbytes)

    def price() -> CostEstimate:
        steps = [
            f"read {counted(len(snapshot.catalog), 'tensor')}, hashing and summarising each block",
            f"write {counted(plan.n_tasks, 'chunk')} to '{state.store.location}', codec {codec or 'none'}",
            f"commit as '{name}'",
        ]
        skipped = int(whole.catalog.nbytes[whole.catalog.readable].sum()) - plan.nbytes
        return CostEstimate(steps, plan.n_tasks, plan.nbytes, skipped, plan.task_memory())

    return Prepared(run, price, has_effect=True)


def prepare_drop(statement: n.Statement, context: Context) -> Prepared:
    state, (name, span) = context.state, _target(statement)
    if name not in state.lets:
        with located(span):
            state.store.check_known(name)

    def run() -> Answer:
        if state.lets.pop(name, None):
            return _answer("drop", {"name": name, "nbytes": 0}, f"forgot {name}; no file was touched")
        with located(span):
            cleared = state.store.drop(name)
        freed = f"freed {format_size(cleared.nbytes)}"
        if cleared.in_use:
            freed = "another process is reading it, so a later vacuum will free its space"
        elif not cleared.removed:
            freed = "vacuum frees whatever is left of it"
        return _answer("drop", {"name": name, "nbytes": cleared.nbytes}, f"dropped {name}; {freed}")

    return Prepared(run, lambda: CostEstimate([f"remove '{name}'"]), has_effect=True)


def prepare_verify(statement: n.Statement, context: Context) -> Prepared:
    state, (name, span) = context.state, _target(statement)
    with located(span):
        if name in state.lets:
            raise TensorQLError(f"'{name}' is named by 'let'; only an ingested snapshot has digests")
        plan = Plan(state.store.open(name, thorough=True))

    def run() -> Answer:
        n_blocks, n_tensors = verify(plan, name, state.executor), len(plan.snapshot.catalog)
        checked = f"{counted(n_tensors, 'tensor')}, {counted(n_blocks, 'block')}, {format_size(plan.nbytes)}"
        row = {"name": name, "tensors": n_tensors, "blocks": n_blocks, "nbytes": plan.nbytes}
        return _answer("verify", row, f"{name} is intact: {checked}", bytes_read=plan.nbytes)

    def price() -> CostEstimate:
        steps = [f"hash every block of '{name}' and compare it with its digest"]
        return CostEstimate(steps, plan.n_tasks, plan.nbytes, 0, plan.task_memory())

    # An effect, so that `db.query("verify x")` raises at once although nobody looks at its rows.
    return Prepared(run, price, has_effect=True)


def prepare_vacuum(statement: n.Statement, context: Context) -> Prepared:
    def run() -> Answer:
        cleared = context.state.store.vacuum()
        return _answer("vacuum", vars(cleared), _vacuumed(cleared))

    return Prepared(run, lambda: CostEstimate(["delete snapshots that have no name, writer or reader"]), True)


def check_not_let(name: str, state: Session) -> None:
    """A `let` would hide a stored snapshot of the same name."""
    if isinstance(name, str) and name in state.lets:
        raise TensorQLError(f"'{name}' is already named by 'let'", hints=["drop it, or choose another name"])


def _vacuumed(cleared: Cleared) -> str:
    removed = f"cleared {counted(cleared.removed, 'unnamed snapshot')}; freed {format_size(cleared.nbytes)}"
    kept = f"; kept {cleared.in_use:,} that may still be in use" if cleared.in_use else ""
    return (removed if cleared.removed else "nothing to clear") + kept


def _answer(verb: str, row: dict[str, object], message: str, bytes_read: int = 0) -> Answer:
    table = {column: [value] for column, value in row.items()}
    return Answer(verb, table, {"bytes_read": bytes_read}, message=message)


def _target(statement: n.Statement) -> tuple[str, Span | None]:
    assert statement.target is not None
    return values.text(statement.target, "a snapshot's name"), statement.target.span


def _codec(options: tuple[n.Option, ...]) -> str | None:
    codec = None
    for option in options:
        if option.key != "codec":
            hints = did_you_mean(option.key, ["codec"]) or ["ingest takes only codec='zstd'"]
            raise TensorQLError(f"unknown option '{option.key}'", option.span, hints)
        with located(option.value.span):
            codec = checked_codec(values.constant(option.value))
    return codec


def _warn_of_unreadable(snapshot: Snapshot, warnings: list[str]) -> None:
    names = snapshot.catalog.name[~snapshot.catalog.readable].tolist()
    if names:
        count = counted(len(names), "tensor")
        warnings.append(f"the values of {count} cannot be read, and stay unchecked: {some_of(names)}")


def _origin(node: n.Node, context: Context) -> str:
    """What `show snapshots` gives as the source."""
    match node:
        case n.Parameter(name) if not isinstance(given := context.parameters[name], str | os.PathLike):
            text = f"a Python {type(given).__name__}"
        case n.Parameter(name):
            text = os.fsdecode(context.parameters[name])  # type: ignore[arg-type]
        case n.Literal(path):
            text = str(path)
        case _:
            text = " ".join(node.span.text.split()) if node.span else ""
    return without_secrets(text)[:_MAX_SOURCE_LENGTH]
