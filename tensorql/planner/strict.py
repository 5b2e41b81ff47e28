"""Strict mode: a snapshot's plain values and unread parts become rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorql.aggregations.results import DIFFERS, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.core.catalog import NULL, Catalog, Coordinate
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array, dtype_named, dtype_of
from tensorql.core.labels import labelled, unlabelled
from tensorql.core.snapshot import PlainValue, Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.expr.join import Join
from tensorql.expr.plain_values import UNREAD_KIND, VALUE_KIND, spelled

_TEXT = dtype_named("text")


@dataclass(frozen=True, eq=False)
class ValueTensor(ArrayTensor):
    """Of text and null a scan sees one constant code, since the binder has already compared them."""

    value: PlainValue


def with_strict_rows(snapshot: Snapshot, with_text: bool) -> Snapshot:
    """Statements that take statistics have no use for text."""
    catalog = snapshot.catalog
    handles = {label: _handle(value) for label, value in snapshot.plain_values.items()}
    values = {label: handle for label, handle in handles.items() if with_text or handle.dtype is not _TEXT}
    unread = {label: Undecodable(UNKNOWN, (), reason) for label, reason in snapshot.unread.items()}
    if not values and not unread:
        return snapshot
    # A value belongs to a step only if there is just one. An unread part needs one, or `across` drops it.
    last = catalog.coordinates_at(catalog.default_order[-1]) if len(catalog) else {}
    only = {key: value for key, value in last.items() if (catalog.optional[key] == value).all()}
    strict = snapshot
    for tensors, kind, default_place in ((values, VALUE_KIND, only), (unread, UNREAD_KIND, last)):
        strict = Snapshot.concat([strict, _rows(strict.catalog, tensors, kind, default_place)])
    contents = ("strict", with_text, repr(snapshot.plain_values), repr(snapshot.unread))
    return replace(strict, catalog=replace(strict.catalog, pinned=catalog.pinned)).derived_from(
        [snapshot], contents
    )


def is_value(join: Join) -> Array:
    """The rows with a plain value on either side. The other may hold it as a tensor."""
    return _of_kind(join, VALUE_KIND)


def added_rows(join: Join) -> dict[int, str]:
    """The rows that strict mode has added to a pair, each with what its sides hold."""
    found = {}
    for row in np.flatnonzero(is_value(join) | _of_kind(join, UNREAD_KIND)).tolist():
        sides = (join.side(side) for side in join.sides)
        held = [snapshot.tensor(int(rows[row])) if rows[row] != NULL else None for snapshot, rows in sides]
        problems = [tensor.problem for tensor in held if isinstance(tensor, Undecodable)]
        compared = f"a plain value: {' against '.join(map(_content, held))}"
        found[row] = f"not read: {problems[0]}" if problems else compared
    return found


def _content(tensor: Tensor | None) -> str:
    if isinstance(tensor, ValueTensor):
        return spelled(tensor.value)
    return "nothing" if tensor is None else "a tensor"


def strict_statuses(join: Join, statuses: Array) -> Array:
    """With those of unread parts, which no `allow` accepts, and of text, which no scan compares."""
    statuses = np.where(_of_kind(join, UNREAD_KIND), UNCHECKED, statuses)
    is_text = [join.dtype_codes(side) == DTYPES.index(_TEXT) for side in ("ref", "act")]
    paired = ~np.isin(statuses, (MISSING, EXTRA, SHAPE)) & join.readable("ref") & join.readable("act")
    for row in np.flatnonzero(paired & (is_text[0] | is_text[1])).tolist():
        ref, act = join.ref.tensor(int(join.ref_rows[row])), join.act.tensor(int(join.act_rows[row]))
        if not (isinstance(ref, ValueTensor) and isinstance(act, ValueTensor) and ref.value == act.value):
            statuses[row] = DIFFERS
    return statuses


def _of_kind(join: Join, kind: str) -> Array:
    found = np.zeros(len(join), bool)
    for side in join.sides:
        if (kinds := join.side(side)[0].catalog.optional.get("kind")) is not None:
            found |= join.of_side(side, kinds == kind, False)
    return found


def _handle(value: PlainValue) -> Tensor:
    array = np.asarray(None if isinstance(value, str) else value)
    if (dtype := dtype_of(array.dtype)) is UNKNOWN:
        return ValueTensor(_TEXT, (), np.zeros((), _TEXT.storage), value)
    return ValueTensor(dtype, (), array, value)


def _rows(
    before: Catalog, tensors: Mapping[str, Tensor], kind: str, default_place: Mapping[str, Coordinate]
) -> Snapshot:
    """Rows to follow those of `before`, with the same coordinates and no name of theirs."""
    taken, names = set(before.name.tolist()), []
    columns: dict[str, list[Coordinate | None]] = {key: [] for key in before.coordinates}
    for label in tensors:
        name, place = unlabelled(label)
        for key, column in columns.items():
            column.append(place.pop(key, default_place.get(key)))
        name = labelled(name, place)
        while name in taken:
            name = f"{name} ({kind})"
        names.append(name)
    seq: Sequence[int] | None = None
    if before.ordered:
        first = int(before.seq.max(initial=NULL)) + 1
        seq = range(first, first + len(names))
    return Snapshot.of(names, list(tensors.values()), kind=kind, seq=seq, **columns)
