"""Only one side of a comparison may have activation scales and zero points."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Undecodable
from tensorql.quantization.activations import SCALE_KIND, ZERO_POINT_KIND, flaw_of

_NOUNS = {SCALE_KIND: "activation scale", ZERO_POINT_KIND: "activation zero point"}


@dataclass(frozen=True)
class _Unpaired:
    sound: list[int]
    flawed: dict[int, str]
    """`flawed` gives the reason for one row at each name and place that the other side lacks."""


def settle_unpaired_scales(ref: Snapshot, act: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return the two sides as they are to be paired. This reads the values of such tensors, which are tiny.

    A sound one is left out, since an unquantised model has nothing to compare it with. A flawed one gets
    an unreadable partner: its row is then `unchecked`, which `allow extra` does not accept.
    """
    if ref.picked and act.picked:
        return ref, act
    of_act = _unpaired(act, ref, "actual")
    # An actual that is quantised too has lost whatever only the reference has.
    of_ref = _Unpaired([], {}) if _is_quantized(act) else _unpaired(ref, act, "reference")
    return _settled(ref, of_ref, act, of_act, "ref"), _settled(act, of_act, ref, of_ref, "act")


def _marked_rows(snapshot: Snapshot) -> list[int]:
    kinds = snapshot.catalog.optional.get("kind")
    return [] if kinds is None else np.flatnonzero(np.isin(kinds, list(_NOUNS))).tolist()


def _is_quantized(snapshot: Snapshot) -> bool:
    return "storage" in snapshot.catalog.optional or bool(_marked_rows(snapshot))


def _shared_coordinates(snapshot: Snapshot, other: Snapshot) -> list[str]:
    return [key for key in snapshot.catalog.coordinates if key in other.catalog.coordinates]


def _unpaired(snapshot: Snapshot, other: Snapshot, side: str) -> _Unpaired:
    marked = _marked_rows(snapshot)
    if not marked:
        return _Unpaired([], {})
    shared = _shared_coordinates(snapshot, other)
    keys = snapshot.catalog.keys(shared)
    paired = set(other.catalog.keys(shared))
    rows = [row for row in marked if keys[row] not in paired]
    flaws: dict[Hashable, tuple[int, str]] = {}
    for row in rows:
        kind = snapshot.catalog.optional["kind"][row]
        if flaw := flaw_of(snapshot.tensor_at(row), kind):
            flaws[keys[row]] = row, f"only the {side} has this {_NOUNS[kind]}, and it {flaw}"
    return _Unpaired([row for row in rows if keys[row] not in flaws], dict(flaws.values()))


def _settled(snapshot: Snapshot, own: _Unpaired, other: Snapshot, others: _Unpaired, side: str) -> Snapshot:
    if not own.sound and not others.flawed:
        return snapshot
    result = snapshot.take(np.delete(np.arange(len(snapshot.catalog)), own.sound))
    if others.flawed:
        both = Snapshot.concat([result, _partners(result, other, others.flawed)])
        result = replace(both, catalog=replace(both.catalog, pinned=snapshot.catalog.pinned))
    return result.derived_from([snapshot, other], ("unpaired scales", side))


def _partners(snapshot: Snapshot, other: Snapshot, reasons: dict[int, str]) -> Snapshot:
    """Return rows to follow those of `snapshot`, which pair with these rows of `other`."""
    theirs = other.catalog.take(np.array(list(reasons)))
    tensors = [
        Undecodable(theirs.dtype(at), theirs.shape[at], reason) for at, reason in enumerate(reasons.values())
    ]
    columns = {key: theirs.optional[key] for key in ("kind", *_shared_coordinates(snapshot, other))}
    if snapshot.catalog.ordered:
        columns["seq"] = snapshot.catalog.seq.max(initial=NULL) + 1 + np.arange(len(tensors))
    return Snapshot.of(theirs.name.tolist(), tensors, **columns)
