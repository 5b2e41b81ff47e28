"""Our `dataclass` is the standard one, but makes a class's methods only once the class is used.

The standard decorator compiles six methods for every class that is imported, which would be most of the time
of a small query. Here `frozen` makes a class hashable, and it is mypy that keeps its fields from changing.
"""

from __future__ import annotations

import dataclasses
import inspect
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

_MADE_LATER = ("__init__", "__match_args__", "__dataclass_params__", "__dataclass_fields__")

Declared = dict[str, tuple[Any, ...]]
"""For each field, this has its name, its annotation and any default, as `make_dataclass` takes them."""


class _OnFirstUse:
    def __init__(self, name: str, complete: partial[type]) -> None:
        self._name = name
        self._complete = complete

    def __get__(self, instance: object, owner: type) -> Any:
        made = vars(self._complete())[self._name]
        return made.__get__(instance, owner) if self._name == "__init__" else made


def _deferred(cls: Any = None, *, frozen: bool = False, eq: bool = True, kw_only: bool = False) -> Any:
    if cls is None:
        return partial(_deferred, frozen=frozen, eq=eq, kw_only=kw_only)
    complete = partial(_completed, cls, _take_fields(cls), frozen, kw_only)
    methods: dict[str, Any] = {"__repr__": _repr}
    if eq:
        methods |= {"__eq__": _eq, "__hash__": _hash if frozen else None}
    methods |= {name: _OnFirstUse(name, complete) for name in _MADE_LATER}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _take_fields(cls: type) -> Declared:
    declared: Declared = {}
    for name, annotation in inspect.get_annotations(cls).items():
        if "ClassVar" in str(annotation):
            continue
        default: Any = getattr(cls, name, dataclasses.MISSING)
        declared[name] = (name, annotation) if default is dataclasses.MISSING else (name, annotation, default)
        if isinstance(default, dataclasses.Field):
            delattr(cls, name)
            if default.default is not dataclasses.MISSING:
                setattr(cls, name, default.default)
    return declared


def _completed(cls: Any, declared: Declared, frozen: bool, kw_only: bool) -> Any:
    """A twin of the class is made whole first, so that no thread sees the class itself half made."""
    bases = [base for base in reversed(cls.__mro__[1:]) if dataclasses.is_dataclass(base)]
    inherited = {
        each.name: (each.name, each.type, copy(each)) for base in bases for each in dataclasses.fields(base)
    }
    members = {"__doc__": cls.__name__}  # Without one, the twin's signature would be worked out for it.
    if hasattr(cls, "__post_init__"):
        members["__post_init__"] = cls.__post_init__
    fields = (inherited | declared).values()
    twin: Any = dataclasses.make_dataclass(
        cls.__name__, fields, namespace=members, eq=False, repr=False, kw_only=kw_only
    )
    twin.__dataclass_params__.frozen = frozen  # A standard dataclass may inherit from ours.
    for name in _MADE_LATER:
        if isinstance(vars(cls)[name], _OnFirstUse):
            setattr(cls, name, vars(twin)[name])
    return cls


def _compared(record: Any) -> tuple[Any, ...]:
    return tuple(
        [getattr(record, each.name) for each in record.__dataclass_fields__.values() if each.compare]
    )


def _eq(record: Any, other: Any) -> Any:
    return _compared(record) == _compared(other) if type(record) is type(other) else NotImplemented


def _hash(record: Any) -> int:
    return hash(_compared(record))


def _repr(record: Any) -> str:
    shown = (each.name for each in dataclasses.fields(record) if each.repr)
    return f"{type(record).__qualname__}({', '.join(f'{name}={getattr(record, name)!r}' for name in shown)})"


if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
else:
    dataclass = _deferred
