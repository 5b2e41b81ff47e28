"""Choose which rows of a snapshot are compared across a coordinate, so that whatever vanishes is missing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorql.core.catalog import NULL, Catalog, codes_of
from tensorql.core.dtypes import UNKNOWN, Array
from tensorql.core.labels import NO_TENSORS, unlabelled
from tensorql.core.snapshot import Snapshot

_NO_ROWS = np.zeros(0, np.int64)


class RowSets(NamedTuple):
    """These are the rows at one value of the coordinate, and those that they are compared with, if any."""

    base: Array
    rows: Array
    example: int
    """`example` is a row that has this value."""


def with_vacant_places(snapshot: Snapshot) -> Catalog:
    """Return the catalog, followed by a nameless row for each member of a series that holds no tensors."""
    catalog = snapshot.catalog
    places = [unlabelled(label)[1] for label, reason in snapshot.unread.items() if reason == NO_TENSORS]
    if not places or not len(catalog):
        return catalog
    first = catalog.coordinates_at(0)
    count = len(places)
    columns = {key: [place.get(key, first.get(key)) for place in places] for key in catalog.coordinates}
    return Catalog.concat([catalog, Catalog.build([""] * count, [UNKNOWN] * count, [()] * count, **columns)])


def row_sets(catalog: Catalog, n_tensors: int, key: str, with_first: bool) -> Iterator[RowSets]:
    """The rows of `catalog` from `n_tensors` on stand for vacant places."""
    lane_keys = {"step": ("run", "graph", "rank"), "rank": ("run",), "run": ()}[key]
    lanes: dict[tuple[int, ...], dict[int, Array]] = {}
    examples = {}
    for (*place, value), rows in _grouped(catalog, *lane_keys, key).items():
        examples[value] = int(rows[0])
        if value != NULL:
            lanes.setdefault(tuple(place), {})[value] = rows[rows < n_tensors]
        elif with_first:
            yield RowSets(_NO_ROWS, rows[rows < n_tensors], examples[value])
    # Runs and graphs have steps of their own. So may ranks, but those that share one step must share all.
    schedules = {(lane[:2], frozenset(by_value)) for lane, by_value in lanes.items()}
    for lane, by_value in lanes.items():
        shared = (
            values for other, values in schedules if other == lane[:2] and not values.isdisjoint(by_value)
        )
        order = sorted(set().union(*shared))
        if key != "step":
            lowest = next((value for value in order if len(by_value[value])), order[0])
            order = [lowest, *(value for value in order if value != lowest)]
        base = _NO_ROWS
        for position, value in enumerate(order):
            rows = by_value.get(value, _NO_ROWS)
            if position or with_first:
                yield RowSets(base, rows, examples[value])
            if len(rows) and (key == "step" or not position):
                base = rows


def _grouped(catalog: Catalog, *keys: str) -> dict[tuple[int, ...], Array]:
    """Return the rows for each combination of these coordinates' codes."""
    columns = np.stack([codes_of(catalog.column(key)) for key in keys])
    order = np.lexsort(columns[::-1])
    groups = np.split(order, np.flatnonzero(np.diff(columns[:, order]).any(axis=0)) + 1)
    return {tuple(columns[:, rows[0]].tolist()): rows for rows in groups if len(rows)}
