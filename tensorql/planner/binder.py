"""Find what the names, paths and parameters of a statement mean, and build the leaves of its plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

import numpy as np

from tensorql.answer.summary import AnswerSummary
from tensorql.core.catalog import codes_of
from tensorql.core.errors import TensorQLError, did_you_mean, located, some_of
from tensorql.core.records import dataclass
from tensorql.core.secrets import path_without_secrets, without_secrets
from tensorql.core.snapshot import Snapshot
from tensorql.formats.source import open_source
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.names.placeholders import PLACEHOLDER
from tensorql.planner.comparison import Comparison
from tensorql.planner.filter import select_tensors
from tensorql.planner.graph_constants import without_graph_constants
from tensorql.planner.judged_values import JoinedValues
from tensorql.planner.listed_rows import with_lists_as_rows
from tensorql.planner.nodes import (
    LogicalFile,
    LogicalJoin,
    LogicalLive,
    LogicalPin,
    LogicalSeries,
    LogicalStored,
    LogicalSubset,
    LogicalView,
    LogicalWhere,
    SnapshotNode,
)
from tensorql.planner.options import Options, is_strict, read_options
from tensorql.planner.results import NamedResult
from tensorql.planner.series import matching_names, pinned, run_names, series_of
from tensorql.planner.source_hints import series_hints, series_warnings
from tensorql.planner.value_rows import with_value_rows, with_values_as_tensors
from tensorql.quantization.unpaired_scales import settle_unpaired_scales
from tensorql.relational.join import Join, across, alone, pair
from tensorql.store.store import Store
from tensorql.targets.conversion import conversion_of

MAX_LET_DEPTH = 50

Definitions = dict[int, tuple[str, bool]]
"""These are statements, each with whether it ran in strict mode, by a number that tells when it was given."""


@dataclass(frozen=True)
class Let:
    """A `Let` is a named path or view. It is opened anew on each use, with the names it saw when defined."""

    node: ast.Node
    parameters: Mapping[str, object]
    lets: Mapping[str, Let]
    depth: int = 0
    result: NamedResult | None = None
    """`result` is there if it names a statement's rows instead. Those are kept, and never made again."""
    definitions: Definitions | None = None
    """`definitions` holds the statements that define it anew, unless it rests on a Python object."""


