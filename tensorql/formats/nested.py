"""Nested containers as flat names: keys and positions joined with dots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.io.limits import MAX_HEADER_BYTES, check_size

MAX_DEPTH = 100

Children = Callable[[Any], Iterable[tuple[object, Any]] | None]
"""The keys and values inside a container; None for a leaf. A key of None adds nothing to the name."""


def leaves(root: object, children: Children, max_visits: int) -> Iterator[tuple[str | None, Any]]:
    """Each leaf with its name, which is None for a bare one. A container inside itself is not entered."""
    visits = name_bytes = 0
    within: set[int] = set()

    def visit(name: str | None, value: object) -> Iterator[tuple[str | None, Any]]:
        nonlocal visits, name_bytes
        visits, name_bytes = visits + 1, name_bytes + len(name or "")
        if visits > max_visits:
            raise TensorQLError(f"it unfolds to more than the limit of {max_visits:,} values")
        check_size(name_bytes, "the text of its names", 10 * MAX_HEADER_BYTES)
        if id(value) in within:
            return
        if (inside := children(value)) is None:
            yield name, value
            return
        if len(within) >= MAX_DEPTH:
            raise TensorQLError(f"it is nested more than {MAX_DEPTH} levels deep")
        within.add(id(value))
        for key, child in inside:
            yield from visit(dotted(name, key), child)
        within.remove(id(value))

    return visit(None, root)


def dotted(parent: str | None, key: object) -> str | None:
    if key is None:
        return parent
    return str(key) if parent is None else f"{parent}.{key}"
