"""A session holds what a connection keeps between statements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.execution.cache import StateCache
from tensorql.execution.executors.executor import Executor
from tensorql.execution.scan.scanner import Scanner
from tensorql.planner.binder import Binder, Let
from tensorql.planner.settings import SETTINGS
from tensorql.store.store import Store


@dataclass
class Session:
    store: Store
    executor: Executor
    settings: dict[str, Any] = field(default_factory=lambda: {k: s.default for k, s in SETTINGS.items()})
    lets: dict[str, Let] = field(default_factory=dict)
    cache: StateCache = field(default_factory=StateCache)

    def __post_init__(self) -> None:
        self.executor.kernel = self.settings["kernel"]

    def change(self, setting: str, value: Any) -> None:
        self.settings[setting] = value
        self.executor.workers = self.settings["workers"]
        self.executor.memory = self.settings["memory"]
        self.executor.kernel = self.settings["kernel"]

    def names(self) -> list[str]:
        return self.binder().names()

    def binder(self, parameters: Mapping[str, object] | None = None) -> Binder:
        return Binder(self.store, self.lets, self.settings, parameters or {}, scanner=self.scanner)

    def scanner(self) -> Scanner:
        """Each statement has its own, which counts the bytes that it reads."""
        self.executor.kept = sum(let.result.nbytes for let in self.lets.values() if let.result)
        return Scanner(self.executor, self.cache, self.settings["shortcuts"])

    def close(self) -> None:
        self.cache.entries.clear()
        self.store.close()
        self.executor.close()


def check_not_let(name: str, lets: Mapping[str, Let]) -> None:
    """A `let` would hide a stored snapshot of the same name."""
    if isinstance(name, str) and name in lets:
        raise TensorQLError(f"'{name}' is already named by 'let'", hints=["drop it, or choose another name"])
