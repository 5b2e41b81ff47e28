"""Which tensors are the likely bugs: they break a convention, or are far more wrong than their peers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from math import inf, isfinite

from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.conventions import breaks_convention
from tensorql.diagnose.match.links import FAR_OFF, Link
from tensorql.diagnose.match.pairing import Item, by_family

FAR_ABOVE = 3
_QUANTISED = 0.3
"""The `rel_l2` that a quantised tensor may have when no other is stored as it is."""
_HALF_A_STEP = 1 / 250
"""Of 8-bit quantisation, which may be all of the error where its peers err as much at their worst."""
_TINY = 4
"""So few values can be far off by chance, where their peers differ too."""
_LEAST_FOLLOWERS = 3
"""How many must follow a convention before a tensor that equals its reference counts as breaking it."""


@dataclass(frozen=True)
class Errors:
    """A tensor's error in three measures. Quantisation errs in proportion to the largest value."""

    rel_l2: float
    rmse: float
    peak: float

    @staticmethod
    def of(link: Link | None) -> Errors:
        if link is None or link.error in (0, inf):
            return Errors(*[link.error if link else inf] * 3)
        outcome = link.outcome
        unit = outcome.ref_absmax or outcome.act_absmax
        return Errors(link.error, outcome.rmse / unit, outcome.max_abs / unit)

    def exceeds(self, peers: Errors) -> bool:
        if self.peak <= min(_HALF_A_STEP, 2 * peers.peak):
            return False
        spread = self.rel_l2 > FAR_ABOVE * peers.rel_l2 and self.rmse > FAR_ABOVE * peers.rmse
        return spread or (self.peak > 2 * FAR_ABOVE * peers.peak and self.rel_l2 > peers.rel_l2)


_RELATED = Errors(FAR_OFF / FAR_ABOVE, FAR_OFF / FAR_ABOVE, inf)
"""Peers for a pattern that is far off as a whole."""


def _typical(errors: list[Errors]) -> Errors:
    """The lower median, since up to half may be at fault."""
    middle = (len(errors) - 1) // 2
    return Errors(*(sorted(getattr(e, key) for e in errors)[middle] for key in ("rel_l2", "rmse", "peak")))


@dataclass(frozen=True)
class Exceptions:
    verifier: Verifier
    items: list[Item]
    own: Mapping[int, Link]
    usual: Mapping[int, Link]

    def by_convention(self) -> dict[int, str]:
        """Each with the reason."""
        found = {}
        for members in by_family(self.items):
            rows = [item.row for item in members if item.row in self.own and item.row in self.usual]
            broken = [row for row in rows if breaks_convention(self.own[row], self.usual[row])]
            for row in broken:
                own, usual = self.own[row], self.usual[row]
                if own.act == row and not own.repairs and len(rows) - len(broken) < _LEAST_FOLLOWERS:
                    continue
                if len(members) == 1:
                    found[row] = "no other tensor differs in this way"
                elif usual.repairs:
                    found[row] = f"that breaks its pattern, which takes {usual.expression.text()[:120]}"
                else:
                    found[row] = "that breaks its pattern, which takes no such step"
        return found

    def by_residual(self, storage: Mapping[int, str | None]) -> dict[int, str]:
        """For weights, whose errors do not flow into each other."""
        errors = {item.row: self._errors(item.row) for item in self.items}
        if not errors:
            return {}
        groups: dict[Hashable, list[Item]] = {}
        for item in self.items:
            groups.setdefault((item.member.pattern, len(item.shape), storage.get(item.row)), []).append(item)
        typical = {key: _typical([errors[item.row] for item in members]) for key, members in groups.items()}
        kinds: dict[Hashable, list[tuple[Hashable, Errors]]] = {}
        for key, members in groups.items():
            kinds.setdefault((members[0].is_vector, storage.get(members[0].row)), []).append(
                (key, typical[key])
            )
        mostly_right = _typical(list(errors.values())).rel_l2 < FAR_OFF / 2
        absent, found = self._absent_modules(), {}
        for key, members in groups.items():
            stored, peers = storage.get(members[0].row), typical[key]
            if len(members) == 1:
                peers = self._of_other_patterns(key, kinds[members[0].is_vector, stored], groups, stored)
            elif peers.rel_l2 > FAR_OFF and any(item.row in self.usual for item in members):
                peers = _RELATED if mostly_right else peers
            if len(members) == 1 and not mostly_right:
                continue
            n_local = sum(self._is_local(item.row) for item in members)
            for item in members:
                own = errors[item.row]
                if item.row not in self.usual:
                    if isfinite(peers.rel_l2) and (len(members) > 1 or self._is_needed(item, absent)):
                        found[item.row] = "the rest of its pattern is there" if len(members) > 1 else ""
                elif item.numel <= _TINY and peers.rel_l2 and isfinite(own.rel_l2):
                    continue
                elif own.rel_l2 > max(FAR_OFF, FAR_ABOVE * peers.rel_l2) or own.exceeds(peers):
                    found[item.row] = _contrast(peers) if isfinite(own.rel_l2) and len(members) > 1 else ""
                elif own.rel_l2 and self._is_local(item.row) and 2 * n_local <= max(len(members), 2):
                    found[item.row] = ""
        return found

    def _errors(self, row: int) -> Errors:
        own, usual = self.own.get(row), self.usual.get(row)
        # What breaks a convention is judged as that, and must not raise the level of its peers.
        return Errors.of(own if own and usual and own.proven and own.error < usual.error else usual)

    def _is_local(self, row: int) -> bool:
        link = self.own.get(row)
        return bool(link and link.symptom and link.symptom[0] in ("localized", "constant", "overflow"))

    @staticmethod
    def _of_other_patterns(
        key: Hashable,
        kind: list[tuple[Hashable, Errors]],
        groups: Mapping[Hashable, list[Item]],
        stored: str | None,
    ) -> Errors:
        """The worst of the patterns that are like it, or without those, the typical tensor that is."""
        others = [(other, errors) for other, errors in kind[:256] if other != key and errors.rel_l2 < FAR_OFF]
        if patterns := [errors for other, errors in others if len(groups[other]) > 1]:
            return max(patterns, key=lambda errors: errors.rel_l2)
        if others:
            return _typical([errors for _, errors in others])
        if stored:
            return Errors(_QUANTISED / FAR_ABOVE, 0.0, inf)
        return Errors(0.0, 0.0, 0.0) if len(groups) > 1 else Errors(inf, inf, inf)

    def _absent_modules(self) -> Collection[str]:
        """A converter may leave out a whole head, such as a pooler."""
        tops = Counter(_top(item) for item in self.items)
        present = {_top(item) for item in self.items if item.row in self.usual}
        return {top for top, count in tops.items() if count > 1 and top not in present}

    def _is_needed(self, item: Item, absent: Collection[str]) -> bool:
        """Counters and index buffers are often left out."""
        return self.verifier.tensor("ref", item.row).dtype.inexact and _top(item) not in absent


def _top(item: Item) -> str:
    return item.name.replace("/", ".").partition(".")[0]


def _contrast(peers: Errors) -> str:
    is_measured = peers.rel_l2 and peers != _RELATED
    return f"its pattern's typical rel_l2 is {peers.rel_l2:.2g}" if is_measured else ""
