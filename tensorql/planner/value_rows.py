"""Plain values and unread parts become rows of a join, so that gates and reports treat them like tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.core.catalog import NULL, Catalog, codes_of
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array, dtype_named, dtype_of
from tensorql.core.labels import labelled, unlabelled
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import DIFFERS, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.plain.pairs import ABSENT, UNREAD_KIND, VALUE_KIND, Held, ValuePair, spelled
from tensorql.relational.join import Join

_TEXT = dtype_named("text")


@dataclass(frozen=True, eq=False)
class ValueTensor(ArrayTensor):
    """Of text and null a scan sees one constant code, since the binder has already compared them."""

    value: PlainValue


def with_value_rows(join: Join, pairs: Sequence[ValuePair]) -> Join:
    """Each pair becomes a row that follows the tensors at its coordinates."""
    if not pairs:
        return join
    added = _catalog_rows(join, pairs)
    of_ref = [_handle(pair, pair.ref) for pair in pairs]
    of_act = [_handle(pair, pair.act) for pair in pairs]
    ref, ref_rows = _extended(join.ref, added, of_ref)
    act, act_rows = (ref, ref_rows) if join.one_sided else _extended(join.act, added, of_act)
    coordinates = {
        key: np.concatenate([column, added.column(key)]) for key, column in join.coordinates.items()
    }
    seq = np.concatenate([join.seq, join.seq.max(initial=NULL) + 1 + np.arange(len(pairs))])
    order = np.lexsort([np.arange(len(seq)), *map(codes_of, reversed(coordinates.values()))])
    return replace(
        join,
        ref=ref,
        act=act,
        ref_rows=np.concatenate([join.ref_rows, ref_rows])[order],
        act_rows=np.concatenate([join.act_rows, act_rows])[order],
        coordinates={key: column[order] for key, column in coordinates.items()},
        seq=seq[order],
    )


def with_values_as_tensors(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """A number that the other side holds as a tensor, as a live dict does its `epoch`, becomes one too."""
    numbers = {
        label: value for label, value in snapshot.plain_values.items() if isinstance(value, int | float)
    }
    if not numbers:
        return snapshot
    wanted = set(other.catalog.name[other.catalog.numel == 1]) - set(snapshot.catalog.name)
    split = {label: unlabelled(label) for label in numbers} if wanted else {}
    moved = {label: place for label, (name, place) in split.items() if name in wanted}
    if not moved:
        return snapshot
    names = [split[label][0] for label in moved]
    columns = {key: [place.get(key) for place in moved.values()] for key in snapshot.catalog.coordinates}
    added = Catalog.build(names, [UNKNOWN] * len(names), [()] * len(names), kind=VALUE_KIND, **columns)
    extended, _ = _extended(snapshot, added, [_value_tensor(numbers[label]) for label in moved])
    rest = {label: value for label, value in snapshot.plain_values.items() if label not in moved}
    return replace(extended, plain_values=rest)


def with_own_values(known_good: Snapshot, join: Join, rows: Array) -> tuple[Snapshot, Array]:
    """Return the run after `against`, and its row for each row of the join.

    Its values are the reference's.
    """
    at = np.flatnonzero(join.of_side("ref", join.ref.catalog.column("kind") == VALUE_KIND, False))
    if not len(at):
        return known_good, rows
    handles = [join.ref.tensor(row) for row in join.ref_rows[at].tolist()]
    extended, added_rows = _extended(known_good, join.catalog.take(at), handles)
    rows = rows.copy()
    rows[at] = added_rows
    return extended, rows


def is_value(join: Join) -> Array:
    """Flag the rows with a plain value on either side. The other may hold it as a tensor."""
    return _of_kind(join, VALUE_KIND)


def is_added(join: Join) -> Array:
    """Flag the rows that are no tensors."""
    added: Array = is_value(join) | _of_kind(join, UNREAD_KIND)
    return added


def added_rows(join: Join) -> dict[int, str]:
    """Return the rows that are no tensors, each with what its sides hold."""
    found = {}
    for row in np.flatnonzero(is_added(join)).tolist():
        sides = (join.side(side) for side in join.sides)
        held = [snapshot.tensor(int(rows[row])) if rows[row] != NULL else None for snapshot, rows in sides]
        problems = [tensor.problem for tensor in held if isinstance(tensor, Undecodable)]
        compared = f"a plain value: {' against '.join(map(_content, held))}"
        found[row] = f"not read: {problems[0]}" if problems else compared
    return found


def value_statuses(join: Join, statuses: Array) -> Array:
    """Add the statuses of unread parts, and of text, which no scan compares."""
    statuses = np.where(_of_kind(join, UNREAD_KIND), UNCHECKED, statuses)
    is_text = [join.dtype_codes(side) == DTYPES.index(_TEXT) for side in ("ref", "act")]
    paired = ~np.isin(statuses, (MISSING, EXTRA, SHAPE)) & join.readable("ref") & join.readable("act")
    for row in np.flatnonzero(paired & (is_text[0] | is_text[1])).tolist():
        ref = join.ref.tensor(int(join.ref_rows[row]))
        act = join.act.tensor(int(join.act_rows[row]))
        if not (isinstance(ref, ValueTensor) and isinstance(act, ValueTensor) and ref.value == act.value):
            statuses[row] = DIFFERS
    return statuses


def _content(tensor: Tensor | None) -> str:
    if isinstance(tensor, ValueTensor):
        return spelled(tensor.value)
    return "nothing" if tensor is None else "a tensor"


def _of_kind(join: Join, kind: str) -> Array:
    found = np.zeros(len(join), bool)
    for side in join.sides:
        if (kinds := join.side(side)[0].catalog.optional.get("kind")) is not None:
            found |= join.of_side(side, kinds == kind, False)
    return found


def _handle(pair: ValuePair, held: Held) -> Tensor | None:
    if held is ABSENT:
        return None
    return _value_tensor(held) if pair.problem is None else Undecodable(UNKNOWN, (), pair.problem)


def _value_tensor(value: PlainValue) -> Tensor:
    array = np.asarray(None if isinstance(value, str) else value)
    if (dtype := dtype_of(array.dtype)) is UNKNOWN:
        return ValueTensor(_TEXT, (), np.zeros((), _TEXT.storage), value)
    return ValueTensor(dtype, (), array, value)


def _catalog_rows(join: Join, pairs: Sequence[ValuePair]) -> Catalog:
    """Return the name, kind and coordinates of each pair's row. No name is that of a tensor."""
    catalog = join.catalog
    # A value with no step belongs to one only if there is just one.
    steps = {key: catalog.values_of(key) for key in join.coordinates}
    only = {key: found[0] for key, found in steps.items() if len(found) == 1}
    taken = set(catalog.name.tolist())
    names = []
    kinds = [VALUE_KIND if pair.problem is None else UNREAD_KIND for pair in pairs]
    for pair, kind in zip(pairs, kinds):
        name = labelled(pair.name, {key: at for key, at in pair.place.items() if key not in join.coordinates})
        while name in taken:
            name = f"{name} ({kind})"
        names.append(name)
    columns = {key: [pair.place.get(key, only.get(key)) for pair in pairs] for key in join.coordinates}
    return Catalog.build(names, [UNKNOWN] * len(names), [()] * len(names), kind=kinds, **columns)


def _extended(snapshot: Snapshot, added: Catalog, handles: Sequence[Tensor | None]) -> tuple[Snapshot, Array]:
    """Return the snapshot with the rows of `added` that have a handle, and the new row of each, or NULL."""
    catalog = snapshot.catalog
    present = np.array([at for at, handle in enumerate(handles) if handle is not None], np.int64)
    rows = np.full(len(handles), NULL)
    rows[present] = len(catalog) + np.arange(len(present))
    if not len(present):
        return snapshot, rows
    own = added.take(present)
    tensors = [handle for handle in handles if handle is not None]
    columns = {key: own.column(key) for key in ("kind", *catalog.coordinates)}
    if catalog.ordered:
        columns["seq"] = catalog.seq.max(initial=NULL) + 1 + np.arange(len(own))
    both = Snapshot.concat([snapshot, Snapshot.of(own.name.tolist(), tensors, **columns)])
    both = replace(both, catalog=replace(both.catalog, pinned=catalog.pinned), picked=snapshot.picked)
    contents = repr([(key, vars(tensor).get("value")) for key, tensor in zip(own.keys(), tensors)])
    return both.derived_from([snapshot], ("values", contents)), rows
