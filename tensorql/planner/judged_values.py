"""Choose the plain values and unread parts that a statement judges, and the clause that accepts them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from tensorql.core.catalog import NULL
from tensorql.core.labels import NO_TENSORS
from tensorql.core.records import dataclass
from tensorql.expr.predicates import like
from tensorql.language import ast, values
from tensorql.plain.pairs import ABSENT, Role, ValuePair
from tensorql.planner.value_pairs import paired_unread, paired_values
from tensorql.relational.join import Join
from tensorql.targets.conversion import Conversion

ALLOW_VALUE = "value"
_FEW_NAMES = 4
_MOST_PATTERNS = 40


@dataclass(frozen=True, eq=False)
class JoinedValues:
    """`JoinedValues` are what the sides of a join hold beside their tensors."""

    join: Join
    across: str | None
    allowances: tuple[ast.Allowance, ...]
    conversion: Conversion | None = None

    @cached_property
    def values(self) -> list[ValuePair]:
        if self.conversion is None:
            return paired_values(self.join)
        from tensorql.targets.settings import differing_settings

        return [*differing_settings(self.conversion), *paired_values(self.join)]

    @cached_property
    def unread(self) -> list[ValuePair]:
        return paired_unread(self.join, compares=not self.join.one_sided and self.across is None)

    def failing(self) -> list[ValuePair]:
        """Return the pairs that fail a gate by default. Settings are meant to change from step to step."""
        if self.join.ref.picked or self.join.act.picked:
            return []
        roles = (Role.BROKEN,) if self.across == "step" else (Role.BROKEN, Role.SETTING)
        failing = (pair for pair in (*self.values, *self.unread) if pair.fails and pair.role in roles)
        return [pair for pair in failing if not self.is_allowed(pair) and not self._is_shown_as_missing(pair)]

    def judged_by(self, statement: ast.Statement, strict: bool) -> list[ValuePair]:
        """Return the pairs that become rows.

        Strict mode adds those that match, provenance and unread parts.
        """
        if strict:
            pairs = [
                pair for pair in (*self.values, *self.unread) if pair.is_same or not self.is_allowed(pair)
            ]
            takes_statistics = self.join.one_sided and statement.verb != "list"
            return [pair for pair in pairs if not (takes_statistics and _is_text(pair))]
        is_gate_on_all = statement.clauses.expect is not None and statement.clauses.where is None
        if not is_gate_on_all:
            explains_all = self.conversion and statement.verb == "why" and statement.clauses.where is None
            return [pair for pair in self.failing() if pair.is_of_target] if explains_all else []
        reads_values = statement.verb != "list"
        return [pair for pair in self.failing() if reads_values or pair.problem is not None]

    def is_allowed(self, pair: ValuePair) -> bool:
        return pair.role is not Role.BROKEN and any(_accepts(one, pair) for one in self.allowances)

    def _is_shown_as_missing(self, pair: ValuePair) -> bool:
        """An empty member of a series already fails by the tensors that it lacks."""
        return pair.problem == NO_TENSORS and NULL in self.join.act_rows


def _is_text(pair: ValuePair) -> bool:
    return pair.problem is None and isinstance(pair.ref, str | None)


def _accepts(allowance: ast.Allowance, pair: ValuePair) -> bool:
    """A bare `allow missing` is meant for tensors, so it must not accept a lost setting."""
    status = allowance.status.name.lower()
    if allowance.pattern is not None and not like(values.text(allowance.pattern, "a pattern"))(pair.name):
        return False
    if status == ALLOW_VALUE:
        return True
    if pair.problem is not None or (allowance.pattern is None and pair.fails):
        return False
    return (status == "missing" and pair.act is ABSENT) or (status == "extra" and pair.ref is ABSENT)


def accepting_clause(failing: Sequence[ValuePair], every: Sequence[ValuePair]) -> str | None:
    """Return the clause to paste. A pattern stands for a section only if every setting in it has failed."""
    names = dict.fromkeys(pair.name for pair in failing if pair.role is not Role.BROKEN)
    if len(names) > _FEW_NAMES:
        sound = (pair.name for pair in every if pair.role is Role.SETTING and pair.name not in names)
        mixed = {section for name in sound for section in _sections(name)}
        names = dict.fromkeys(_widest_pattern(name, mixed) for name in names)
    if not names:
        return None
    if len(names) > _MOST_PATTERNS:
        return f"allow {ALLOW_VALUE}"
    return "allow " + ", ".join(f"{ALLOW_VALUE} like {values.quoted(name)}" for name in names)


def _sections(name: str) -> list[str]:
    """The widest comes first."""
    return [name[: at + 1] for at, letter in enumerate(name) if letter in "./"]


def _widest_pattern(name: str, mixed: Collection[str]) -> str:
    return next((f"{section}*" for section in _sections(name) if section not in mixed), name)
