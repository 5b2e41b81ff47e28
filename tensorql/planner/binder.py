"""What statements run against: a connection's state, and one script's parameters and open snapshots."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorql.core.catalog import COORDINATES, NULL
from tensorql.core.errors import TensorQLError, did_you_mean, located, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.execution.cache import StateCache
from tensorql.execution.executor import Executor
from tensorql.execution.request import Request
from tensorql.execution.scanner import Scanner
from tensorql.formats.source import open_source
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.planner.settings import SETTINGS
from tensorql.store.store import Store

MAX_LET_DEPTH = 50


@dataclass(frozen=True)
class Let:
    """A named path or view. It is opened anew on each use, with the names it saw when it was defined."""

    node: n.Node
    parameters: Mapping[str, object]
    lets: Mapping[str, Let]
    depth: int = 0


@dataclass
class Session:
    store: Store
    executor: Executor
    settings: dict[str, Any] = field(default_factory=lambda: {k: s.default for k, s in SETTINGS.items()})
    lets: dict[str, Let] = field(default_factory=dict)
    cache: StateCache = field(default_factory=StateCache)

    def change(self, setting: str, value: Any) -> None:
        self.settings[setting] = value
        self.executor.workers, self.executor.memory = self.settings["workers"], self.settings["memory"]

    def names(self) -> list[str]:
        return sorted({*self.lets, *self.store.names()})


@dataclass
class Context:
    state: Session
    parameters: Mapping[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Of the statement in hand. Each has its own list."""
    opened: dict[object, Snapshot] = field(default_factory=dict)
    """Sources that the script has opened since its last statement with an effect."""
    announced: list[Request] = field(default_factory=list)

    @cached_property
    def scanner(self) -> Scanner:
        """Each statement has its own, which counts the bytes that it reads."""
        state = self.state
        return Scanner(
            state.executor, state.cache, state.settings["kernel"], state.settings["shortcuts"], self.announced
        )

    def snapshot(self, node: n.Node) -> Snapshot:
        """The snapshot that a syntax node means. Its warnings become the statement's."""
        snapshot = self._resolve(node, Let(node, self.parameters, self.state.lets))
        self.warnings.extend(snapshot.warnings)
        return snapshot

    def _resolve(self, node: n.Node, scope: Let) -> Snapshot:
        with located(node.span):
            match node:
                case n.Name(name):
                    return self._named(name, scope)
                case n.Literal(path):
                    return self._source(path)
                case n.Parameter():
                    return self._name_or_source(values.parameter_value(node, scope.parameters), scope)
                case n.Pinned(inner, pins):
                    return _pinned(self._resolve(inner, scope), pins)
            assert isinstance(node, n.View)
            from tensorql.views.steps import apply_steps

            base = self._resolve(node.snapshot, scope)
            return apply_steps(base, node.steps, lambda other: self._name_or_source(other, scope))

    def _name_or_source(self, given: object, scope: Let) -> Snapshot:
        if not isinstance(given, str):
            return self._source(given)
        if given in scope.lets or given in self.state.store:
            if os.path.exists(given):
                self.warnings.append(
                    f"'{given}' is read as a snapshot's name; write './{given}' for the path"
                )
            return self._named(given, scope)
        try:
            return self._source(str(given))
        except TensorQLError as error:
            error.hints = error.hints or tuple(did_you_mean(given, self.state.names()))
            raise

    def _named(self, name: str, scope: Let) -> Snapshot:
        if name in scope.lets:
            return self._resolve(scope.lets[name].node, scope.lets[name])
        if ("stored", name) not in self.opened:
            if name not in self.state.store:
                raise TensorQLError(f"unknown snapshot '{name}'", hints=self._snapshot_hints(name))
            self.opened["stored", name] = self.state.store.open(name)
        return self.opened["stored", name]

    def _snapshot_hints(self, name: str) -> list[str]:
        if os.path.exists(name):
            return [f"a path needs quotes: {values.quoted(name)}"]
        known = self.state.names()
        if not known:
            return [f"there are none yet: ingest 'PATH' as {name}, or give a path in quotes"]
        return did_you_mean(name, known) or [f"known snapshots: {some_of(known, 8)}"]

    def _source(self, source: object) -> Snapshot:
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in self.opened:
            snapshot = open_source(source, self.state.settings, self.state.store.resources)
            # A live object can change between scripts, so its identity lasts for this one only.
            self.opened[key] = replace(snapshot, identity=snapshot.identity or object())
        return self.opened[key]


def _pinned(snapshot: Snapshot, pins: tuple[n.Option, ...]) -> Snapshot:
    pinned = snapshot
    for pin in pins:
        if pin.key not in COORDINATES:
            raise TensorQLError(f"'{pin.key}' is not a coordinate", pin.span, ["pin step, rank or graph"])
        value, column = values.integer(pin.value, pin.key), pinned.catalog.column(pin.key)
        present = np.unique(column[column != NULL]).tolist()
        if value not in present:
            listed = ", ".join(map(str, present if len(present) <= 10 else [*present[:8], "…", present[-1]]))
            hint = f"it has {pin.key} {listed}" if present else f"it has no {pin.key} coordinate"
            raise TensorQLError(f"the snapshot has no {pin.key} {value}", pin.span, [hint])
        pinned = pinned.take(np.flatnonzero(column == value)).with_columns(**{pin.key: None})
        pinned = replace(
            pinned, catalog=replace(pinned.catalog, pinned={**pinned.catalog.pinned, pin.key: value})
        )
    return pinned.derived_from([snapshot], pins)
