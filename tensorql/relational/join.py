"""A join says which tensor is compared with which, by name and coordinates and never by a guess."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.answer.answer import Table
from tensorql.core.boxes import Shape
from tensorql.core.catalog import COORDINATES, NULL, Catalog, codes_of, pins_text, with_nulls
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.expr.vector import Kind
from tensorql.io.limits import check_count
from tensorql.relational.across import row_sets, with_vacant_places

_SAME_SIZES: dict[str, Callable[[Shape], object]] = {
    "exact": lambda shape: shape,
    "squeeze": lambda shape: tuple(size for size in shape if size != 1),
    "flat": prod,
}
SHAPE_RULES = tuple(_SAME_SIZES)


@dataclass(frozen=True, eq=False)
class Join:
    """A join has one row for each tensor of either side, in the default order of results."""

    ref: Snapshot
    act: Snapshot
    ref_rows: Array
    """`ref_rows` gives each row's place in the reference's catalog, or NULL if it is absent there."""
    act_rows: Array
    coordinates: Mapping[str, Array]
    seq: Array
    how: Hashable
    """With the two snapshots, this decides the rows."""
    rows_of: Join | None = None
    """`rows_of` is the join whose rows these are, if another actual has taken its place.

    Both sides may lack a row.
    """

    def __len__(self) -> int:
        return len(self.ref_rows)

    @property
    def one_sided(self) -> bool:
        return self.how == "alone"

    @property
    def identity(self) -> Hashable | None:
        identities = (
            self.ref.identity,
            self.act.identity,
            () if self.rows_of is None else self.rows_of.identity,
        )
        return None if None in identities else (identities, self.how)

    @property
    def sides(self) -> tuple[SideName, ...]:
        return SIDES[:1] if self.one_sided else SIDES

    def compares(self, snapshot: Snapshot) -> bool:
        return not self.one_sided and snapshot.identity in (self.ref.identity, self.act.identity)

    def side(self, name: SideName) -> tuple[Snapshot, Array]:
        return (self.ref, self.ref_rows) if name == "ref" else (self.act, self.act_rows)

    @cached_property
    def catalog(self) -> Catalog:
        """Return what a bare catalog column means."""
        if self.rows_of is not None:
            return self.rows_of.catalog
        rows = np.where(self.ref_rows == NULL, len(self.ref.catalog) + self.act_rows, self.ref_rows)
        joined = Catalog.concat([self.ref.catalog, self.act.catalog]).take(rows)
        return joined.with_columns(**(dict.fromkeys(COORDINATES) | dict(self.coordinates)), seq=self.seq)

    def identifiers(self, rows: Array) -> Table:
        """Return the name and coordinates of these rows."""
        table: Table = {"name": self.catalog.name[rows].tolist()}
        for key, column in self.coordinates.items():
            table[key] = with_nulls(column[rows])
        return table

    @property
    def identifier_kinds(self) -> dict[str, Kind]:
        return {"name": "text", **{key: "text" if key == "run" else "number" for key in self.coordinates}}

    def of_side(self, name: SideName, column: Array, absent: object) -> Array:
        """Return for each row, its entry in a column of that side's catalog."""
        return np.append(column, np.array([absent], column.dtype))[self.side(name)[1]]

    def dtype_codes(self, name: SideName) -> Array:
        return self.of_side(name, self.side(name)[0].catalog.dtype_code, DTYPES.index(UNKNOWN))

    def readable(self, name: SideName) -> Array:
        catalog = self.side(name)[0].catalog
        return self.of_side(
            name, catalog.readable & catalog.by_dtype(lambda dtype: dtype.kind != "raw"), False
        )

    @cached_property
    def same_shape(self) -> Array:
        return np.equal(
            self.of_side("ref", self.ref.catalog.shape, None),
            self.of_side("act", self.act.catalog.shape, None),
        )

    def statuses(self, shapes: str) -> Array:
        """Return the status that each row has whatever its values; EQUAL where those decide."""
        ref_codes = self.dtype_codes("ref")
        act_codes = self.dtype_codes("act")
        opaque = np.array([dtype.kind == "opaque" for dtype in DTYPES])
        unknown = (ref_codes == DTYPES.index(UNKNOWN)) | (act_codes == DTYPES.index(UNKNOWN))
        readable = self.readable("ref") & self.readable("act")
        readable &= (ref_codes == act_codes) | ~(opaque[ref_codes] | opaque[act_codes])
        paired = (self.ref_rows != NULL) & (self.act_rows != NULL)
        reshaped = paired & ~self.same_shape & ~unknown
        sizes = _SAME_SIZES[shapes]
        for row in np.flatnonzero(reshaped).tolist():
            ref_shape = self.ref.catalog.shape[self.ref_rows[row]]
            act_shape = self.act.catalog.shape[self.act_rows[row]]
            reshaped[row] = sizes(ref_shape) != sizes(act_shape)
        unchecked = ~readable & ((self.catalog.numel > 0) | unknown)
        tests = [self.act_rows == NULL, self.ref_rows == NULL, reshaped, unchecked]
        return np.select(tests, [MISSING, EXTRA, SHAPE, UNCHECKED], EQUAL)


