"""A hook on a torch module that does not follow the module into its copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class ModuleHook:
    def __init__(
        self, module: Any, function: Callable[..., Any], register: Callable[..., Any], **options: bool
    ):
        self._module = module
        self._function = function
        self._copies: list[Any] = []
        self._handle = register(self, with_kwargs=True, **options)

    def __call__(self, module: Any, *arguments: Any) -> Any:
        return self._function(module, *arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        if id(self._module) in memo:
            self._copies.append(memo[id(self._module)])
        return ignore

    def __reduce__(self) -> tuple[Any, ...]:
        return _ignoring, ()

    def close(self) -> None:
        self._handle.remove()
        for copy in self._copies:
            for table in _TABLES:
                getattr(copy, table, {}).pop(self._handle.id, None)


def ignore(*arguments: object) -> None:
    """What a hook becomes in a copy or a pickle of its module."""


def _ignoring() -> Callable[..., None]:
    return ignore
