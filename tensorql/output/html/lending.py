"""A section that has no figures of a tensor shows those of another, if both are about the same values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorql.answer.answer import Answer, Heatmap, Histogram
from tensorql.core.errors import printable


def lending(
    answers: Sequence[Answer], figures: Sequence[Sequence[Histogram | Heatmap]]
) -> list[dict[str, Any]]:
    """Give each section the number of its `comparison`, and the `lenders` of single tensors."""
    drawn_in: dict[Hashable, int] = {}
    for number, (answer, own) in enumerate(zip(answers, figures)):
        drawn = {figure.name for figure in own}
        for name, key in _measured(answer) if drawn else ():
            if name in drawn:
                drawn_in.setdefault(key, number)
    first_sections: dict[Hashable, int] = {}
    found = []
    for number, answer in enumerate(answers):
        identity = answer.sides and answer.sides.identity
        comparison = number if identity is None else first_sections.setdefault(identity, number)
        measured = _measured(answer) if drawn_in else ()
        lenders = [(printable(name), drawn_in[key]) for name, key in measured if key in drawn_in]
        found.append({"comparison": comparison, "lenders": lenders})
    return found


def _measured(answer: Answer) -> Iterator[tuple[str, Hashable]]:
    """Through another view of the same sides, a tensor is the same if its error is, to the last digit."""
    if answer.profile and answer.sides:
        profile = answer.profile()
        for name, status, error in zip(profile.names, profile.statuses, profile.rel_l2):
            yield name, (answer.sides.names, name, status, error)