def alone(snapshot: Snapshot) -> Join:
    """Join a snapshot with itself, for the rows of a statement about one snapshot."""
    catalog = snapshot.catalog
    rows = snapshot.catalog.default_order
    coordinates = {key: catalog.optional[key][rows] for key in catalog.coordinates}
    return Join(snapshot, snapshot, rows, rows, coordinates, catalog.seq[rows], "alone")


def pair(ref: Snapshot, act: Snapshot) -> Join:
    """A reference that lacks a coordinate is compared with each of the actual's values of it."""
    _check_has_coordinates(act.catalog, ref.catalog, "the reference")
    theirs = act.catalog
    if ref.picked and act.picked and len(set(ref.catalog.name)) == len(set(theirs.name)) == 1:
        theirs = replace(theirs, name=ref.catalog.name[:1].repeat(len(theirs)))
    places = with_vacant_places(replace(act, catalog=theirs))
    lacking = _varying_only_in(places, ref.catalog)
    if not lacking:
        return Join(ref, act, *_match(ref.catalog, theirs), "pair")
    own_rows, repeated = _repeated(ref.catalog, places, lacking)
    join = Join(ref, act, *_match(repeated, theirs), "pair")
    return replace(join, ref_rows=np.append(own_rows, NULL)[join.ref_rows])


def partner_rows(join: Join, other: Catalog) -> Array:
    """Return for each row of the join that the reference has, the row of `other` in the actual's place."""
    _check_has_coordinates(other, join.ref.catalog, "the reference")
    _check_has_coordinates(join.catalog, other, "the known-good run")
    varying = _varying_only_in(other, join.ref.catalog)
    shared = [key for key in other.coordinates if key in join.ref.catalog.optional or key in varying]
    place = {key: row for row, key in enumerate(other.keys(shared))}
    partner = np.array([place.get(key, NULL) for key in join.catalog.keys(shared)], np.int64)
    return np.where(join.ref_rows == NULL, NULL, partner)


def _varying_only_in(has: Catalog, lacks: Catalog) -> list[str]:
    """Return the coordinates that have several values in one catalog, and that the other does not have."""
    absent = [key for key in has.coordinates if key not in lacks.optional and len(lacks)]
    return [key for key in absent if (has.optional[key] != has.optional[key][:1]).any()]


def _check_has_coordinates(catalog: Catalog, other: Catalog, other_name: str) -> None:
    for key in _varying_only_in(other, catalog):
        count = len(np.unique(codes_of(other.optional[key])))
        last = other.values_of(key)[-1]
        hints = [f"pin one, as in NAME[{pins_text({key: last})}]"]
        if other_name == "the reference":
            hints.append(f"or swap the sides: a reference with no {key} is compared with each {key}")
        raise TensorQLError(
            f"{other_name} has {count} values of {key}, and the other side has no {key}", hints=hints
        )


