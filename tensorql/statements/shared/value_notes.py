"""Say which plain values differ."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorql.answer.answer import Answer
from tensorql.core.errors import printable, some_of
from tensorql.core.units import counted
from tensorql.plain.pairs import ABSENT, Role, ValuePair
from tensorql.planner.judged_values import JoinedValues, accepting_clause

_VALUES_SHOWN = 3
_SECTIONS_SHOWN = 8
_POSITIONS = re.compile(r"\.[0-9]+(\..*)?$")


def add_value_notes(answer: Answer, beside: JoinedValues, judged: Sequence[ValuePair]) -> list[str]:
    """Add the summary and the notes. Return a warning if settings differ and nothing has judged them."""
    differing = [pair for pair in beside.values if not pair.is_same]
    by_role = {role: [pair for pair in differing if pair.role is role] for role in Role}
    # NaNs come first, since only the first few are shown.
    settings = [*by_role[Role.BROKEN], *by_role[Role.SETTING]]
    provenance = [pair for pair in by_role[Role.PROVENANCE] if pair.ref is not ABSENT]
    changed = [pair for pair in provenance if pair.act is not ABSENT]
    answer.summary.values_differ = [pair.label for pair in (*settings, *changed)]
    if settings:
        answer.notes.append(_of_settings(settings))
    if unread := [pair for pair in _failed(answer, judged) if pair.problem is not None and pair.fails]:
        answer.notes.append(f"cannot be checked: {_listed(unread)}")
    if answer.passed is not False or any(pair.role is Role.PROVENANCE for pair in judged):
        # Otherwise the failure is about something else, which these would bury.
        _add_harmless(answer, beside.values, provenance)
    if undecided := [pair for pair in by_role[Role.UNDECIDED] if _states_something(pair)]:
        answer.warnings.append(f"undecided, as a library may rewrite them: {_by_section(undecided)}")
    is_seen = answer.passed is False or all(map(beside.is_allowed, settings))
    return [] if is_seen else [_of_settings(settings)]


def add_accepting_clause(answer: Answer, beside: JoinedValues, judged: Sequence[ValuePair]) -> None:
    """It is the last note, so that it can be copied up to the end of the line."""
    if clause := accepting_clause(_failed(answer, judged), beside.values):
        answer.notes.append(f"to accept such settings, add: {printable(clause)}")


def _add_harmless(answer: Answer, pairs: Sequence[ValuePair], provenance: Sequence[ValuePair]) -> None:
    if provenance:
        answer.notes.append(f"provenance differs: {_listed(provenance)}")
    if moved := [pair for pair in pairs if pair.moved_to and pair.is_same and "/" not in pair.name]:
        first = printable(f"{moved[0].name} to {moved[0].moved_to}")
        more = f" and {len(moved) - 1:,} more" if len(moved) > 1 else ""
        answer.notes.append(f"moved: {first}{more}")


def _by_section(pairs: Sequence[ValuePair]) -> str:
    """A long list, such as a bank of filters, must not hide the other keys."""
    sections = dict.fromkeys(_POSITIONS.sub("", pair.name) for pair in pairs)
    return printable(some_of(list(sections), _SECTIONS_SHOWN))


def _failed(answer: Answer, judged: Sequence[ValuePair]) -> list[ValuePair]:
    return [pair for pair in judged if not pair.is_same] if answer.passed is False else []


def _states_something(pair: ValuePair) -> bool:
    return any(value not in (None, ABSENT) for value in (pair.ref, pair.act))


def _of_settings(settings: Sequence[ValuePair]) -> str:
    count = len(settings)
    if all(pair.role is Role.BROKEN for pair in settings):
        return f"{counted(count, 'plain value')} {'is' if count == 1 else 'are'} NaN: {_listed(settings)}"
    return f"{counted(count, 'setting')} {'differs' if count == 1 else 'differ'}: {_listed(settings)}"


def _listed(pairs: Sequence[ValuePair]) -> str:
    shown = ", ".join(map(str, pairs[:_VALUES_SHOWN]))
    n_more = len(pairs) - _VALUES_SHOWN
    return f"{shown} and {n_more:,} more" if n_more > 0 else shown
