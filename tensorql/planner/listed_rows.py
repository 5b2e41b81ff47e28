"""A list of lists is one tensor if they happen to be equally long. Beside sequences, it is sequences too."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorql.core.snapshot import Snapshot


def with_lists_as_rows(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """Split each list of lists whose rows have namesakes in `other`, where it has none itself."""
    if snapshot.source_kind != "live" or snapshot.picked or snapshot.catalog.coordinates:
        return snapshot
    theirs = set(other.catalog.name.tolist())
    ours = snapshot.catalog.name.tolist()
    taken = set(ours)
    parts = []
    done = 0
    from tensorql.formats.live import ListOfLists
    from tensorql.views.operations.slice import sliced_along

    for row, name in enumerate(ours):
        if name in theirs or not isinstance(tensor := snapshot.tensor_at(row), ListOfLists):
            continue
        prefix = "" if tensor.is_bare else f"{name}."
        names = [f"{prefix}{number}" for number in range(tensor.shape[0])]
        if not theirs.isdisjoint(names) and taken.isdisjoint(names):
            rows = [sliced_along(tensor, 0, number) for number in range(len(names))]
            parts += [snapshot.take(np.arange(done, row)), Snapshot.of(names, rows)]
            done = row + 1
    if not parts:
        return snapshot
    split = Snapshot.concat([*parts, snapshot.take(np.arange(done, len(ours)))])
    return replace(split, catalog=replace(split.catalog, pinned=snapshot.catalog.pinned))
