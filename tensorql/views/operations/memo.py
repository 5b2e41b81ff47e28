"""A memo keeps the small results of long reads, such as the sums that every box of a softmax needs."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable

from tensorql.core.dtypes import Array
from tensorql.core.units import KIB, MIB

# All memos share one budget, so that memory does not grow with the number of tensors.
_BUDGET = 32 * MIB
# This many results stay whatever their size, or the two sides of a diff would keep evicting each other.
_ALWAYS_KEPT = 4


class Memo:
    """Its results go when it goes, and do not travel to other processes."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Array] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Memo], tuple[()]]:
        return Memo, ()

    def get(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        with self._lock:  # A second thread waits rather than repeat the read.
            if (result := self.results.get(key)) is None:
                result = compute()
                self.results[key] = result
                _LEDGER.enter(self, key, result.nbytes + KIB)
            return result


class _Ledger:
    """The ledger evicts the oldest results."""

    def __init__(self) -> None:
        self._entries: deque[tuple[weakref.ref[Memo], Hashable, int]] = deque()
        self._total = 0
        self._lock = threading.Lock()

    def enter(self, memo: Memo, key: Hashable, size: int) -> None:
        with self._lock:
            self._entries.append((weakref.ref(memo), key, size))
            self._total += size
            while self._total > _BUDGET and len(self._entries) > _ALWAYS_KEPT:
                owner, oldest, freed = self._entries.popleft()
                self._total -= freed
                if (alive := owner()) is not None:
                    del alive.results[oldest]


_LEDGER = _Ledger()
