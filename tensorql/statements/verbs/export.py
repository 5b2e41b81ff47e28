"""`export` writes a snapshot in another format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tensorql.answer.answer import Answer, Table
from tensorql.answer.summary import AnswerSummary
from tensorql.core.catalog import COORDINATES, NULL, Coordinate, codes_of, pins_text
from tensorql.core.errors import Span, TensorQLError, did_you_mean, located, some_of
from tensorql.core.labels import labelled, unlabelled
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import counted, format_size
from tensorql.execution.operators import Command
from tensorql.execution.physical import CostEstimate
from tensorql.execution.session import Session
from tensorql.formats.export.carried import Conversion, carried_values
from tensorql.formats.export.run import WRITERS, count_tasks, export
from tensorql.formats.export.target import check_target
from tensorql.formats.export.writer import TASK_MEMORY, FormatWriter
from tensorql.io.location import locate
from tensorql.language import ast, values
from tensorql.names.placeholders import PLACEHOLDER
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import accept_only
from tensorql.planner.nodes import LogicalView, PlanNode, SnapshotNode


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with"))
    assert statement.target is not None
    pattern = values.text(statement.target, "the path")
    span = statement.target.span
    with located(span):
        if locate(pattern).remote:
            raise TensorQLError(
                "export writes to local paths only", hints=["ingest can write to a store by URL"]
            )
        writer_type = _writer_type(pattern, statement.clauses.options)
    whole = binder.snapshot(statement.snapshots[0])
    source = binder.subset(whole, statement.clauses.where)
    snapshot = source.snapshot
    with located(statement.snapshots[0].span):
        _check_exportable(snapshot, binder.warnings)
        conversion = _conversion(whole, snapshot)
        writers = {}
        for path, part in _split(snapshot.take(snapshot.catalog.default_order), pattern):
            part = _without_lost_columns(part, writer_type, binder.warnings)
            writers[path] = writer_type(_without_lost_values(part, writer_type, conversion, binder.warnings))
    binder.warnings.extend(dict.fromkeys(text for writer in writers.values() for text in writer.warnings))
    protected = whole.snapshot.inputs
    if not binder.store.remote:
        protected += (str(binder.store.location),)
    held = int(whole.snapshot.catalog.nbytes[whole.snapshot.catalog.readable].sum())
    return LogicalExport(source, writer_type, writers, span, protected, held)


@dataclass(frozen=True, eq=False)
class LogicalExport(Command):
    input: SnapshotNode
    writer_type: type[FormatWriter]
    writers: Mapping[str, FormatWriter]
    """`writers` has one for each path."""
    span: Span | None
    protected: tuple[str, ...]
    """`protected` holds the paths that must not be overwritten."""
    bytes_before_where: int

    @property
    def _nbytes(self) -> int:
        return int(self.input.snapshot.catalog.nbytes.sum())

    def describe(self) -> str:
        return f"Export as {self.writer_type.name} to {some_of(list(self.writers))}"

    def cost(self) -> CostEstimate:
        n_tasks = sum(map(count_tasks, self.writers.values()))
        return CostEstimate(n_tasks, self._nbytes, self.bytes_before_where - self._nbytes, TASK_MEMORY)

    def run(self, session: Session) -> Answer:
        writers = self.writers
        targets = {path: os.path.realpath(locate(path).path) for path in writers}
        with located(self.span):
            for target in targets.values():
                check_target(target, self.writer_type.marker, self.protected)
        for path, writer in writers.items():
            export(writer, targets[path], session.executor, self.input.snapshot.inputs)
        table: Table = {
            "path": list(writers),
            "format": [self.writer_type.name] * len(writers),
            "tensors": [len(writer.catalog) for writer in writers.values()],
            "nbytes": [int(writer.catalog.nbytes.sum()) for writer in writers.values()],
        }
        what = f"{counted(len(self.input.snapshot.catalog), 'tensor')} ({format_size(self._nbytes)})"
        message = f"exported {what} to {some_of(list(writers))}"
        return Answer("export", table, AnswerSummary(bytes_read=self._nbytes), message=message)


def _writer_type(path: str, options: tuple[ast.Option, ...]) -> type[FormatWriter]:
    known = [f"use with format='…' and one of {', '.join(WRITERS)}"]
    chosen = None
    for option in options:
        if option.key != "format":
            raise TensorQLError(f"export has no option '{option.key}'", option.span, ["it takes format"])
        name = values.text(option.value, "format").lower()
        if (chosen := WRITERS.get(name)) is None:
            raise TensorQLError(
                f"export cannot write '{name}'", option.span, did_you_mean(name, WRITERS) or known
            )
    suffix = os.path.splitext(path.rstrip("/"))[1].lower()
    chosen = chosen or next((writer for writer in WRITERS.values() if writer.suffix == suffix), None)
    if chosen is None:
        raise TensorQLError(f"the name '{path}' does not say which format to write", hints=known)
    return chosen


def _check_exportable(snapshot: Snapshot, warnings: list[str]) -> None:
    catalog = snapshot.catalog
    if not len(catalog):
        raise TensorQLError("there is nothing to export: no tensor is selected", hints=warnings)
    if len(broken := np.flatnonzero(~catalog.readable)):
        names = some_of([catalog.label(row) for row in broken.tolist()])
        problem = catalog.column("problem")[broken[0]]
        hint = f"leave it out with: where name != {values.quoted(catalog.name[broken[0]])}"
        raise TensorQLError(f"cannot export {names}: {problem}", hints=[hint])


def _split(snapshot: Snapshot, pattern: str) -> Iterator[tuple[str, Snapshot]]:
    """Yield a path and its tensors for each value of the pattern's placeholders."""
    if (match := PLACEHOLDER.search(pattern)) is None:
        yield pattern, snapshot
        return
    column = snapshot.catalog.column(key := match[1])
    if (lacking := codes_of(column) == NULL).any():
        raise TensorQLError(f"'{snapshot.catalog.name[lacking.argmax()]}' has no {key} to put in the path")
    if PLACEHOLDER.match(pattern, match.end()):
        raise TensorQLError("the placeholders in the path need some text between them")
    values_at = _values_by(key, snapshot)
    for value in snapshot.catalog.values_of(key):
        if isinstance(value, str) and not _fits_in_a_name(value):
            hint = "a run takes its name from 'let': let a = 'PATH'; let b = 'PATH'; export a, b to …"
            raise TensorQLError(f"the run '{value}' cannot be part of a file's name", hints=[hint])
        part = snapshot.take(np.flatnonzero(column == value)).with_columns(**{key: None})
        part = replace(part, plain_values=values_at.get(None, {}) | values_at.get(value, {}), unread={})
        yield from _split(part, pattern.replace(match[0], str(value)))