def _repeated(ref: Catalog, act: Catalog, keys: list[str]) -> tuple[Array, Catalog]:
    """Repeat the reference for each of the actual's places along `keys`.

    Return its rows, and their catalog.
    """
    codes = np.stack([codes_of(act.optional[key]) for key in keys], 1)
    places, first_rows, place_of_row = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    check_count(len(places) * len(ref))
    wanted = np.ones((len(places), len(ref)), bool)
    if (places == NULL).any():
        # A trace may hold weights with no step beside outputs with one. Neither lacks the other.
        names = [set(act.name[place_of_row.reshape(-1) == at]) for at in range(len(places))]
        held = np.array([[name in there for name in ref.name] for there in names])
        for at, place in enumerate(places):
            overlapping = ((places == place) | (places == NULL) | (place == NULL)).all(axis=1)
            wanted[at] = held[at] | ~held[overlapping].any(axis=0)
    at_place, own_rows = np.nonzero(wanted)
    columns = {key: act.optional[key][first_rows[at_place]] for key in keys}
    return own_rows, ref.with_columns(seq=ref.seq).take(own_rows).with_columns(**columns)


def across(snapshot: Snapshot, key: str, with_first: bool = False) -> Join:
    """Pair each step with the one before, or each rank or run with the first. A row has the later value.

    `with_first` also gives the tensors that have nothing to be compared with a row, as extra ones.
    """
    catalog = snapshot.catalog
    places = with_vacant_places(snapshot)
    none = np.zeros(0, np.int64)
    sets = list(row_sets(places, len(catalog), key, with_first))
    ref_rows = np.concatenate([none, *(found.base for found in sets)])
    act_rows = np.concatenate([none, *(found.rows for found in sets)])
    targets = np.concatenate([none, *(np.full(len(found.base), found.example) for found in sets)])
    ordered = catalog.with_columns(seq=catalog.seq)
    moved = ordered.take(ref_rows).with_columns(**{key: places.column(key)[targets]})
    join = Join(snapshot, snapshot, *_match(moved, ordered.take(act_rows)), (key, with_first))
    return replace(
        join,
        ref_rows=np.append(ref_rows, NULL)[join.ref_rows],
        act_rows=np.append(act_rows, NULL)[join.act_rows],
    )


def _match(ref: Catalog, act: Catalog) -> tuple[Array, Array, dict[str, Array], Array]:
    shared = [key for key in ref.coordinates if key in act.coordinates]
    ref_keys = ref.keys(shared)
    act_keys = act.keys(shared)
    if ref_keys == act_keys:
        partner = np.arange(len(ref))
    else:
        place = {key: row for row, key in enumerate(act_keys)}
        partner = np.array([place.get(key, NULL) for key in ref_keys], np.int64)
    unclaimed = np.ones(len(act), bool)
    unclaimed[partner[partner != NULL]] = False
    extras = np.flatnonzero(unclaimed)
    seq = ref.seq
    if len(extras):
        seq = np.concatenate([seq, seq.max(initial=-1) + 1 + act.seq[extras]])
    coordinates = {}
    for key in (key for key in COORDINATES if key in ref.optional or key in act.optional):
        of_ref = ref.optional[key] if key in ref.optional else _sole_value(act, key, len(ref))
        of_act = act.optional[key] if key in act.optional else _sole_value(ref, key, len(act))
        coordinates[key] = np.concatenate([of_ref, of_act[extras]])
    order = np.lexsort([seq, *map(codes_of, reversed(coordinates.values()))])
    ref_rows = np.concatenate([np.arange(len(ref)), np.full(len(extras), NULL)])
    act_rows = np.concatenate([partner, extras])
    return (
        ref_rows[order],
        act_rows[order],
        {key: column[order] for key, column in coordinates.items()},
        seq[order],
    )


def _sole_value(catalog: Catalog, key: str, count: int) -> Array:
    """Return a coordinate that only one side has, for the rows of the other."""
    column = catalog.optional[key]
    if len(column):
        return column[:1].repeat(count)
    return np.full(count, None if key == "run" else NULL)
