"""The catalogs of two traces say what feeds each row of their join."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.relational.join import Join

_NOT_COMPUTED = ("param", "constant", "value")


@dataclass(frozen=True)
class Lineage:
    """Each field has an entry for each row of the join."""

    lane: Sequence[object]
    """`lane` is equal for the rows of one process's run, through all its steps."""
    inputs: Sequence[Sequence[str] | None]
    """`inputs` is None where any earlier row of the lane may be an input."""
    replayed: Array
    """What follows a `replayed` row was fed the reference's value, and cannot inherit the row's error."""
    sibling: Sequence[int]
    """`sibling` is the previous output of the same call, or NULL."""

    @staticmethod
    def of(join: Join) -> Lineage:
        catalog = join.catalog
        lanes = [column.tolist() for key, column in join.coordinates.items() if key != "step"]
        of_ref, of_act = (
            join.of_side(side, join.side(side)[0].catalog.column("inputs"), None).tolist()
            for side in join.sides
        )
        steps = catalog.column("step")
        later = (steps > steps.min(initial=np.iinfo(np.int64).max)).tolist()
        inputs: list[Sequence[str] | None] = []
        for ours, theirs, kind, is_later in zip(of_ref, of_act, catalog.column("kind").tolist(), later):
            names = json.loads(ours or theirs) if ours or theirs else None
            if kind in _NOT_COMPUTED and not names:  # An optimiser computes a parameter from its gradient.
                names = []
            elif kind == "input" and is_later and not names:
                names = None  # A later step's input, such as a sampled token, may come from an earlier step.
            inputs.append(names)
        return Lineage(list(zip(*lanes)) or [()] * len(join), inputs, replayed_rows(join), _siblings(join))


def replay_mark(snapshot: Snapshot) -> str:
    """The mark tells the stored snapshot that this is, or is a view of, from any other."""
    identity = snapshot.identity
    while isinstance(identity, tuple) and identity:
        if identity[0] == "stored":
            return str(identity[1])
        identity = identity[0]
    return "unstored"


def replayed_rows(join: Join) -> Array:
    """Flag the rows after which both sides went on with the same value."""
    ref, act = (join.of_side(s, join.side(s)[0].catalog.column("replayed"), None) for s in join.sides)
    ref_source = np.where(np.equal(ref, np.array(None)), replay_mark(join.ref), ref)
    act_source = np.where(np.equal(act, np.array(None)), replay_mark(join.act), act)
    either = np.not_equal(ref, np.array(None)) | np.not_equal(act, np.array(None))
    return np.asarray(either & (ref_source == act_source), bool)


def _siblings(join: Join) -> list[int]:
    catalog = join.catalog
    siblings = [NULL] * len(join)
    latest: dict[tuple[object, ...], int] = {}
    nodes, slots, kinds = (catalog.column(key) for key in ("node", "slot", "kind"))
    coordinates = [column.tolist() for column in join.coordinates.values()]
    for row in np.flatnonzero((slots != NULL) & (kinds == "output")).tolist():
        call = nodes[row], catalog.name[row].partition(":")[0], *(column[row] for column in coordinates)
        siblings[row] = latest.get(call, NULL)
        latest[call] = row
    return siblings
