"""Which tensor of the actual holds each of the reference's, and what repair it needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.catalog import NULL
from tensorql.core.errors import TensorQLError
from tensorql.core.statuses import DIFFERS, EXTRA, NONFINITE, SHAPE
from tensorql.diagnose.evidence.verifier import Match, Verifier
from tensorql.diagnose.fix.terms import Term
from tensorql.diagnose.hypothesis import Hypothesis, Outcome, Repair, Verdict
from tensorql.diagnose.match.matching import Unmatched, find_renames, unmatched_tensors
from tensorql.diagnose.match.pairing import Partner, changed_places, closed, likely_layout
from tensorql.diagnose.match.search import Candidates
from tensorql.diagnose.match.ties import Tie, find_ties
from tensorql.names.families import families, module_of

FAR_OFF = 0.5
"""The `rel_l2` from which a tensor hardly resembles its reference."""
_SHARED_TRIES = 3
_ABOUT_AS_GOOD = 1.25


@dataclass(frozen=True)
class Link:
    act: int
    """The row of the join that has the actual's tensor."""
    verdict: Verdict
    proven: bool
    """If not, names or siblings suggest the repairs, and the outcome says what they leave."""
    n_alike: int = 0
    """Other unpaired tensors with the very same statistics."""
    tentative: bool = False
    """Paired only by elimination, which counts for nothing until a cause is proven."""
    symptom: tuple[str, str] | None = None
    """A cause that no view undoes, and its detail."""

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return self.verdict.hypothesis.repairs

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    @property
    def expression(self) -> Term:
        return self.verdict.hypothesis.expression()

    @property
    def error(self) -> float:
        """What remains beyond rounding."""
        if self.outcome.residual is None:
            return float("inf")
        return 0.0 if self.verdict.exact else self.outcome.rel_l2


def measured(verifier: Verifier, trials: Sequence[tuple[int, int, Hypothesis]]) -> list[Link]:
    """For each reference row, actual row and hypothesis, a link that only an exact result proves."""
    pairs = [verifier.repaired(*trial) for trial in trials]
    verdicts = [Verdict(trial[2], outcome) for trial, outcome in zip(trials, verifier.compare(pairs))]
    return [Link(act, verdict, verdict.outcome.matches) for (_, act, _), verdict in zip(trials, verdicts)]


def assumed(repairs: Iterable[Repair] = ()) -> Hypothesis:
    return Hypothesis(tuple(repairs), 0.0, 0.0, 0.0)


def suits(hypothesis: Hypothesis, verifier: Verifier, row: int, act: int) -> bool:
    """Whether it gives the actual of one row the shape of the reference of another."""
    try:
        return hypothesis.expression().applied(verifier.tensor("act", act)).shape == verifier.shape(
            "ref", row
        )
    except TensorQLError:
        return False


