"""The plain values and unread parts of a join's sides are paired as its tensors are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tensorql.core.catalog import NULL, Catalog, codes_of
from tensorql.core.parts import PlainValue
from tensorql.core.snapshot import Snapshot
from tensorql.plain.members import ByPlace, Place
from tensorql.plain.pairs import Role, ValuePair, is_nan
from tensorql.relational.join import Join

if TYPE_CHECKING:
    from tensorql.plain.compare import Source


T = TypeVar("T")
_Compare = Callable[[Mapping[str, T], Mapping[str, T]], list[ValuePair]]
"""Such a function pairs what one member of each side holds."""
_Judge = Callable[[Mapping[str, T]], list[ValuePair]]
"""Such a function judges what a member holds that has nothing to be compared with."""


def paired_values(join: Join) -> list[ValuePair]:
    """In a statement on one snapshot, each value is paired with itself."""
    if not join.ref.plain_values and not join.act.plain_values:
        return []
    of_ref = ByPlace(join.ref.plain_values, join.ref.catalog.coordinates)
    if join.one_sided:
        return list(_alone(of_ref, _with_themselves))

    def compare(ref: Mapping[str, PlainValue], act: Mapping[str, PlainValue]) -> list[ValuePair]:
        from tensorql.plain.compare import value_pairs

        return value_pairs(_source(ref, join.ref), _source(act, join.act))

    of_act = ByPlace(join.act.plain_values, join.act.catalog.coordinates)
    pairs, left_over = _compared(join, of_ref, of_act, compare, _with_themselves)
    return [*pairs, *(pair for pair in left_over if pair.role is Role.BROKEN)]


def _source(values: Mapping[str, PlainValue], snapshot: Snapshot) -> Source:
    from tensorql.plain.compare import Source

    return Source(values, snapshot.source_kind, dequantized="storage" in snapshot.catalog.optional)


def paired_unread(join: Join, compares: bool) -> list[ValuePair]:
    """This looks into the parts, so only a gate should ask for it. Unless it `compares`, it finds damage."""
    if not join.ref.unread and not join.act.unread:
        return []
    of_ref = ByPlace(join.ref.unread, join.ref.catalog.coordinates)

    def alone(parts: Mapping[str, str]) -> list[ValuePair]:
        from tensorql.plain.unread import unread_pairs

        return list(unread_pairs(parts, {}, same_kind=False))

    def compare(ref: Mapping[str, str], act: Mapping[str, str]) -> list[ValuePair]:
        from tensorql.plain.unread import unread_pairs

        return list(unread_pairs(ref, act, join.ref.source_kind == join.act.source_kind))

    if not compares:
        return list(_alone(of_ref, alone))
    of_act = ByPlace(join.act.unread, join.act.catalog.coordinates)
    pairs, left_over = _compared(join, of_ref, of_act, compare, alone)
    return [*pairs, *left_over]


def _with_themselves(values: Mapping[str, PlainValue]) -> list[ValuePair]:
    return [
        ValuePair(name, value, value, Role.BROKEN if is_nan(value) else Role.SETTING)
        for name, value in values.items()
    ]


def _alone(side: ByPlace[T], judge: _Judge[T], skipped: Collection[Place] = ()) -> Iterator[ValuePair]:
    for place, group in side.groups.items():
        if place not in skipped:
            yield from _placed(judge(group), place)


def _compared(
    join: Join, ref: ByPlace[T], act: ByPlace[T], compare: _Compare[T], judge: _Judge[T]
) -> tuple[list[ValuePair], list[ValuePair]]:
    """Return the pairs of the members that are compared, and then what the other members hold."""
    if not ref.groups and not act.groups:
        return [], []
    members: dict[tuple[tuple[Place, ...], tuple[Place, ...]], Place] = {}
    for row in _one_row_for_each_member(join):
        ref_places = ref.places_within(_place(join.ref.catalog, join.ref_rows[row]))
        act_places = act.places_within(_place(join.act.catalog, join.act_rows[row]))
        varying = {key for place in (*ref_places, *act_places) for key, _ in place}
        place = tuple(pin for pin in _place(join.catalog, row) if pin[0] in varying)
        members.setdefault((ref_places, act_places), place)
    pairs: list[ValuePair] = []
    for (ref_places, act_places), place in members.items():
        pairs += _placed(compare(ref.merged(ref_places), act.merged(act_places)), place)
    of_ref = {place for ref_places, _ in members for place in ref_places}
    of_act = {place for _, act_places in members for place in act_places}
    if join.ref is join.act:
        return pairs, list(_alone(ref, judge, of_ref | of_act))
    return pairs, [*_alone(ref, judge, of_ref), *_alone(act, judge, of_act)]


def _one_row_for_each_member(join: Join) -> list[int]:
    """Return a row for each place at which the two sides meet. Without coordinates, that is one place."""
    if not join.coordinates:
        return [0] if len(join) else []
    rows = np.flatnonzero((join.ref_rows != NULL) & (join.act_rows != NULL))
    places = np.stack([codes_of(column)[rows] for column in join.coordinates.values()], 1)
    first_rows: list[int] = rows[np.unique(places, axis=0, return_index=True)[1]].tolist()
    return first_rows


def _place(catalog: Catalog, row: int) -> Place:
    return () if row == NULL else tuple(catalog.coordinates_at(row).items())


def _placed(pairs: list[ValuePair], place: Place) -> list[ValuePair]:
    coordinates = dict(place)
    return [replace(pair, place=coordinates) for pair in pairs] if place else pairs
