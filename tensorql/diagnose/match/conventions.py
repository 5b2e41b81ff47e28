"""What holds for the tensors of each name pattern, and which tensors break it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import MOVES_VALUES, Hypothesis
from tensorql.diagnose.match.links import FAR_OFF, Link, assumed, measured, suits
from tensorql.diagnose.match.pairing import Item, by_family
from tensorql.names.families import DIGITS, Spelling, spellings, spread

Causes = tuple[str, ...]

_PROPOSERS = 12
_PEERS = 3
"""How many other tensors must lack a change before it counts as odd in a tensor with no family."""
_BETTER = 3


@dataclass
class Conventions:
    verifier: Verifier
    items: list[Item]
    """The reference's tensors that are looked at."""
    links: Mapping[int, Link]

    def __post_init__(self) -> None:
        rows = np.flatnonzero(self.verifier.usable("act")).tolist()
        self.offered = {(self.verifier.place(row), self.verifier.name("act", row)): row for row in rows}
        self.families = by_family(self.items)
        self.links = {row: link for row, link in self.links.items() if not link.tentative}
        self.n_families: Counter[str] = Counter()
        for members in self.families:
            votes = Counter(self._votes(members).values())
            self.n_families.update({cause for causes, _ in votes.most_common(1) for cause in causes})

    def find(self) -> dict[int, Link]:
        """Each tensor as its pattern's convention pairs and changes it."""
        sources = self._sources()
        wanted: dict[int, Hypothesis] = {}
        for members in self.families:
            wanted |= self._repairs([item for item in members if item.row in sources], sources)
        found, trials = {}, []
        for row, hypothesis in wanted.items():
            own = self.links.get(row)
            if (
                own
                and own.act == sources[row]
                and (not own.verdict.hypothesis.fixes or own.expression == hypothesis.expression())
            ):
                found[row] = own
            else:
                trials.append((row, sources[row], hypothesis))
        return found | dict(zip((row for row, *_ in trials), measured(self.verifier, trials)))

    def _sources(self) -> dict[int, int]:
        sources: dict[int, int] = {}
        taken: set[int] = set()

        def claim(row: int, act: int | None) -> None:
            if act is not None and act not in taken and row not in sources:
                sources[row] = act
                taken.add(act)

        spelled = [(members, self._spelling(members)) for members in self.families]
        claims = [
            (item.row, self.offered.get((item.place, spelling.of(item.member.index))))
            for members, spelling in spelled
            if spelling
            for item in members
        ]
        for row, act in sorted(claims, key=lambda c: c[0] not in self.links or self.links[c[0]].act != c[1]):
            claim(row, act)
        for item in (item for members in self.families for item in members):
            if link := self.links.get(item.row):
                namesake = self.offered.get((item.place, item.name))
                swapped = namesake is not None and len(self.items) > 2 + _PEERS
                claim(item.row, namesake if swapped else link.act)
                claim(item.row, namesake)
        return sources

    def _spelling(self, members: list[Item]) -> Spelling | None:
        """How the actual names most of these."""
        named = {m: self.verifier.name("act", self.links[m.row].act) for m in members if m.row in self.links}
        if len({member.member.index for member in members}) < 2 or not named:
            return None
        proposers = spread(list(named), _PROPOSERS)
        options = [s for m in members[:1] for s in spellings(m.name, m.member.index)]
        options += [s for m in proposers for s in spellings(named[m], m.member.index, (0, 1, -1))]
        best, best_score = None, (False, 0, False)
        for spelling in dict.fromkeys(options):
            names = [spelling.of(member.member.index) for member in named]
            support = sum(own == name for own, name in zip(named.values(), names))
            # Layers in a wrong order may be the majority. Names such as `var_7` promise no order.
            is_counter = bool(DIGITS.fullmatch(spelling.of(members[0].member.index)[-1:]))
            shuffled = set(names) == set(named.values()) and len(named) > 1
            shuffled &= not is_counter or names[0] == next(iter(named)).name
            tied = 2 * support == len(named) and not is_counter
            most = 2 * support > len(named) and (support > 1 or not is_counter)
            score = shuffled, support, not spelling.is_shifted
            if (shuffled or tied or most) and score > best_score:
                best, best_score = spelling, score
        return best

    def _votes(self, members: list[Item]) -> dict[int, Causes]:
        links = {item.row: self.links[item.row] for item in members if item.row in self.links}
        return {
            row: tuple(link.verdict.hypothesis.causes)
            for row, link in links.items()
            if link.proven or link.repairs or link.error < FAR_OFF
        }

    def _repairs(self, members: list[Item], sources: Mapping[int, int]) -> dict[int, Hypothesis]:
        votes = self._votes(members)
        counts = Counter(votes.values())

        def standing(causes: Causes) -> tuple[int, int, int]:
            """In a tie, what other families have too, and then the simplest."""
            elsewhere = min((self.n_families[cause] for cause in causes), default=0)
            return counts[causes], elsewhere > 1, -len(causes)

        causes = max(counts, key=standing, default=())
        if len(members) == 1 and members[0].row in votes and self._is_odd(members[0]):
            layout = self.links[members[0].row].verdict.hypothesis.layout
            shared = [repair for repair in layout if self.n_families[repair.cause] > 1]
            same_shape = self.verifier.shape("act", sources[members[0].row]) == members[0].shape
            options = [assumed(shared if same_shape else layout)]
            return {members[0].row: self._first_that_suits(options, members[0], sources[members[0].row])}
        by_shapes: dict[Hashable, list[Hypothesis]] = {}
        for item in (item for item in members if votes.get(item.row) == causes):
            link = self.links[item.row]
            by_shapes.setdefault((item.shape, self.verifier.shape("act", link.act)), []).append(
                link.verdict.hypothesis
            )
        usual = {shapes: _usual(hypotheses) for shapes, hypotheses in by_shapes.items()}
        chosen = {}
        for item in members:
            act = sources[item.row]
            own = self.links[item.row].verdict.hypothesis if item.row in votes else None
            shapes = item.shape, self.verifier.shape("act", act)
            if own and votes[item.row] == causes and _is_particular(own) and self.links[item.row].act == act:
                chosen[item.row] = own
                continue
            options = [usual[shapes]] if shapes in usual else [*usual.values()]
            if own and shapes not in usual and shapes[0] != shapes[1]:
                options.insert(0, assumed(own.layout))
            options = [assumed(option.layout) if _is_particular(option) else option for option in options]
            chosen[item.row] = self._first_that_suits(options, item, act)
        return chosen

    def _first_that_suits(self, options: list[Hypothesis], item: Item, act: int) -> Hypothesis:
        link = self.links.get(item.row)
        known = link.repairs if link and link.act == act else None
        suiting = (h for h in options if h.repairs == known or suits(h, self.verifier, item.row, act))
        return next(suiting, assumed())

    def _is_odd(self, item: Item) -> bool:
        """Whether a tensor with no family has a change that nothing else in a sizeable model has."""
        link = self.links[item.row]
        hypothesis, same_shape = link.verdict.hypothesis, self.verifier.shape("act", link.act) == item.shape
        unique = [cause for cause in hypothesis.causes if self.n_families[cause] < 2]
        if "permuted_rows" in unique and "take(" in hypothesis.expression().text():
            return len(self.items) > 1
        if {"scaled", "offset", "mapped", "channel_scaled", "shifted"}.intersection(unique):
            return len(self.items) > _PEERS and not hypothesis.expression().names
        peers = (own for own in self.families if len(own) > 1 and len(own[0].shape) == len(item.shape))
        return same_shape and bool({*MOVES_VALUES}.intersection(unique)) and sum(map(len, peers)) > _PEERS


def _is_particular(hypothesis: Hypothesis) -> bool:
    """Whether it names other tensors or changes the reference, and so cannot serve another tensor."""
    return bool(hypothesis.expression().names) or not hypothesis.fixes


def _usual(hypotheses: list[Hypothesis]) -> Hypothesis:
    """Constants or orders that each fit one tensor would not hold for the next checkpoint."""
    forms = [hypothesis.expression().form for hypothesis in hypotheses]
    form, count = Counter(forms).most_common(1)[0]
    first = hypotheses[forms.index(form)]
    if count > 1 or len(forms) == 1:
        return first
    shared = 0
    while all(h.repairs[shared : shared + 1] == first.repairs[shared : shared + 1] != () for h in hypotheses):
        shared += 1
    fitted = {"scaled", "offset", "permuted_rows"}.intersection(first.causes)
    return replace(first, repairs=first.repairs[:shared]) if fitted else first


def breaks_convention(own: Link, usual: Link) -> bool:
    """Whether a tensor is proven to need something else than its pattern does."""
    if not own.proven or usual.outcome.matches or (own.act, own.expression) == (usual.act, usual.expression):
        return False
    return usual.error > _BETTER * own.error or usual.error > own.error + FAR_OFF
