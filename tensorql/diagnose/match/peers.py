"""A tensor's error is held against those of its peers: its family, or failing that the tensors like it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import inf

from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.quantisation import keeps_to_levels
from tensorql.diagnose.match.items import Item, grouped
from tensorql.diagnose.match.links import Link, Linker, Links, Noise
from tensorql.diagnose.score import FAR, FEW, GAIN, UNRELATED

_MOST_PEERS = 256


@dataclass(frozen=True)
class Errors:
    """Quantisation errs in proportion to the largest value, so an error is measured against that too."""

    rel_l2: float
    rmse: float
    peak: float

    @staticmethod
    def of(link: Link | None) -> Errors:
        if link is None or link.outcome.residual is None:
            return Errors(inf, inf, inf)
        outcome = link.outcome
        unit = outcome.ref_absmax or outcome.act_absmax or 1.0
        return Errors(outcome.rel_l2, outcome.rmse / unit, outcome.max_abs / unit)

    @staticmethod
    def typical(errors: Sequence[Errors]) -> Errors:
        """Take the lower median, since up to half may be at fault."""
        columns = zip(*((each.rel_l2, each.rmse, each.peak) for each in errors))
        return Errors(*(sorted(column)[(len(errors) - 1) // 2] for column in columns))

    @property
    def is_far_off(self) -> bool:
        return FAR * self.rel_l2 > UNRELATED

    def exceeds(self, peers: Errors) -> bool:
        is_spread = self.rel_l2 > FAR * peers.rel_l2 and self.rmse > FAR * peers.rmse
        return is_spread or (self.peak > GAIN**2 * FAR * peers.peak and self.rel_l2 > peers.rel_l2)


@dataclass(frozen=True)
class Group:
    members: Sequence[Item]
    typical: Errors
    is_calm: bool
    """A group is calm if rounding or quantisation explains most members. One that was trained is not."""
    has_levels: bool = False
    """`has_levels` says that its values were quantised, and are stored as floats again."""


def groups_of(linker: Linker, links: Links, items: Sequence[Item]) -> list[Group]:
    """For a tensor with no family, the group's `typical` and `is_calm` are those of the tensors like it."""

    def scheme(item: Item) -> Hashable:
        return links[item.row].scheme if item.row in links else None

    families = grouped(((item.family, scheme(item)), item) for item in items).values()
    groups = [_of_family(linker, links, members) for members in families]
    kinds = grouped(((group.members[0].is_vector, scheme(group.members[0])), group) for group in groups)
    found = []
    for kind in kinds.values():
        related = [group for group in kind if not group.typical.is_far_off]
        families_of_kind = [group for group in related if len(group.members) > 1]
        for group in kind:
            if len(group.members) == 1:
                group = _among(group, families_of_kind, related[:_MOST_PEERS], groups[:_MOST_PEERS])
            found.append(group)
    return found


def _of_family(linker: Linker, links: Links, members: list[Item]) -> Group:
    typical = Errors.typical([Errors.of(links.get(item.row)) for item in members])
    linked = sorted((item.row for item in members if item.row in links), key=lambda row: links[row].error)
    if not linked:
        return Group(members, typical, is_calm=False)
    row = linked[(len(linked) - 1) // 2]
    link = links[row]
    if not 0 < link.error < inf or link.scheme or not link.hypothesis.fixes:
        return Group(members, typical, is_calm=not link.error)
    ref = linker.verifier.tensor("ref", row)
    act = linker.repaired(row, link)
    has_levels = ref.shape == act.shape and keeps_to_levels(linker.verifier, ref, act, link.outcome)
    return Group(members, typical, has_levels, has_levels)


def _among(single: Group, families: list[Group], alike: list[Group], every: list[Group]) -> Group:
    if families:
        typical = max((group.typical for group in families), key=lambda errors: errors.rel_l2)
        return replace(single, typical=typical, is_calm=all(group.is_calm for group in families))
    others = [group for group in alike if group is not single]
    if not others and not single.is_calm:
        others = [group for group in every if group is not single and not group.typical.is_far_off]
    if not others:
        return single
    is_calm = 2 * sum(group.is_calm for group in others) > len(others)
    return replace(single, typical=Errors.typical([group.typical for group in others]), is_calm=is_calm)


def stands_out(item: Item, link: Link, group: Group) -> bool:
    """So few values as a tiny tensor has can be far off by chance, where their peers differ too."""
    is_tiny = item.numel <= FEW and not group.is_calm
    return bool(link.error) and not is_tiny and Errors.of(link).exceeds(group.typical)


def with_quantisation_doubted(linker: Linker, links: Links, items: Sequence[Item]) -> Links:
    """Where a scheme's groups are not known, its bound is loose. A tensor far above its peers loses it."""
    loose = [
        item
        for item in items
        if (link := links.get(item.row))
        and link.noise is Noise.QUANTISATION
        and link.scheme
        and not link.scheme.has_known_groups
    ]
    changed = dict(links)
    for group in groups_of(linker, links, loose):
        for item in group.members:
            if len(group.members) > 1 and Errors.of(links[item.row]).exceeds(group.typical):
                changed[item.row] = replace(links[item.row], noise=None)
    return changed
