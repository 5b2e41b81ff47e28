"""Finds a config's key in its new place, as `rope_theta` is found in `rope_parameters`."""

from __future__ import annotations

import re
from collections import defaultdict

from tensorql.plain.keys import Key
from tensorql.plain.libraries import successor_of
from tensorql.plain.pairs import Values, same


class Moves:
    def __init__(self, ref: Values, act: Values, by_another_version: bool) -> None:
        self._ref = ref
        self._act = act
        self._by_another_version = by_another_version
        self._keys = {name: key for name in act if (key := Key.of(name))}
        self._by_leaf: dict[str, list[str]] = defaultdict(list)
        self._new_by_value: dict[object, list[str]] = defaultdict(list)
        for name, key in self._keys.items():
            self._by_leaf[key.leaf].append(name)
            if name not in ref:
                self._new_by_value[act[name]].append(name)

    def new_place(self, name: str, key: Key) -> str | None:
        """The actual's name for a key of the reference that it lacks."""
        value = self._ref[name]
        same_leaf = [other for other in self._by_leaf[key.leaf] if self._is_of_same_model(key, other)]
        moved = [other for other in same_leaf if other not in self._ref]
        candidates = list(moved)
        if self._by_another_version:
            # A library may also merge two copies of a key, or rename one. Only the value shows that.
            copies = [*same_leaf, *self._by_leaf[successor_of(key)]]
            renamed = [other for other in self._new_by_value[value] if self._shares_a_word(key, other)]
            candidates += [other for other in (*copies, *renamed) if self._is_of_same_model(key, other)]
        equal = (other for other in candidates if same(value, self._act[other]))
        return next(equal, next(iter(moved), None))

    def successor(self, name: str, key: Key) -> str | None:
        """A new key that has taken over the value of one that the actual still has."""
        if not self._by_another_version or successor_of(key) == key.leaf:
            return None
        new = (other for other in self._by_leaf[successor_of(key)] if other not in self._ref)
        return next((other for other in new if same(self._ref[name], self._act[other])), None)

    def _is_of_same_model(self, key: Key, name: str) -> bool:
        """A key may move into a nested config, but not from one to another."""
        other = self._keys[name]
        return key.folder == other.folder and key.submodels == other.submodels[: len(key.submodels)]

    def _shares_a_word(self, key: Key, name: str) -> bool:
        return not _words(key.word).isdisjoint(_words(self._keys[name].path))


def _words(path: str) -> set[str]:
    return set(re.findall(r"[a-z]+", path.replace("rotary", "rope").lower()))
