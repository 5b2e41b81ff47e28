"""Find a config's key in its new place, as `rope_theta` is found in `rope_parameters`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from tensorql.core.parts import PlainValue
from tensorql.plain.keys import Key, documents_of
from tensorql.plain.libraries import may_move, successor_of
from tensorql.plain.pairs import Values, same


class Moves:
    def __init__(self, ref: Values, act: Values, by_another_version: bool) -> None:
        self._ref = ref
        self._act = act
        self._by_another_version = by_another_version
        self._keys = {name: key for name in act if (key := Key.of(name))}
        self._documents = documents_of(self._keys)
        self._by_leaf: dict[str, list[str]] = defaultdict(list)
        self._new_by_word: dict[tuple[str, PlainValue], list[str]] = defaultdict(list)
        for name, key in self._keys.items():
            self._by_leaf[key.leaf].append(name)
            for word in _words(key.path) if name not in ref else ():
                self._new_by_word[word, act[name]].append(name)

    def new_place(self, name: str, key: Key) -> str | None:
        """Return the actual's name for a key of the reference that it lacks."""
        value = self._ref[name]
        new = (other for other in self._by_leaf[key.leaf] if other not in self._ref)
        moved = [other for other in new if self._may_move(key, other)]
        equal = (
            other for other in chain(moved, self._other_names(key, value)) if same(value, self._act[other])
        )
        return next(equal, next(iter(moved), None))

    def equal_elsewhere(self, name: str, key: Key) -> str | None:
        """Return the new place of a key that the actual has left as null, if its value is the same there."""
        place = self.new_place(name, key)
        return place if place is not None and same(self._ref[name], self._act[place]) else None

    def successor(self, name: str, key: Key) -> str | None:
        """Return a new key that has taken over the value of one that the actual still has."""
        if not self._by_another_version or successor_of(key) == key.leaf:
            return None
        new = (other for other in self._by_leaf[successor_of(key)] if other not in self._ref)
        return next((other for other in new if same(self._ref[name], self._act[other])), None)

    def _other_names(self, key: Key, value: PlainValue) -> Iterator[str]:
        """A later version may merge two copies of a key, or rename one. Only the value can show that."""
        if not self._by_another_version:
            return
        groups = [self._new_by_word[word, value] for word in _words(key.word)]
        if not self._is_of_lost_config(key):
            groups += [self._by_leaf[key.leaf], self._by_leaf[successor_of(key)]]
        yield from (other for other in chain(*groups) if self._may_move(key, other))

    def _is_of_lost_config(self, key: Key) -> bool:
        """A library merges a tokenizer's files, but a config that is gone is lost whatever repeats it."""
        return "config" in key.document and (key.folder, key.document) not in self._documents

    def _may_move(self, key: Key, name: str) -> bool:
        """A key may move into a section or out of one. Only another version renames a section."""
        other = self._keys[name]
        in_same_model = key.folder == other.folder and key.submodels == other.submodels[: len(key.submodels)]
        if not in_same_model or not may_move(key, other):
            return False
        return self._by_another_version or key.sections <= other.sections or key.sections >= other.sections


def _words(path: str) -> list[str]:
    return re.findall(r"[a-z]+", path.lower().replace("rotary", "rope"))
