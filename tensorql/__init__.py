"""TensorQL: are these two sets of tensors the same, and if not, where and why?

The names in `__all__` are the public API. They load on first use, so that `tensorql --help` starts fast.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorql.connection import Connection, connect, diff, why
    from tensorql.core.errors import TensorQLError
    from tensorql.impact.api import impact
    from tensorql.invariance.api import invariance
    from tensorql.locate.api import locate
    from tensorql.result import Result
    from tensorql.testing import assert_close

__version__ = "0.1.0"
__all__ = [
    "Connection",
    "Result",
    "TensorQLError",
    "__version__",
    "assert_close",
    "connect",
    "diff",
    "impact",
    "invariance",
    "locate",
    "why",
]

_HOMES = {
    "Connection": "connection",
    "connect": "connection",
    "diff": "connection",
    "why": "connection",
    "impact": "impact.api",
    "invariance": "invariance.api",
    "locate": "locate.api",
    "Result": "result",
    "TensorQLError": "core.errors",
    "assert_close": "testing",
    "load_ipython_extension": "magic",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "plugin"):
        return import_module(f"tensorql.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorql' has no attribute {name!r}")
    return getattr(import_module(f"tensorql.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)


class _Package(ModuleType):
    """Python binds each subpackage that it loads to its name here, where `locate` must stay the function."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
