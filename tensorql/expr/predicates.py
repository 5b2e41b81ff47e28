"""Compare columns, test their text, and make their sort keys."""

from __future__ import annotations

import fnmatch
import operator
import re
import warnings
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from tensorql.core.catalog import natural_sorted
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.statuses import STATUSES
from tensorql.expr.vector import KNOWN, NULL_VALUE, UNKNOWN, Vector
from tensorql.language.ast import Constants, Members

KIND_NAMES = {"number": "a number", "text": "text", "truth": "a condition", "list": "a shape", "null": "null"}
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _judged(result: Array, *operands: Vector) -> Vector:
    return _truth(result.astype(bool), np.maximum.reduce([operand.state for operand in operands]))


def _truth(values: Array, state: Array) -> Vector:
    return Vector("truth", values & (state == KNOWN), state, state != KNOWN)


def negation(test: Vector) -> Vector:
    return _truth(~test.values, test.state)


def joined(symbol: str, first: Vector, second: Vector) -> Vector:
    """`and` is the lesser and `or` the greater, in the order false, null, unknown, true."""
    join = np.logical_and if symbol == "and" else np.logical_or
    holds = join(first.holds, second.holds)
    may_hold = join(first.may_hold, second.may_hold)
    is_not_false = join(first.holds | (first.state != KNOWN), second.holds | (second.state != KNOWN))
    return _truth(holds, np.select([holds, may_hold, is_not_false], [KNOWN, UNKNOWN, NULL_VALUE], KNOWN))


def compare(symbol: str, left: Vector, right: Vector | str) -> Vector:
    if isinstance(right, str):
        if left.flavour == "prefix" and symbol in ("=", "!="):
            starts = np.array([name.startswith(right) for name in left.values], bool)
            return _judged(starts if symbol == "=" else ~starts, left)
        right = Vector.constant(_canonical(right, left), len(left.values))
    if "prefix" in (left.flavour, right.flavour):
        raise TensorQLError("prefix takes only =, != or in, with text in quotes", hints=["prefix = 'model.'"])
    kinds = {"number" if column.kind == "truth" else column.kind for column in (left, right)}
    if "null" in kinds:
        raise TensorQLError("nothing compares with null", hints=["write 'is null' or 'is not null'"])
    if len(kinds) > 1:
        raise TensorQLError(f"cannot compare {KIND_NAMES[left.kind]} with {KIND_NAMES[right.kind]}")
    test = _COMPARISONS[symbol]
    result = test(left.values, right.values)
    if left.broken is not None:
        result = result | (left.broken & test(np.inf, right.values))
    if right.broken is not None:
        result = result | (right.broken & test(left.values, np.inf))
    return _judged(result, left, right)


def is_member(subject: Vector, members: Members) -> Vector:
    """As in SQL, what is not found among members that hold a null is null, and nothing is among none."""
    if subject.flavour == "prefix":
        raise TensorQLError("prefix takes only text in quotes", hints=[f"name in {members.text}"])
    if members.kind not in (subject.kind, "null"):
        raise TensorQLError(f"cannot look for {KIND_NAMES[subject.kind]} among the rows of {members.text}")
    found = _found(subject, members.values) & (subject.state == KNOWN)
    if not members.is_whole:
        state_if_absent = np.where(subject.state == NULL_VALUE, NULL_VALUE, UNKNOWN)
    elif members.has_null:
        state_if_absent = np.maximum(subject.state, NULL_VALUE)
    elif members.values:
        state_if_absent = subject.state
    else:
        state_if_absent = np.where(subject.state == UNKNOWN, UNKNOWN, KNOWN)
    return _truth(found, np.where(found, KNOWN, state_if_absent))


def is_listed(subject: Vector, listed: Constants) -> Vector:
    """Return what comparing with each constant in turn would give, by one lookup for each row."""
    subject_kind = "number" if subject.kind == "truth" else subject.kind
    if subject_kind != listed.kind:
        raise TensorQLError(f"cannot compare {KIND_NAMES[subject.kind]} with {KIND_NAMES[listed.kind]}")
    wanted: set[Any] = {_canonical(item, subject) for item in listed.values}
    if subject.flavour == "prefix":
        lengths = set(map(len, wanted))
        starts = [any(name[:length] in wanted for length in lengths) for name in subject.values]
        return _judged(np.array(starts, bool), subject)
    found = _found(subject, wanted)
    if subject.broken is not None and np.inf in wanted:
        found |= subject.broken
    return _judged(found, subject)


def _found(subject: Vector, wanted: Set[object]) -> Array:
    return np.array([value in wanted for value in subject.values.tolist()], bool)


def _canonical(text: str, subject: Vector) -> str:
    """A misspelt dtype or status would match nothing, and so hide every row."""
    if subject.flavour == "dtype":
        return dtype_named(text).name
    if subject.flavour == "status" and text.lower() not in STATUSES:
        hints = did_you_mean(text, STATUSES) or [f"the statuses are {', '.join(STATUSES)}"]
        raise TensorQLError(f"unknown status '{text}'", hints=hints)
    return text.lower() if subject.flavour == "status" else text


def like(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]").replace("%", "*"))).match


def match_text(symbol: str, subject: Vector, pattern: str) -> Vector:
    if subject.kind not in ("text", "null"):
        raise TensorQLError(f"'{symbol}' needs text on its left, not {KIND_NAMES[subject.kind]}")
    try:
        with warnings.catch_warnings(action="ignore"):
            regex = re.escape(pattern) if symbol == "contains" else pattern
            test = like(pattern) if symbol == "like" else re.compile(regex).search
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise TensorQLError(f"'{pattern}' is not a regular expression: {error}") from None
    return _judged(np.array([test(str(text)) is not None for text in subject.values], bool), subject)


def ranks(column: Vector) -> Array:
    """Return numbers that sort as the values do: text in natural order, statuses worst first."""
    if column.kind not in ("text", "list"):
        return column.values if column.broken is None else np.where(column.broken, np.inf, column.values)
    distinct = set(column.values.tolist())
    ordered: Sequence[Any]
    if column.flavour == "status":
        ordered = STATUSES
    elif column.kind == "text":
        ordered = natural_sorted(distinct)
    else:
        ordered = sorted(distinct)
    place = {value: at for at, value in enumerate(ordered)}
    return np.array([place.get(value, 0) for value in column.values.tolist()], np.int64)


def sort_keys(column: Vector, descending: bool) -> list[Array]:
    """Return keys for `np.lexsort`. In either direction unknown values come first and null ones last."""
    place = ranks(column).astype(float)
    has_no_place = np.isnan(place) | (column.blank & (column.state != KNOWN))
    place = np.where(has_no_place, 0, -place if descending else place)
    return [place, (column.state == NULL_VALUE).astype(np.int8) - (column.state == UNKNOWN)]
