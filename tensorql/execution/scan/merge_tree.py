"""Partial results are merged as a tree, within a task, between tasks, and in a dask graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

FAN_IN = 64
"""One merge takes this many inputs."""

T = TypeVar("T")


class MergeTree(Generic[T]):
    """A `MergeTree` merges its inputs as soon as it has enough of them, so it holds only a few at a time.

    Its shape depends on the number of inputs alone. Every scheduler therefore gives the same bits.
    """

    def __init__(self, merge: Callable[[list[T]], T], in_pairs: bool = False) -> None:
        self._fan_in = 2 if in_pairs else FAN_IN
        self._merge = merge
        self._levels: list[list[T]] = [[]]

    def add(self, leaf: T) -> None:
        self._levels[0].append(leaf)
        depth = 0
        while len(self._levels[depth]) == self._fan_in:
            if depth + 1 == len(self._levels):
                self._levels.append([])
            self._levels[depth + 1].append(self._merge(self._levels[depth]))
            self._levels[depth] = []
            depth += 1

    def unmerged(self) -> list[T]:
        """Return what the root will merge, in the order of the leaves."""
        return [node for level in reversed(self._levels) for node in level]

    def root(self) -> T:
        return self._merge(self.unmerged())
