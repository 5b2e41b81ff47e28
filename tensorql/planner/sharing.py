"""Find which requests of a script may share a scan. A statement meets only those on its own snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from tensorql.planner.request import Request


class SharedRequests:
    """Requests that differ only in their rows count as one, so a thousand gates on a pair are a few."""

    def __init__(self, requests: Iterable[Request]) -> None:
        alike: dict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            if request.join.identity is not None:
                alike[_pairing(request), request.calls, request.comparable.tobytes()].append(request)
        self._by_pairing: dict[Hashable, list[Request]] = defaultdict(list)
        self._statistics: dict[Hashable, list[Request]] = defaultdict(list)
        self._pairs: dict[Hashable, list[Request]] = defaultdict(list)
        for request in map(_union, alike.values()):
            self._by_pairing[_pairing(request)].append(request)
            for snapshot in _snapshots(request):
                if any(call.aggregation.only_side for call in request.calls):
                    self._statistics[snapshot].append(request)
                if not request.join.one_sided:
                    self._pairs[snapshot].append(request)

    def near(self, requests: Iterable[Request]) -> tuple[Request, ...]:
        """Return the requests that a scan for `requests` could serve, or be served by."""
        found: list[Request] = []
        for request in requests:
            pairs = self._pairs[request.join.ref.identity] if request.join.one_sided else []
            for scanned in (request, *pairs):
                found += self._by_pairing[_pairing(scanned)]
                found += (other for snapshot in _snapshots(scanned) for other in self._statistics[snapshot])
        return tuple(dict.fromkeys(found))


def _pairing(request: Request) -> Hashable:
    return request.join.identity, request.slices and request.slices.identity


def _snapshots(request: Request) -> list[Hashable]:
    return list(dict.fromkeys([request.join.ref.identity, request.join.act.identity]))


def _union(requests: list[Request]) -> Request:
    wanted = np.zeros(len(requests[0].join), bool)
    for request in requests:
        wanted[request.rows] = True
    n_elements = max(request.n_elements for request in requests)
    return replace(requests[0], rows=np.flatnonzero(wanted), n_elements=n_elements)
