"""Nested containers get flat names, in which keys and positions are joined with dots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.io.limits import MAX_HEADER_BYTES, check_size

MAX_DEPTH = 100
_FREE_REPEATS = 30_000
_REPEATS_FOR_EACH = 2
_USUAL_NAME_LENGTH = 100

Children = Callable[[Any], Iterable[tuple[object, Any]] | None]
"""`Children` gives the keys and values inside a container, or None for a leaf. A key of None adds no name."""


def leaves(
    root: object, children: Children, max_visits: int, folds_repeats: bool = False
) -> Iterator[tuple[str | None, Any]]:
    """Yield each leaf with its name, which is None for a bare one. A container inside itself is not entered.

    A few containers that share their items can unfold to billions. With `folds_repeats`, once repeats
    outnumber the rest, a container that was entered before is one leaf: text that says where that was.
    `children` must then keep the containers alive.
    """
    visits = 0
    name_bytes = 0
    allowance = _FREE_REPEATS
    within: set[int] = set()
    first_names: dict[int, str | None] = {}

    def visit(name: str | None, value: object, is_repeat: bool) -> Iterator[tuple[str | None, Any]]:
        nonlocal visits, name_bytes, allowance
        visits += 1
        name_bytes += len(name or "")
        allowance += -(1 + len(name or "") // _USUAL_NAME_LENGTH) if is_repeat else _REPEATS_FOR_EACH
        if visits > max_visits:
            raise TensorQLError(f"it unfolds to more than the limit of {max_visits:,} values")
        check_size(name_bytes, "the text of its names", 10 * MAX_HEADER_BYTES)
        if id(value) in within:
            return
        if (inside := children(value)) is None:
            yield name, value
            return
        was_entered = id(value) in first_names
        if was_entered and allowance < 0:
            yield name, f"the same as '{first_names[id(value)]}'"
            return
        if folds_repeats:
            first_names.setdefault(id(value), name)
        if len(within) >= MAX_DEPTH:
            raise TensorQLError(f"it is nested more than {MAX_DEPTH} levels deep")
        within.add(id(value))
        for key, child in inside:
            yield from visit(dotted(name, key), child, was_entered)
        within.remove(id(value))

    return visit(None, root, False)


def dotted(parent: str | None, key: object) -> str | None:
    if key is None:
        return parent
    return str(key) if parent is None else f"{parent}.{key}"