def _fits_in_a_name(run: str) -> bool:
    return not (run.startswith((".", "~")) or "/" in run or PLACEHOLDER.search(run))


def _values_by(key: str, snapshot: Snapshot) -> dict[Coordinate | None, dict[str, PlainValue]]:
    """Return the plain values at each value of a coordinate, in one pass, as a series may be long."""
    groups: dict[Coordinate | None, dict[str, PlainValue]] = {}
    for label, value in snapshot.plain_values.items():
        name, place = unlabelled(label)
        group = groups.setdefault(place.pop(key, None), {})
        group[labelled(name, place)] = value
    return groups


def _without_lost_columns(snapshot: Snapshot, writer: type[FormatWriter], warnings: list[str]) -> Snapshot:
    lost = [
        key for key in snapshot.catalog.optional if key not in (*writer.kept_columns, "storage", "problem")
    ]
    for key in (key for key in lost if key in COORDINATES):
        if len(present := np.unique(codes_of(snapshot.catalog.column(key)))) > 1:
            dump = "" if key == "run" else ", or use with format='mindspore'"
            hints = [
                f"pin one, as in SNAPSHOT[{pins_text({key: snapshot.catalog.values_of(key)[-1]})}]",
                f"or put {{{key}}} in the path for a file each{dump}",
            ]
            raise TensorQLError(f"{writer.name} holds one {key}, and there are {len(present):,}", hints=hints)
        for value in snapshot.catalog.values_of(key):
            snapshot = snapshot.with_values_at(key, value)
    note = f"{writer.name} has no place for these columns, which are left out: {', '.join(sorted(lost))}"
    if lost and note not in warnings:
        warnings.append(note)
    return snapshot.with_columns(**dict.fromkeys(lost))


def _conversion(whole: SnapshotNode, exported: Snapshot) -> Conversion:
    nodes = [node for node in whole.walk() if isinstance(node, SnapshotNode)]
    source_names = {name for node in nodes if not node.inputs for name in node.snapshot.catalog.name}
    is_viewed = any(isinstance(node, LogicalView) for node in nodes)
    return Conversion(source_names, exported.catalog, is_viewed or source_names != set(exported.catalog.name))


def _without_lost_values(
    snapshot: Snapshot, writer: type[FormatWriter], conversion: Conversion, warnings: list[str]
) -> Snapshot:
    carried = carried_values(snapshot.plain_values, conversion) if writer.holds_metadata else {}
    names = dict.fromkeys(unlabelled(label)[0] for label in snapshot.plain_values)
    lost = [name for name in names if name not in carried and name != "metadata.format"]
    note = f"plain values are not exported: {some_of(lost)}"
    if lost and note not in warnings:
        warnings.append(note)
    return replace(snapshot, plain_values=carried)