@dataclass
class Binder:
    store: Store
    lets: Mapping[str, Let]
    settings: Mapping[str, Any]
    parameters: Mapping[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """`warnings` are those of the statement in hand. Each has its own list."""
    opened: dict[object, Snapshot] = field(default_factory=dict)
    """`opened` holds the sources that the script has opened since its last statement with an effect."""
    resolved: dict[int, tuple[Let, SnapshotNode]] = field(default_factory=dict)
    """`resolved` does the same for `let` names. Holding the definition keeps its id from being used again."""
    scanner: Callable[[], object] = object
    """`scanner` makes one for `align`, which must read values before a statement can be bound."""
    summary: AnswerSummary = field(default_factory=AnswerSummary)
    """`summary` holds what binding adds to the summary of the statement in hand."""
    may_be_gated: bool = False
    """`may_be_gated` says that a gate judges the rows, or could once `let` has named them."""
    stand_ins: dict[int, SnapshotNode] = field(default_factory=dict)
    """By the id of a syntax node, `stand_ins` holds what `align` has made of its snapshot."""

    def snapshot(self, node: ast.Node) -> SnapshotNode:
        """Return what a syntax node means. The snapshot's warnings become the statement's."""
        source = self.stand_ins.get(id(node)) or self._resolve(node, Let(node, self.parameters, self.lets))
        self.warnings.extend(source.snapshot.warnings)
        return source

    def other_snapshot(self, text: str) -> Snapshot:
        return self._other(text, Let(ast.Node(), self.parameters, self.lets))

    def _other(self, text: str, scope: Let) -> Snapshot:
        """Return the snapshot that a step or an option names: a name, a path, or `$parameter`."""
        given = scope.parameters.get(text[1:], text) if text.startswith("$") else text
        return self._name_or_source(given, scope).snapshot

    def subset(self, source: SnapshotNode, where: ast.Node | None) -> SnapshotNode:
        if where is None:
            return source
        return LogicalSubset(select_tensors(source.snapshot, where, self.warnings), source, where)

    def join(self, statement: ast.Statement) -> LogicalJoin:
        """Return the rows of the tensors, and those of the plain values and unread parts that it judges."""
        clauses = statement.clauses
        strict = is_strict(clauses.options, self.settings)
        sources = tuple(self.snapshot(node) for node in statement.snapshots)
        snapshots = [source.snapshot for source in sources]
        key = None
        if statement.across is not None:
            key = statement.across.name.lower()
            join = self._across(snapshots[0], statement.across)
        elif len(snapshots) == 1:
            join = alone(snapshots[0])
        else:
            ref, act = settle_unpaired_scales(*snapshots)
            ref, act = _each_beside_the_other(without_graph_constants, ref, act)
            ref, act = _each_beside_the_other(with_lists_as_rows, ref, act)
            if strict or clauses.expect:
                ref, act = _each_beside_the_other(with_values_as_tensors, ref, act)
            join = pair(ref, act)
        conversion = conversion_of(*map(_before_its_views, sources)) if len(sources) == 2 else None
        beside = JoinedValues(join, key, clauses.allow, conversion)
        judged = beside.judged_by(statement, strict)
        return LogicalJoin(sources, with_value_rows(join, judged), key, beside, judged)

    def rows(self, joined: LogicalJoin, clauses: ast.Clauses, options: Options) -> LogicalWhere:
        """Return the rows of a join that `where` selects and `allow` leaves."""
        return LogicalWhere(joined, clauses, Comparison.bind(joined.join, clauses, options, self.warnings))

    def comparison(self, statement: ast.Statement, accepted: Collection[str]) -> LogicalWhere:
        """Return the rows of a statement about one snapshot or two.

        `accepted` are the options that it takes.
        """
        options = read_options(statement.clauses.options, accepted)
        rows = self.rows(self.join(statement), statement.clauses, options)
        self.warnings.extend(rows.comparison.diff_warnings())
        return rows

    def names(self) -> list[str]:
        """Return the names of the snapshots."""
        return sorted({*self.lets, *self.store.names()} - set(self.result_names()))

    def result_names(self) -> list[str]:
        return sorted(name for name, let in self.lets.items() if let.result)

    def result(self, node: ast.Node) -> NamedResult | None:
        """Return the named result that a node means, if it means one."""
        name = getattr(node, "name", None)
        if isinstance(node, ast.Parameter):
            name = self.parameters.get(node.name)
        return self.lets[name].result if isinstance(name, str) and name in self.lets else None

    def _across(self, snapshot: Snapshot, coordinate: ast.Name) -> Join:
        key = coordinate.name.lower()
        catalog = snapshot.catalog
        if key not in ("step", "rank", "run"):
            hints = ["use across step, across rank or across run"]
            raise TensorQLError(f"cannot diff across '{key}'", coordinate.span, hints)
        join = across(snapshot, key)
        if not len(join):
            series = f"name a series of files, as in 'ckpt-{{{key}}}.safetensors'"
            hints = [] if key in catalog.optional else [series]
            raise TensorQLError(f"the snapshot has fewer than two values of {key}", coordinate.span, hints)
        if n_without := int((codes_of(catalog.column(key)) < 0).sum()):
            self.warnings.append(f"tensors without a {key} are left out: {n_without:,}")
        placed = np.flatnonzero(codes_of(catalog.column(key)) >= 0)
        if len(left_out := np.setdiff1d(placed, [join.ref_rows, join.act_rows])):
            labels = some_of([catalog.label(row) for row in left_out.tolist()])
            self.warnings.append(f"left out, with no other {key} to be compared with: {labels}")
        return join

    def _resolve(self, node: ast.Node, scope: Let) -> SnapshotNode:
        with located(node.span):
            match node:
                case ast.Name(name):
                    return self._named(name, scope)
                case ast.Literal(path):
                    return self._path(path, scope)
                case ast.Parameter():
                    return self._name_or_source(values.parameter_value(node, scope.parameters), scope)
                case ast.Pinned(inner, pins):
                    source = self._resolve(inner, scope)
                    return LogicalPin(pinned(source.snapshot, pins), source, pins)
                case ast.Runs(members):
                    return self._runs(members, scope)
            assert isinstance(node, ast.View)
            from tensorql.views.steps.apply import apply_steps

            source = self._resolve(node.snapshot, scope)
            viewed = apply_steps(source.snapshot, node.steps, lambda other: self._other(other, scope))
            return LogicalView(viewed, source, node.steps)

    def _runs(self, members: tuple[ast.Node, ...], scope: Let) -> SnapshotNode:
        sources = [self._resolve(member, scope) for member in members]
        short = [path_without_secrets(_run_name(member, scope.parameters)) for member in members]
        full = [without_secrets(unparse_source(member)) for member in members]
        runs = {run: (source.snapshot, {"run": run}) for run, source in zip(run_names(short, full), sources)}
        return LogicalSeries(series_of(runs), tuple(sources), ("run",))

    def _named_series(self, pattern: str, scope: Let) -> SnapshotNode | None:
        """Join the stored snapshots, and those of `let`, whose names fit a pattern such as `ckpt-{step}`."""
        if PLACEHOLDER.search(pattern) is None:
            return None
        found = matching_names(pattern, replace(self, lets=scope.lets).names())
        if not found:
            return None
        sources = {name: self._named(name, scope) for name in found}
        series = series_of({name: (sources[name].snapshot, at) for name, at in found.items()})
        return LogicalSeries(series, tuple(sources.values()), tuple(next(iter(found.values()))))

    def _name_or_source(self, given: object, scope: Let) -> SnapshotNode:
        if not isinstance(given, str):
            return self._source(given)
        if given in scope.lets or given in self.store:
            if os.path.exists(given):
                self.warnings.append(
                    f"'{given}' is read as a snapshot's name; write './{given}' for the path"
                )
            return self._named(given, scope)
        try:
            return self._source(str(given))
        except TensorQLError as error:
            if series := self._named_series(given, scope):
                return series
            error.hints = error.hints or tuple(did_you_mean(given, self.names()))
            raise

    def _named(self, name: str, scope: Let) -> SnapshotNode:
        if name in scope.lets and (result := scope.lets[name].result):
            raise TensorQLError(f"'{name}' is a result, not a snapshot", hints=_result_hints(name, result))
        if name in scope.lets:
            return self._let(scope.lets[name])
        if ("stored", name) not in self.opened:
            if name not in self.store:
                if series := self._named_series(name, scope):
                    return series
                raise TensorQLError(f"unknown snapshot '{name}'", hints=self._snapshot_hints(name))
            self.opened["stored", name] = self.store.open(name)
        return LogicalStored(self.opened["stored", name], name)

    def _let(self, let: Let) -> SnapshotNode:
        """Each is resolved once, or a chain in which each names the one before twice would take 2^n steps."""
        if id(let) not in self.resolved:
            self.resolved[id(let)] = (let, self._resolve(let.node, let))
        return self.resolved[id(let)][1]

    def _snapshot_hints(self, name: str) -> list[str]:
        if os.path.exists(name):
            return [f"a path needs quotes: {values.quoted(name)}"]
        known = [*self.names(), *self.result_names()]
        if name.lower() in ("tables", "snapshots"):
            return ["try: show snapshots"]
        if not known:
            return [f"there are none yet: ingest 'PATH' as {name}, or give a path in quotes"]
        return did_you_mean(name, known) or [f"known snapshots: {some_of(known, 8)}"]

    def _path(self, path: str, scope: Let) -> SnapshotNode:
        try:
            return self._source(path)
        except TensorQLError as error:
            with suppress(TensorQLError):  # The store's trouble must not hide the path's.
                names = replace(self, lets=scope.lets).names()
                if (path in names or matching_names(path, names)) and not os.path.exists(path):
                    error.hints = (
                        f"quotes mean a path; for the snapshot, write {unparse_source(ast.Name(path))}",
                    )
            raise

    def _source(self, source: object) -> SnapshotNode:
        path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
        key = id(source) if path is None else path
        if key not in self.opened:
            try:
                snapshot = open_source(source, self.store.resources)
            except TensorQLError as error:
                if path and ("*" in path or " is in both " in error.message):
                    error.hints = tuple(series_hints(path, self.store.resources)) or error.hints
                raise
            if path:
                snapshot = snapshot.warning(*series_warnings(path, snapshot.catalog, self.store.resources))
            # A live object can change between scripts, so its identity lasts for this one only.
            self.opened[key] = replace(snapshot, identity=snapshot.identity or object())
        if path is None:
            return LogicalLive(self.opened[key], type(source).__name__)
        return LogicalFile(self.opened[key], path)


def _before_its_views(node: SnapshotNode) -> Snapshot:
    """A view may skip the tensors in which a GGUF file holds settings."""
    return _before_its_views(node.input) if isinstance(node, LogicalView) else node.snapshot


def _each_beside_the_other(
    change: Callable[[Snapshot, Snapshot], Snapshot], ref: Snapshot, act: Snapshot
) -> tuple[Snapshot, Snapshot]:
    return change(ref, act), change(act, ref)


def _result_hints(name: str, result: NamedResult) -> list[str]:
    spelled = unparse_source(ast.Name(name))
    hints = [f"query its rows: from {spelled}", f"or choose tensors by it: where name in {spelled}"]
    paths = [node.path for node in result.root.walk() if isinstance(node, LogicalFile)]
    if len(paths) == 1:
        path = values.quoted(paths[0])
        hints.append(f"to name the tensors themselves: let {spelled} = {path}")
        hints.append(f"or to store them: drop {spelled}; ingest {path} as {spelled}")
    return hints


def _run_name(node: ast.Node, parameters: Mapping[str, object]) -> str:
    """Return the name or path that a member of a list is made from."""
    match node:
        case ast.Name(text) | ast.Literal(text):
            return str(text)
        case ast.Parameter(name):
            given = parameters[name]
            return str(os.fsdecode(given)) if isinstance(given, str | os.PathLike) else name
        case ast.View(inner) | ast.Pinned(inner):
            return _run_name(inner, parameters)
    return unparse_source(node)
