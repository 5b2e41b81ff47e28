"""`ingest` copies a snapshot into the store."""

from __future__ import annotations

import os
from contextlib import closing

from tensorql.answer.answer import Answer
from tensorql.core.errors import Span, TensorQLError, did_you_mean, located, some_of
from tensorql.core.records import dataclass
from tensorql.core.secrets import path_without_secrets
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import MIB, counted, format_size
from tensorql.execution.operators import Command
from tensorql.execution.physical import CostEstimate
from tensorql.execution.session import Session, check_not_let
from tensorql.execution.unchanged import find_sharing
from tensorql.language import ast, values
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import accept_only
from tensorql.planner.nodes import PlanNode, SnapshotNode
from tensorql.statements.shared.commands import one_row, target_of
from tensorql.statements.verbs.vacuum import what_waits
from tensorql.store.ingest import Plan, ingest, link_shared
from tensorql.store.layout import checked_codec
from tensorql.store.transaction import Transaction

_MAX_SOURCE_LENGTH = 1000
_OLDER_SNAPSHOTS = 16
_LEAST_LINKED_BYTES = MIB


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with"))
    name, span = target_of(statement)
    codec = _codec(statement.clauses.options)
    with located(span):
        check_not_let(name, binder.lets)
        binder.store.check_free(name, statement.replace)
    whole = binder.snapshot(statement.snapshots[0])
    source = binder.subset(whole, statement.clauses.where)
    catalog = whole.snapshot.catalog
    if not len(source.snapshot.catalog):
        reason = "'where' selects no tensor" if len(catalog) else "the source holds no tensor"
        place = statement.clauses.written.get("where", statement.snapshots[0].span)
        raise TensorQLError(f"there is nothing to ingest: {reason}", place, binder.warnings)
    _warn_of_unreadable(source.snapshot, binder.warnings)
    plan = Plan(source.snapshot, codec, binder.store.remote)
    origin = _origin(statement.snapshots[0], binder)
    skipped = int(catalog.nbytes[catalog.readable].sum()) - plan.nbytes
    return LogicalIngest(source, name, span, statement.replace, codec, origin, plan, skipped)


@dataclass(frozen=True, eq=False)
class LogicalIngest(Command):
    input: SnapshotNode
    name: str
    span: Span | None
    replaces: bool
    codec: str | None
    origin: str
    plan: Plan
    bytes_skipped: int

    def describe(self) -> str:
        return f"Ingest as {self.name}, codec {self.codec or 'none'}"

    def cost(self) -> CostEstimate:
        return CostEstimate(self.plan.n_tasks, self.plan.nbytes, self.bytes_skipped, self.plan.task_memory())

    def run(self, session: Session) -> Answer:
        with located(self.span):
            draft = session.store.draft(self.name, self.replaces, self.codec, self.input.snapshot.inputs)
        with closing(draft):
            plan = self._without_unchanged(session, draft)
            replaced = session.store.footprint(self.name)
            record = ingest(plan, draft, session.executor, self.origin)
        what = f"{counted(record.tensors, 'tensor')} ({format_size(record.nbytes)})"
        row = {"name": self.name, "tensors": record.tensors, "nbytes": record.nbytes}
        message = f"ingested {what} as {self.name}"
        if shared := int(plan.snapshot.catalog.nbytes[plan.sharing.rows].sum()):
            message += f"; {format_size(shared)} of it is unchanged, and takes no more space"
        if waiting := what_waits(replaced, "the replaced values"):
            message += f"; {waiting}"
        return one_row("ingest", row, message, bytes_read=plan.nbytes)

    def _without_unchanged(self, session: Session, draft: Transaction) -> Plan:
        snapshot = self.input.snapshot
        store = session.store
        can_link = not store.remote and self.plan.nbytes >= _LEAST_LINKED_BYTES
        older = list(store.newest(_OLDER_SNAPSHOTS, draft, _LEAST_LINKED_BYTES)) if can_link else []
        if not older and not snapshot.catalog.coordinates:
            return self.plan
        sharing = link_shared(find_sharing(snapshot, older, session.scanner()), draft)
        return Plan(snapshot, self.codec, store.remote, sharing)


def _codec(options: tuple[ast.Option, ...]) -> str | None:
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


def _origin(node: ast.Node, binder: Binder) -> str:
    """Return what `show snapshots` gives as the source."""
    match node:
        case ast.Parameter(name) if not isinstance(given := binder.parameters[name], str | os.PathLike):
            text = f"a Python {type(given).__name__}"
        case ast.Parameter(name):
            text = os.fsdecode(binder.parameters[name])  # type: ignore[arg-type]
        case ast.Literal(path):
            text = str(path)
        case _:
            text = " ".join(node.span.text.split()) if node.span else ""
    return path_without_secrets(text)[:_MAX_SOURCE_LENGTH]
