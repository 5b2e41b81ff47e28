"""Which tensor is compared with which: by name and coordinates, and never by a guess."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.aggregations.results import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.core.answer import Table
from tensorql.core.boxes import Shape
from tensorql.core.catalog import COORDINATES, NULL, Catalog
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.expr.vector import Kind

_SAME_SIZES: dict[str, Callable[[Shape], object]] = {
    "exact": lambda shape: shape,
    "squeeze": lambda shape: tuple(size for size in shape if size != 1),
    "flat": prod,
}
SHAPE_RULES = tuple(_SAME_SIZES)


@dataclass(frozen=True, eq=False)
class Join:
    """One row for each tensor of either side, in the default order of results."""

    ref: Snapshot
    act: Snapshot
    ref_rows: Array
    """Each row's place in the reference's catalog; NULL if it is absent there."""
    act_rows: Array
    coordinates: Mapping[str, Array]
    seq: Array
    how: Hashable
    """With the two snapshots, this decides the rows."""
    rows_of: Join | None = None
    """The join whose rows these are, if another actual has taken its place. Both sides may lack a row."""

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
        """What a bare catalog column means."""
        if self.rows_of is not None:
            return self.rows_of.catalog
        rows = np.where(self.ref_rows == NULL, len(self.ref.catalog) + self.act_rows, self.ref_rows)
        joined = Catalog.concat([self.ref.catalog, self.act.catalog]).take(rows)
        return joined.with_columns(**(dict.fromkeys(COORDINATES) | dict(self.coordinates)), seq=self.seq)

    def identifiers(self, rows: Array) -> Table:
        """The name and coordinates of these rows."""
        table: Table = {"name": self.catalog.name[rows].tolist()}
        for key, column in self.coordinates.items():
            table[key] = [None if value == NULL else value for value in column[rows].tolist()]
        return table

    @property
    def identifier_kinds(self) -> dict[str, Kind]:
        return {"name": "text", **dict.fromkeys(self.coordinates, "number")}

    def of_side(self, name: SideName, column: Array, absent: object) -> Array:
        """For each row, its entry in a column of that side's catalog."""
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
        """The status that each row has whatever its values; EQUAL where those decide."""
        ref_codes, act_codes = self.dtype_codes("ref"), self.dtype_codes("act")
        opaque = np.array([dtype.kind == "opaque" for dtype in DTYPES])
        unknown = (ref_codes == DTYPES.index(UNKNOWN)) | (act_codes == DTYPES.index(UNKNOWN))
        readable = self.readable("ref") & self.readable("act")
        readable &= (ref_codes == act_codes) | ~(opaque[ref_codes] | opaque[act_codes])
        paired = (self.ref_rows != NULL) & (self.act_rows != NULL)
        reshaped, sizes = paired & ~self.same_shape & ~unknown, _SAME_SIZES[shapes]
        for row in np.flatnonzero(reshaped).tolist():
            ref_shape, act_shape = (
                self.ref.catalog.shape[self.ref_rows[row]],
                self.act.catalog.shape[self.act_rows[row]],
            )
            reshaped[row] = sizes(ref_shape) != sizes(act_shape)
        unchecked = ~readable & ((self.catalog.numel > 0) | unknown)
        tests = [self.act_rows == NULL, self.ref_rows == NULL, reshaped, unchecked]
        return np.select(tests, [MISSING, EXTRA, SHAPE, UNCHECKED], EQUAL)


def alone(snapshot: Snapshot) -> Join:
    """A snapshot with itself: the rows of a statement about one snapshot."""
    catalog, rows = snapshot.catalog, snapshot.catalog.default_order
    coordinates = {key: catalog.optional[key][rows] for key in catalog.coordinates}
    return Join(snapshot, snapshot, rows, rows, coordinates, catalog.seq[rows], "alone")


