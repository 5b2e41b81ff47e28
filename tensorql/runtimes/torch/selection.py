"""The `include` and `exclude` options of a capture."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.names.patterns import Pattern

Choice = str | type | Iterable[str | type] | None


class NameFilter:
    """Patterns for a tensor's name or its module's path, and module classes."""

    def __init__(self, option: str, given: Choice) -> None:
        self.option = option
        self.given = given is not None
        items: list[Any]
        if given is None:
            items = []
        elif isinstance(given, str | type) or not isinstance(given, Iterable):
            items = [given]
        else:
            items = list(given)
        if not all(isinstance(item, str | type) for item in items):
            raise TensorQLError(f"{option} takes patterns such as 'layers.*.mlp', or module classes")
        self._items = [Pattern(item) if isinstance(item, str) else item for item in items]
        self._used: set[Pattern | type] = set()

    def matches(self, name: str, path: str, module: Any) -> bool:
        found = {item for item in self._items if _matches(item, (name, path), module)}
        self._used |= found
        return bool(found)

    def unused(self) -> list[str]:
        idle = (item for item in self._items if item not in self._used)
        return [item.text if isinstance(item, Pattern) else item.__name__ for item in idle]


def _matches(item: Pattern | type, texts: tuple[str, ...], module: Any) -> bool:
    if isinstance(item, type):
        return isinstance(module, item)
    return any(item.match(text) is not None for text in texts)
