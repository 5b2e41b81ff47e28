"""The exceptions are the likely bugs. Where the data cannot say that, a tensor is only an outlier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from math import isfinite

from tensorql.answer import notes
from tensorql.answer.notes import Note, Remark
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, NONFINITE
from tensorql.diagnose.evidence.propagation import Propagation
from tensorql.diagnose.match.conventions import breaks_convention
from tensorql.diagnose.match.items import Item, by_family
from tensorql.diagnose.match.links import Link, Linker, Links
from tensorql.diagnose.match.peers import Errors, Group, stands_out
from tensorql.diagnose.score import FEW
from tensorql.diagnose.structure.target import Requirement
from tensorql.names.roles import top_module
from tensorql.trace.precision import GROSS_ERROR

Reasons = tuple[Note, ...]


@dataclass
class Judgement:
    exceptions: dict[int, Reasons] = field(default_factory=dict)
    outliers: dict[int, Reasons] = field(default_factory=dict)


@dataclass
class Judge:
    linker: Linker
    groups: Sequence[Group]
    links: Links
    usual: Links
    required: Mapping[int, Requirement]
    flow: Propagation

    def __post_init__(self) -> None:
        self._items = [item for group in self.groups for item in group.members]
        errors = [Errors.of(self.links.get(item.row)) for item in self._items]
        self._is_mostly_right = bool(errors) and Errors.typical(errors).rel_l2 < GROSS_ERROR
        calm = (
            item
            for group in self.groups
            for item in group.members
            if group.has_levels or self._is_settled(item)
        )
        self._is_mostly_calm = 2 * len(list(calm)) >= len(self._items)
        is_quantised = any(group.has_levels for group in self.groups)
        self._is_trained = not is_quantised and any(map(self._was_trained, self.groups))
        self._kinds = self.linker.verifier.join.catalog.column("kind")
        self._in_top_module = Counter(top_module(item.name) for item in self._items)
        self._present_families = {item.family for item in self._items if item.row in self.links}
        self._present_modules = {top_module(item.name) for item in self._items if item.row in self.links}

    def judgement(self) -> Judgement:
        found = Judgement()
        if self.linker.is_run and self.linker.verifier.join.ref.catalog.ordered:
            found.exceptions = {row: () for row in self.flow.origins if row in self.usual}
        else:
            for group in self.groups:
                self._judge_errors(group, found)
        found.exceptions |= dict(self._at_a_temperature())
        found.exceptions |= dict(self._above_known_good())
        found.exceptions |= dict(self._against_conventions())
        found.exceptions |= dict(self._against_target())
        found.exceptions = {
            row: reasons for row, reasons in found.exceptions.items() if not self._follows_a_tie(row)
        }
        found.outliers = {
            row: reasons for row, reasons in found.outliers.items() if row not in found.exceptions
        }
        return found

    def _is_settled(self, item: Item) -> bool:
        return item.row in self.links and not self.links[item.row].error

    def _was_trained(self, group: Group) -> bool:
        """Tell whether most of a family has moved, and is still near to what it was."""
        links = [self.links[item.row] for item in group.members if item.row in self.links]
        moved = [link for link in links if link.error and link.is_proven and not _is_plainly_broken(link)]
        return not group.is_calm and len(moved) > 1 and 2 * len(moved) > len(group.members)

    def _judge_errors(self, group: Group, found: Judgement) -> None:
        """This is for weights, whose errors do not flow into each other."""
        has_peers = (len(group.members) > 1 or self._is_mostly_right) and len(self._items) > 1
        n_local = sum(self._cause(item.row) == "localized" for item in group.members)
        is_local_rare = 2 * n_local <= max(len(group.members), 2) or any(map(self._is_settled, group.members))
        for item in group.members:
            link = self.links.get(item.row)
            if link is None:
                if (reasons := self._of_missing(item, group)) is not None:
                    found.exceptions[item.row] = reasons
            elif _is_a_wrong_count(link):
                found.exceptions[item.row] = ()
            elif link.error and has_peers:
                is_odd = stands_out(item, link, group) or (is_local_rare and link.cause == "localized")
                if self._is_a_bug(item, link, group, is_odd):
                    found.exceptions[item.row] = _contrast(link, group)
                elif is_odd and group.typical.rel_l2:
                    found.outliers[item.row] = (notes.AbovePeers(group.typical.rel_l2, is_outlier=True),)

    def _is_a_bug(self, item: Item, link: Link, group: Group, is_odd: bool) -> bool:
        """In a model that was trained, some tensor moves most. Its old values are still a part of it."""
        is_kept = self._is_trained and link.outcome.status == DIFFERS and 2 * abs(link.outcome.slope - 1) < 1
        is_lost = Errors.of(link).is_far_off and not link.is_proven and not is_kept
        is_lost |= link.cause in ("constant", "overflow")
        if is_lost and self._is_mostly_calm and (item.numel > FEW or group.is_calm):
            return True
        return is_odd and (is_lost or _is_plainly_broken(link) or not self._is_trained)

    def _cause(self, row: int) -> str | None:
        link = self.links.get(row)
        return link.cause if link else None

    def _of_missing(self, item: Item, group: Group) -> Reasons | None:
        """A converter may leave out counters, buffers that it can work out, or a head such as a pooler."""
        is_float = self.linker.verifier.tensor("ref", item.row).dtype.inexact
        if item.family in self._present_families:
            return (Remark.KIN_ARE_THERE,)
        if not is_float or not self._is_mostly_calm or self.linker.is_run:
            return None
        if len(group.members) > 1:
            return (Remark.PATTERN_DROPPED,)
        if self._kinds[item.row] == "buffer":
            return None
        module = top_module(item.name)
        return () if module in self._present_modules or self._in_top_module[module] == 1 else None

    def _at_a_temperature(self) -> Iterator[tuple[int, Reasons]]:
        for item in self._items:
            if self._cause(item.row) == "temperature" and item.row not in self.flow.inherited_from:
                yield item.row, ()

    def _above_known_good(self) -> Iterator[tuple[int, Reasons]]:
        for row in self.linker.floors.keys() & self.usual.keys() - self.flow.inherited_from.keys():
            if self.usual[row].error:
                yield row, (notes.AboveKnownGood(self.linker.floors[row]),)

    def _against_conventions(self) -> Iterator[tuple[int, Reasons]]:
        for members in by_family(item for item in self._items if item.row not in self.required):
            rows = [item.row for item in members if item.row in self.links]
            broken = [
                row
                for row in rows
                if row in self.usual and breaks_convention(self.links[row], self.usual[row])
            ]
            if len(rows) > 1 and any(row in self.usual for row in rows):
                yield from ((row, (Remark.NUMBER_CHANGED,)) for row in rows if row not in self.usual)
            for row in broken:
                own = self.links[row]
                usual = self.usual[row]
                # A tensor that equals its reference is right, unless several of its peers are not.
                if own.act == row and not own.repairs and len(rows) - len(broken) < FEW - 1:
                    continue
                expression = usual.expression.text() if usual.repairs else None
                yield row, (Remark.ALONE if len(members) == 1 else notes.BreaksPattern(expression),)

    def _against_target(self) -> Iterator[tuple[int, Reasons]]:
        """A conversion must hold each tensor. Where even the vectors have moved, it is of another model."""
        items = [item for item in self._items if item.row in self.required]
        vectors = [item for item in items if item.is_vector and item.row in self.links]
        moved = [item for item in vectors if not self._is_settled(item) and self.links[item.row].is_near]
        is_trained = 2 * len(moved) > len(vectors) and not self._is_mostly_calm
        for item in items:
            requirement = self.required[item.row]
            own = self.links.get(item.row)
            usual = self.usual.get(item.row)
            if own is None or usual is None or own.act != usual.act:
                yield item.row, (notes.BreaksTarget(requirement.architecture, (), requirement.name),)
            elif own.expression != usual.expression and usual.error:
                needs = tuple(repair.note for repair in requirement.repairs)
                yield item.row, (notes.BreaksTarget(requirement.architecture, needs),)
            elif (own.error and not is_trained) or not own.hypothesis.fixes:
                yield item.row, _contrast(own, None)

    def _follows_a_tie(self, row: int) -> bool:
        link = self.links.get(row)
        said = link.description if link else ()
        return any(
            isinstance(note, notes.NearTie) or (isinstance(note, notes.Inherited) and note.is_near_tie)
            for note in said
        )


def _is_plainly_broken(link: Link) -> bool:
    """No training makes values NaN, or zeroes or scales some of them exactly."""
    said = link.description if link.cause == "localized" else ()
    places = (note for note in said if isinstance(note, notes.Place))
    return link.outcome.status == NONFINITE or Remark.ZEROED in said or any(each.inside for each in places)


def _is_a_wrong_count(link: Link) -> bool:
    """A whole number that differs, such as an optimiser's step, is never noise."""
    return any(
        isinstance(note, notes.OneValue) and note.value.is_integer() and note.wanted.is_integer()
        for note in link.description
    )


def _contrast(link: Link, group: Group | None) -> Reasons:
    if link.scheme and link.cost:
        return (notes.AboveCost(link.scheme.storage, link.cost),)
    if group is None or len(group.members) == 1 or group.typical.is_far_off or not isfinite(link.error):
        return ()
    is_measured = group.typical.rel_l2 > 0 and not (
        group.is_calm and not link.scheme and not group.has_levels
    )
    return (notes.AbovePeers(group.typical.rel_l2),) if is_measured else ()
