"""Clients and caches are kept between reads, and freed by their owner."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


class Resources:
    """`Resources` holds the clients and caches of one owner: a connection's store, or a source opened without
    one.

    Handles refer to it. All that it holds can be made again, so they still work after `close`.
    """

    def __init__(self) -> None:
        self._held: dict[object, Any] = {}

    def get(self, kind: type[T]) -> T:
        """Return this owner's one instance of `kind`, made on first use."""
        found: T | None = self._held.get(kind)
        if found is None:
            found = self._held.setdefault(kind, kind())
        return found

    def memoized(self, function: Callable[..., T], maxsize: int) -> Callable[..., T]:
        """Return `function`, with this owner's cache of its most recent results."""
        found: Callable[..., T] | None = self._held.get(function)
        if found is None:
            found = self._held.setdefault(function, lru_cache(maxsize)(function))
        return found

    def close(self) -> None:
        self._held.clear()

    def __reduce__(self) -> tuple[Callable[[], Resources], tuple[()]]:
        """What it holds stays behind when a task travels."""
        return _worker_resources, ()


@cache
def _worker_resources() -> Resources:
    """A cluster's worker has no connection, so it is the owner for all the tasks that it is sent.

    If each task began afresh, it would connect, check blocks and inflate zip members all over again.
    """
    return Resources()
