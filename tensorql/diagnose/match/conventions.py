"""A convention is a name and a repair that a whole family shares. A target format dictates it, or a vote."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.diagnose.match.items import Item, by_family, grouped
from tensorql.diagnose.match.links import Link, Linker, Links, Trial
from tensorql.diagnose.repairs import KEEP_THE_SHAPE, MOVES_VALUES, Hypothesis
from tensorql.diagnose.score import FEW
from tensorql.names.families import Member, Spelling, families, spellings, spread

Causes = tuple[str, ...]

_PROPOSERS = 12
_FIT_ANY_SHAPE = {"transposed", "permuted_axes"}


def conventions(
    linker: Linker, links: Links, items: Sequence[Item], required: Mapping[int, Trial | None], earlier: Links
) -> Links:
    """Return each tensor as its convention pairs and changes it. `earlier` links need no second scan."""
    dictated = [trial for item in items if (trial := required.get(item.row))]
    voting = _Vote(linker, links, [item for item in items if item.row not in required])
    found = {}
    trials = []
    for trial in (*dictated, *voting.trials({trial.act for trial in dictated})):
        own = links.get(trial.row)
        is_same = own and (own.expression == trial.hypothesis.expression() or not own.hypothesis.fixes)
        if own and own.act == trial.act and is_same and (own.hypothesis.fixes or trial.row not in required):
            found[trial.row] = own
        elif (known := earlier.get(trial.row)) and (known.act, known.repairs) == (
            trial.act,
            trial.hypothesis.repairs,
        ):
            found[trial.row] = known
        else:
            trials.append(trial)
    return found | dict(zip((trial.row for trial in trials), linker.measured(trials)))


def breaks_convention(own: Link, usual: Link) -> bool:
    """Tell whether a tensor is proven to need something else than its convention gives it."""
    is_same = (own.act, own.expression) == (usual.act, usual.expression)
    return own.is_proven and not is_same and bool(usual.error) and own.improves_on(usual)


class _Vote:
    def __init__(self, linker: Linker, links: Links, items: Sequence[Item]) -> None:
        self._linker = linker
        self._verifier = linker.verifier
        self._links = links
        self._n_items = len(items)
        self._families = by_family(items)
        rows = np.flatnonzero(self._verifier.usable("act")).tolist() if items else []
        self._offered = {(self._verifier.place(row), self._verifier.name("act", row)): row for row in rows}
        self._n_families: Counter[str] = Counter()
        for members in self._families:
            for causes, _ in Counter(self._votes(members).values()).most_common(1):
                self._n_families.update(causes)

    @cached_property
    def _their_families(self) -> Mapping[str, Member]:
        return families(self._verifier.join.act.catalog.name.tolist())

    def trials(self, taken: set[int]) -> list[Trial]:
        sources = self._sources(taken)
        present = ([item for item in members if item.row in sources] for members in self._families)
        return [trial for members in present for trial in self._repairs(members, sources)]

    def _sources(self, taken: set[int]) -> dict[int, int]:
        """Return the row of the actual that each tensor should be in."""
        links = self._links
        removed, added = self._prefixes()
        spelled = []
        unspelled = []
        for members in self._families:
            spelling = self._spelling(members)
            for item in members:
                if spelling:
                    spelled.append(
                        (item.row, self._offered.get((item.place, spelling.of(item.member.index))))
                    )
                own = links[item.row].act if item.row in links else None
                if own is not None and not (spelling and spelling.numbers_layers):
                    namesake = self._offered.get((item.place, item.name))
                    namesake = self._offered.get(
                        (item.place, added + item.name.removeprefix(removed)), namesake
                    )
                    # Among many tensors, one that changes places with another is no convention.
                    unspelled += [(item.row, namesake if self._n_items > FEW + 1 else own), (item.row, own)]
        spelled.sort(key=lambda claim: claim[0] not in links or links[claim[0]].act != claim[1])
        sources: dict[int, int] = {}
        for row, act in (*spelled, *unspelled):
            if act is not None and act not in taken and row not in sources:
                sources[row] = act
                taken.add(act)
        return sources

    def _prefixes(self) -> tuple[str, str]:
        """Return what renamed tensors usually lose at their front, and what they gain there."""
        name = self._verifier.name
        pairs = ((name("ref", row), name("act", link.act)) for row, link in self._links.items())
        changes = Counter(
            (ours.removesuffix(theirs), "") if ours.endswith(theirs) else ("", theirs.removesuffix(ours))
            for ours, theirs in pairs
            if ours != theirs
        )
        usual = (change for change, count in changes.most_common(1) if count > 1)
        return next(usual, ("", ""))

    def _spelling(self, members: list[Item]) -> Spelling | None:
        """Return how the actual names this family. Layers keep their numbers, however many of them do not."""
        named = {
            item: self._verifier.name("act", self._links[item.row].act)
            for item in members
            if item.row in self._links
        }
        if len({member.member.index for member in members}) < 2 or not named:
            return None
        own = spellings(members[0].name, members[0].member.index)
        options = list(own)
        for item in spread(list(named), _PROPOSERS):
            options += spellings(named[item], item.member.index)
            if len(index := self._their_families[named[item]].index) == len(item.member.index):
                options += spellings(named[item], index)
        scores = {}
        for spelling in dict.fromkeys(options):
            names = [spelling.of(item.member.index) for item in named]
            support = sum(map(str.__eq__, names, named.values()))
            has_same_names = len(named) > 1 and set(names) == set(named.values())
            if spelling.is_counter:
                is_binding = (has_same_names and spelling in own) or (
                    support > 1 and 2 * support > len(named)
                )
            else:
                are_layers = spelling.numbers_layers and any(each.numbers_layers for each in own)
                is_shifted = are_layers and self._is_shifted(spelling, named)
                is_binding = has_same_names or is_shifted or 2 * support >= len(named)
            if is_binding:
                scores[spelling] = has_same_names, support
        return max(scores, key=scores.__getitem__, default=None)

    @staticmethod
    def _is_shifted(spelling: Spelling, named: Mapping[Item, str]) -> bool:
        def holds(shift: int) -> bool:
            return all(name == spelling.of([item.member.index[0] + shift]) for item, name in named.items())

        return len(named) > 1 and (holds(1) or holds(-1))

    def _votes(self, members: list[Item]) -> dict[int, Causes]:
        """Constant and tiny tensors fit any convention, so they vote only where nothing else does."""
        links = {item.row: self._links[item.row] for item in members if item.row in self._links}
        voters = {row: link for row, link in links.items() if link.is_proven or link.repairs}
        telling = {
            row: link
            for row, link in voters.items()
            if link.outcome.n_compared > FEW and not link.outcome.has_constant_reference
        }
        return {row: link.hypothesis.causes for row, link in (telling or voters).items()}

    def _repairs(self, members: list[Item], sources: Mapping[int, int]) -> list[Trial]:
        links = self._links
        votes = self._votes(members)
        if len(members) == 1 and votes and self._is_odd(members[0]):
            return [self._without_its_oddity(members[0], sources[members[0].row])]
        counts = Counter(votes.values())

        def standing(causes: Causes) -> tuple[int, bool, int]:
            """In a tie, what other families have too wins, and then the simplest."""
            return (
                counts[causes],
                min((self._n_families[cause] for cause in causes), default=0) > 1,
                -len(causes),
            )

        causes = max(counts, key=standing, default=())
        winners = (item for item in members if votes.get(item.row) == causes)
        by_shapes = grouped(
            (self._shapes(item, links[item.row].act), links[item.row].hypothesis) for item in winners
        )
        usual = {shapes: _most_usual(hypotheses) for shapes, hypotheses in by_shapes.items()}
        if by_shapes and set(causes) <= _FIT_ANY_SHAPE:
            usual = dict.fromkeys(usual, _most_usual([each for own in by_shapes.values() for each in own]))
        trials = []
        for item in members:
            act = sources[item.row]
            own = links.get(item.row)
            if own and own.act == act and votes.get(item.row) == causes and _is_particular(own.hypothesis):
                trials.append(Trial(item.row, act, own.hypothesis))
                continue
            shapes = self._shapes(item, act)
            options = [usual[shapes], *by_shapes[shapes][:1]] if shapes in usual else list(usual.values())
            if own and shapes not in usual and shapes[0] != shapes[1]:
                odd = KEEP_THE_SHAPE.difference(causes)
                options.insert(
                    0, Hypothesis(tuple(each for each in own.hypothesis.layout if each.cause not in odd))
                )
            options = [Hypothesis(each.layout) if _is_particular(each) else each for each in options]
            trials.append(self._first_that_suits(options, item, act))
        return trials

    def _shapes(self, item: Item, act: int) -> tuple[Shape, Shape]:
        return item.shape, self._verifier.shape("act", act)

    def _first_that_suits(self, options: list[Hypothesis], item: Item, act: int) -> Trial:
        link = self._links.get(item.row)
        known = link.repairs if link and link.act == act else None
        trials = (Trial(item.row, act, hypothesis) for hypothesis in options)
        return next(
            (each for each in trials if each.hypothesis.repairs == known or self._linker.suits(each)),
            Trial(item.row, act),
        )

    def _is_odd(self, item: Item) -> bool:
        """Tell whether a tensor with no family has a change that nothing else in a sizeable model has."""
        link = self._links[item.row]
        unique = [
            each
            for each in link.repairs
            if self._n_families[each.cause] < 2 and each.cause not in ("rounded", "padded")
        ]
        if link.expression.names or not unique:
            return False
        if any(repair.cause not in MOVES_VALUES or repair.cost for repair in unique):
            return self._n_items >= FEW
        peers = (own for own in self._families if len(own) > 1 and len(own[0].shape) == len(item.shape))
        return self._verifier.shape("act", link.act) == item.shape and sum(map(len, peers)) >= FEW

    def _without_its_oddity(self, item: Item, act: int) -> Trial:
        layout = self._links[item.row].hypothesis.layout
        shared = tuple(repair for repair in layout if self._n_families[repair.cause] > 1)
        return self._first_that_suits([Hypothesis(shared), Hypothesis(layout)], item, act)


def _is_particular(hypothesis: Hypothesis) -> bool:
    """Tell whether it names other tensors or changes the reference, and so cannot serve another tensor."""
    return bool(hypothesis.expression().names) or not hypothesis.fixes


def _most_usual(hypotheses: list[Hypothesis]) -> Hypothesis:
    """Constants or orders that each fit one tensor would not hold for the next checkpoint."""
    forms = [hypothesis.expression().form for hypothesis in hypotheses]
    form, count = Counter(forms).most_common(1)[0]
    first = hypotheses[forms.index(form)]
    if count > 1 or len(forms) == 1 or not first.is_fitted:
        return first
    return replace(first, repairs=tuple(takewhile(lambda repair: not repair.cost, first.repairs)), scale=1.0)
