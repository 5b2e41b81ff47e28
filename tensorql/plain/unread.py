"""Judge the parts that were not read, by the little that can be known of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorql.core.labels import NO_TENSORS
from tensorql.core.parts import NEEDED_TO_LOAD, UnreadPart
from tensorql.plain.pairs import ABSENT, Role, ValuePair
from tensorql.plain.roles import is_document

_OTHER_BYTES = "it was not read, and the two sides have other bytes"


def unread_pairs(ref: Mapping[str, str], act: Mapping[str, str], same_kind: bool) -> Iterator[ValuePair]:
    """Yield a pair for each part of either side. This reads the parts that both have."""
    for name, reason in (dict(act) | dict(ref)).items():
        parts = [UnreadPart.of(side[name]) for side in (ref, act) if name in side]
        role = Role.UNDECIDED
        problem = str(reason)
        if damage := _damage(parts):
            role = Role.BROKEN
            problem = damage
        elif reason == NEEDED_TO_LOAD and same_kind and name not in ref:
            role = Role.SETTING
        elif len(parts) == 2 and not is_document(name) and _bytes_differ(*parts):
            role = Role.SETTING
            problem = _OTHER_BYTES
        of_ref = None if name in ref else ABSENT
        of_act = None if name in act else ABSENT
        yield ValuePair(name, of_ref, of_act, role, problem=problem)


def _damage(parts: list[UnreadPart]) -> str | None:
    for part in parts:
        if damage := NO_TENSORS if part == NO_TENSORS else part.damage():
            return damage
    return None


def _bytes_differ(ref: UnreadPart, act: UnreadPart) -> bool:
    digests = (ref.digest(), act.digest())
    return None not in digests and digests[0] != digests[1]
