"""Spell single values as people read them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tensorql.core.errors import printable

ABSENT = "-"
_SIMILARITIES = ("cosine", "pearson")
_ELEMENTS = ("value", "ref_value", "act_value", "actual_value")


def rounded(number: float) -> str:
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e7 else f"{number:.4g}"


def similarity(number: float) -> str:
    """Return six decimals, and never 1 unless the number is 1."""
    if 0.9999994 < abs(number) < 1:
        return ">0.999999" if number > 0 else "<-0.999999"
    return f"{number:.6f}" if abs(number) < 1 else rounded(number)


def exact(number: float) -> str:
    """Return the fewest digits that tell `number` from its neighbours: in float32, if it is one."""
    if abs(number) < 1e7 and number == int(number):
        return f"{number:.0f}"
    if abs(number) < 3.4e38 and _as_float32(number) == number:
        spellings = (f"{number:.{digits}g}" for digits in range(6, 10))
        return next(text for text in spellings if _as_float32(float(text)) == number)
    return repr(number)


def _as_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def cell(value: Any, spell: Callable[[float], str] = rounded) -> str:
    if value is None:
        return ABSENT
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, float):
        return spell(float(value))
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple):
        items = [str(item) if type(item) is int else cell(item, spell) for item in value]
        return f"[{','.join(items)}]"
    if isinstance(value, complex):
        imaginary = spell(value.imag)
        sign = "" if imaginary.startswith("-") else "+"
        return f"{spell(value.real)}{sign}{imaginary}j"
    return str(value)


def column_cells(column: str, values: Sequence[Any]) -> list[str]:
    spell = exact if column in _ELEMENTS else rounded
    if any(word in column for word in _SIMILARITIES):
        spell = similarity
    return [cell(value, spell) for value in values]


def is_numeric(values: Sequence[Any]) -> bool:
    return not set(map(type, values)) & {str, bool, list, tuple}