@dataclass
class Linker:
    verifier: Verifier
    outcomes: Mapping[int, Outcome]
    """Of the selected rows, in order."""
    is_run: bool
    links: dict[int, Link] = field(default_factory=dict)
    candidates: dict[int, Candidates] = field(default_factory=dict)
    missing_copies: list[Tie] = field(default_factory=list)
    extra_copies: list[Tie] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.join, self.usable = self.verifier.join, {s: self.verifier.usable(s) for s in SIDES}
        self.members = families(self.join.ref.catalog.name.tolist())

    def family(self, row: int) -> Hashable:
        return self.members[self.verifier.name("ref", row)].pattern, len(self.verifier.shape("ref", row))

    def link(
        self, partners: Mapping[int, Partner], unsearched: Collection[int], made: Collection[str]
    ) -> None:
        """A tensor that a step has `made` has to prove its name, as a renamed one does."""
        missing = np.flatnonzero((self.join.act_rows == NULL) & self.usable["ref"]).tolist()
        if not any(outcome.status == EXTRA for outcome in self.outcomes.values()):
            missing = [row for row in missing if row in self.outcomes]
        self._link_pairs(
            self._namesakes(unsearched, made), {row: partners[row] for row in missing if row in partners}
        )
        twins = self._twins([row for row in missing if row not in self.links]) if self.is_run else set()
        self._link_by_content([row for row in missing if row not in twins])
        self._drop_false_pairs()
        self._link_siblings([row for row in missing if row not in self.links and row not in twins])
        self._find_ties([row for row in missing if row not in self.links and row in self.outcomes])
        self._assume_layouts()
        self.share_repairs()

    def _namesakes(self, unsearched: Collection[int], made: Collection[str]) -> list[Match]:
        matches = []
        for row, outcome in self.outcomes.items():
            if self.usable["ref"][row] and self.usable["act"][row]:
                self.links[row] = Link(row, Verdict(assumed(), outcome), outcome.matches)
                if outcome.status in (SHAPE, NONFINITE, DIFFERS) and row not in unsearched:
                    is_new = outcome.status == SHAPE or self.verifier.name("act", row) in made
                    before = None if is_new else outcome
                    matches.append(Match(row, row, before, family=self.family(row)))
        return matches

    def _link_pairs(self, namesakes: list[Match], partners: Mapping[int, Partner]) -> None:
        verifier, thorough = self.verifier, not self.is_run
        matches = namesakes + [
            Match(r, p.row, None, True, thorough, self.family(r)) for r, p in partners.items()
        ]
        results = verifier.examine_in_bulk(matches)
        self._keep(results)
        unsettled = [m for m in matches if m.ref not in self.links or self.links[m.ref].error]
        errors = {m.ref: m.before.rel_l2 for m in unsettled if m.before}
        moves = changed_places(verifier, {m.ref: m.act for m in unsettled}, errors)
        moved = [Match(row, act, related=False, family=self.family(row)) for row, act in moves.items()]
        found = dict(zip(moved, verifier.examine(moved)))
        proven = {m.ref: m.act for m, (verdict, _) in found.items() if verdict and verdict.hypothesis.fixes}
        settled = closed(proven, {m.ref: m.act for m in unsettled})
        self._keep({match: result for match, result in found.items() if match.ref in settled})
        rest = [match for match in matches if match not in results and match.ref not in settled]
        self._keep(dict(zip(rest, verifier.examine_each(rest))))
        trials = [(row, p.row, assumed(p.layout)) for row, p in partners.items() if row not in self.links]
        self.links.update(zip((row for row, *_ in trials), measured(verifier, trials)))

    def _keep(self, results: Mapping[Match, tuple[Verdict | None, Candidates]]) -> None:
        for match, (verdict, candidates) in results.items():
            if match.ref == match.act:
                self.candidates[match.ref] = candidates
            if verdict and (verdict.hypothesis.fixes or match.ref == match.act):
                self.links[match.ref] = Link(match.act, verdict, True)

    def _twins(self, rows: list[int]) -> set[int]:
        """Those that equal a tensor which already has a partner under another name, and can share it."""
        renamed = [row for row, link in self.links.items() if link.act != row]
        copies = unmatched_tensors(self.verifier, "ref", rows if renamed else [])
        return {tie.copy.row for tie in find_ties(self.verifier, "ref", copies, renamed)}

    def _free_extras(self, released: Iterable[int] = ()) -> list[int]:
        taken = {link.act for link in self.links.values()}.difference(released)
        extra = np.flatnonzero((self.join.ref_rows == NULL) & self.usable["act"]).tolist()
        return [row for row in extra if row not in taken]

    def _link_by_content(self, missing: list[int]) -> None:
        """For what is left, and for tensors that are so far off that they may have changed places."""
        links, errors = self.links, dict[Hashable, list[float]]()
        for row, link in links.items():
            errors.setdefault(self.family(row), []).append(link.error)
        typical = {family: median(own) if self.is_run else 0.0 for family, own in errors.items()}
        unproven = [row for row, link in links.items() if not link.proven]
        far_off = [
            row
            for row in unproven
            if row in self.candidates
            and self.candidates[row].displaced
            and self.outcomes[row].status != NONFINITE
        ]
        doubted = [
            row
            for row in unproven
            if links[row].act != row and links[row].error > max(FAR_OFF, 4 * typical[self.family(row)])
        ]
        wanted = [row for row in missing if row not in links] + doubted + far_off
        offered = self._free_extras(links[row].act for row in doubted) + far_off
        if not wanted or not offered or (wanted == offered and len(far_off) < 2):
            return
        name = self.verifier.name
        pairs = find_renames(
            self.verifier,
            unmatched_tensors(self.verifier, "ref", wanted),
            unmatched_tensors(self.verifier, "act", offered),
            {row: self.outcomes[row].residual for row in far_off},
            [(name("act", k.act), name("ref", row)) for row, k in links.items() if k.proven and k.act != row],
        )
        taken = {pair.offered.row for pair in pairs}
        for row in (row for row in doubted if links[row].act in taken):
            del links[row]
        ruled = [(pair.wanted.row, pair.offered.row, assumed()) for pair in pairs if pair.verdict is None]
        links.update(zip((row for row, *_ in ruled), measured(self.verifier, ruled)))
        links |= {p.wanted.row: Link(p.offered.row, p.verdict, True, p.n_alike) for p in pairs if p.verdict}

    def _drop_false_pairs(self) -> None:
        """A near miss is no pair if an equal tensor has a nearer one, or if it is alone in its family."""
        renamed = {row: link for row, link in self.links.items() if link.act != row}
        inexact = [row for row, link in renamed.items() if link.error]
        if not self.is_run or not inexact:
            return
        sizes = Counter(self.family(row) for row in np.flatnonzero(self.usable["ref"]).tolist())
        linked = Counter(self.family(row) for row in self.links)
        for row in inexact:
            if 2 * linked[self.family(row)] < sizes[self.family(row)] and len(self.outcomes) == len(
                self.join
            ):
                del self.links[row]
        suspects = unmatched_tensors(self.verifier, "ref", [row for row in inexact if row in self.links])
        errors = {row: link.error for row, link in self.links.items()}
        best_first = sorted(self.links, key=errors.__getitem__)
        for tie in find_ties(self.verifier, "ref", suspects, best_first):
            if errors[tie.original.row] * _ABOUT_AS_GOOD < errors[tie.copy.row]:
                del self.links[tie.copy.row]

    def _link_siblings(self, missing: list[int]) -> None:
        """A bias lies beside its weight. Failing that, a tensor may be the only one of its size and layer."""
        name, place = self.verifier.name, self.verifier.place
        if not missing or not (extras := self._free_extras()):
            return
        homes: dict[str, set[str]] = {}
        for row, link in self.links.items():
            homes.setdefault(module_of(name("ref", row)), set()).add(module_of(name("act", link.act)))
        theirs = families(self.join.act.catalog.name.tolist())
        for by_module in (True, False):
            groups: dict[Hashable, tuple[list[int], list[int]]] = {}
            for side, rows, members in zip(SIDES, (missing, extras), (self.members, theirs)):
                for row in rows:
                    own, numel = name(side, row), self.verifier.tensor(side, row).numel
                    modules = homes.get(module_of(own), ()) if side == "ref" else [module_of(own)]
                    for key in filter(None, modules) if by_module else [members[own].index]:
                        groups.setdefault((place(row), key, numel), ([], []))[side == "act"].append(row)
            pairs = {
                wanted[0]: offered[0]
                for wanted, offered in groups.values()
                if len(wanted) == len(offered) == 1
            }
            trials = [(row, act, assumed()) for row, act in pairs.items()]
            for row, link in zip(pairs, measured(self.verifier, trials)):
                if by_module or not (link.proven or self.is_run):
                    self.links[row] = replace(link, tentative=not link.proven)
            missing, extras = [row for row in missing if row not in self.links], self._free_extras()

    def _find_ties(self, missing: list[int]) -> None:
        verifier = self.verifier
        tentative = {row: link.act for row, link in self.links.items() if link.tentative}
        firm = {row: link.act for row, link in self.links.items() if not link.tentative}
        both = np.flatnonzero(self.usable["ref"] & self.usable["act"]).tolist()
        firm = dict(zip(both, both)) | firm

        def unpaired(side: SideName, rows: Iterable[int]) -> list[Unmatched]:
            return unmatched_tensors(verifier, side, [row for row in rows if row in self.outcomes])

        extras = self._free_extras(tentative.values())
        self.missing_copies = find_ties(verifier, "ref", unpaired("ref", [*missing, *tentative]), list(firm))
        self.extra_copies = find_ties(verifier, "act", unpaired("act", extras), list(firm.values()))
        tied = {tie.copy.row for tie in (*self.missing_copies, *self.extra_copies)}
        for row in (row for row, act in tentative.items() if row in tied or act in tied):
            del self.links[row]
        unseen = {tie.original.row for tie in self.missing_copies} - self.links.keys()
        self.links.update(zip(unseen, measured(verifier, [(row, row, assumed()) for row in unseen])))

    def _assume_layouts(self) -> None:
        """A tensor may be too far off to prove its layout, and still plainly resemble the reference in it."""
        rows = (
            row
            for row, link in self.links.items()
            if not (link.proven or link.repairs) and link.error > FAR_OFF
        )
        layouts = {row: likely_layout(self.verifier, row, self.links[row].act) for row in rows}
        trials = [(row, self.links[row].act, assumed(layout)) for row, layout in layouts.items() if layout]
        for (row, *_), link in zip(trials, measured(self.verifier, trials)):
            if 2 * link.error < self.links[row].error or link.proven:
                self.links[row] = replace(link, tentative=self.links[row].tentative and not link.proven)

    def share_repairs(self) -> None:
        """Of the constants and orders that fit a tensor, prefer one that fits others too."""
        groups: dict[Hashable, list[int]] = {}
        for row, link in self.links.items():
            hypothesis = link.verdict.hypothesis
            if (
                link.proven
                and hypothesis.fixes
                and {"scaled", "offset", "permuted_rows"} & {*hypothesis.causes}
            ):
                groups.setdefault(tuple(hypothesis.causes), []).append(row)
        for rows in groups.values():
            for _ in range(_SHARED_TRIES):
                counts = Counter(self.links[row].expression for row in rows)
                if len(counts) < 2:
                    break
                best = max(
                    rows,
                    key=lambda row: (
                        counts[self.links[row].expression],
                        self.links[row].outcome.n_compared,
                        -len(self.links[row].expression.text()),
                    ),
                )
                shared = self.links[best].verdict.hypothesis
                rows = [row for row in rows if self.links[row].expression != shared.expression()]
                trials = [
                    (r, self.links[r].act, shared)
                    for r in rows
                    if suits(shared, self.verifier, r, self.links[r].act)
                ]
                for (row, *_), link in zip(trials, measured(self.verifier, trials)):
                    own = self.links[row]
                    as_close = link.outcome.rel_l2 <= _ABOUT_AS_GOOD * own.outcome.rel_l2
                    if link.outcome.matches or (as_close and not own.outcome.matches and link.error < np.inf):
                        self.links[row] = replace(own, verdict=link.verdict)
                        rows.remove(row)