def pair(ref: Snapshot, act: Snapshot) -> Join:
    for key in COORDINATES:
        for side, has, lacks in (("reference", ref, act), ("actual", act, ref)):
            present = np.unique(has.catalog.optional.get(key, []))
            if len(present) > 1 and key not in lacks.catalog.optional and len(lacks.catalog):
                raise TensorQLError(
                    f"the {side} has {len(present)} values of {key}, and the other side has no {key}",
                    hints=[f"pin one, as in NAME[{key}={present[-1]}]"],
                )
    if ref.picked and act.picked and len(set(ref.catalog.name)) == len(set(act.catalog.name)) == 1:
        renamed = replace(act.catalog, name=ref.catalog.name[:1].repeat(len(act.catalog)))
        return Join(ref, act, *_match(ref.catalog, renamed), "pair")
    return Join(ref, act, *_match(ref.catalog, act.catalog), "pair")


def across(snapshot: Snapshot, key: str, with_first: bool = False) -> Join:
    """Each step against the one before, or each rank against the lowest. A row has the later coordinate.

    `with_first` also gives the tensors that have nothing to be compared with a row, as extra ones.
    """
    catalog, column = snapshot.catalog, snapshot.catalog.column(key)
    # Graphs and ranks may each run at steps of their own.
    lanes = np.stack([catalog.column("rank"), catalog.column("graph")], 1) * (key == "step")
    lane_of_row = np.unique(lanes, axis=0, return_inverse=True)[1].reshape(-1)
    order = np.lexsort([column, lane_of_row])
    runs = np.split(order, np.flatnonzero(np.diff(column[order]) | np.diff(lane_of_row[order])) + 1)
    bases: dict[int, Array] = {}
    earlier, later, targets = ([np.zeros(0, np.int64)] for _ in range(3))
    for run in filter(len, runs):
        lane, value = lane_of_row[run[0]], column[run[0]]
        if lane in bases:
            earlier.append(bases[lane])
            targets.append(np.full(len(bases[lane]), value))
        if lane in bases or with_first:
            later.append(run)
        if value != NULL and (key == "step" or lane not in bases):
            bases[lane] = run
    ref_rows, act_rows = np.concatenate(earlier), np.concatenate(later)
    ordered = catalog.with_columns(seq=catalog.seq)
    moved = ordered.take(ref_rows).with_columns(**{key: np.concatenate(targets)})
    join = Join(snapshot, snapshot, *_match(moved, ordered.take(act_rows)), (key, with_first))
    return replace(
        join,
        ref_rows=np.append(ref_rows, NULL)[join.ref_rows],
        act_rows=np.append(act_rows, NULL)[join.act_rows],
    )


def _match(ref: Catalog, act: Catalog) -> tuple[Array, Array, dict[str, Array], Array]:
    shared = [key for key in ref.coordinates if key in act.coordinates]
    ref_keys, act_keys = ref.keys(shared), act.keys(shared)
    if ref_keys == act_keys:
        partner = np.arange(len(ref))
    else:
        place = {key: row for row, key in enumerate(act_keys)}
        partner = np.array([place.get(key, NULL) for key in ref_keys], np.int64)
    unclaimed = np.ones(len(act), bool)
    unclaimed[partner[partner != NULL]] = False
    extras = np.flatnonzero(unclaimed)
    seq = np.concatenate([ref.seq, ref.seq.max(initial=-1) + 1 + act.seq[extras]]) if len(extras) else ref.seq
    coordinates = {}
    for key in (key for key in COORDINATES if key in ref.optional or key in act.optional):
        of_ref, of_act = (side.optional.get(key) for side in (ref, act))
        of_ref = np.full(len(ref), act.optional[key][0] if len(act) else NULL) if of_ref is None else of_ref
        of_act = np.full(len(act), ref.optional[key][0] if len(ref) else NULL) if of_act is None else of_act
        coordinates[key] = np.concatenate([of_ref, of_act[extras]])
    order = np.lexsort([seq, *reversed(coordinates.values())])
    ref_rows = np.concatenate([np.arange(len(ref)), np.full(len(extras), NULL)])
    act_rows = np.concatenate([partner, extras])
    return (
        ref_rows[order],
        act_rows[order],
        {key: column[order] for key, column in coordinates.items()},
        seq[order],
    )
