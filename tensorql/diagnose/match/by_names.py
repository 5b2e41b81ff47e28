"""Values cannot pair a constant, or a tensor that is wholly wrong. The names of the other pairs can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tensorql.aggregations.batch import SideName
from tensorql.diagnose.match.assignment import free_extras
from tensorql.diagnose.match.items import Item, grouped, items_of
from tensorql.diagnose.match.links import Linker, Links, Trial
from tensorql.names.families import affinity, module_of, numbers_in, share_a_word
from tensorql.names.patterns import Pattern
from tensorql.names.rename_rules import rename_rules
from tensorql.names.roles import parent_of

_MAX_RULES = 200

Pairs = Iterator[tuple[Item, Item]]
Way = Callable[[Linker, Links, list[Item], list[Item]], Pairs]


def with_named_pairs(linker: Linker, links: Links, items: Sequence[Item]) -> Links:
    ways: tuple[Way, ...] = (_by_rules, _beside_their_siblings, _equal_constants)
    links = dict(links)
    for way in ways:
        wanted = [item for item in items if item.row not in links]
        offered = items_of(linker.verifier, "act", free_extras(linker.verifier, links)) if wanted else []
        trials = _once_each(way(linker, links, wanted, offered)) if offered else []
        links.update(zip((trial.row for trial in trials), linker.measured(trials)))
    return links


def _once_each(pairs: Iterable[tuple[Item, Item]]) -> list[Trial]:
    taken: set[Item] = set()
    trials = []
    for wanted, offered in pairs:
        if wanted not in taken and offered not in taken:
            taken |= {wanted, offered}
            trials.append(Trial(wanted.row, offered.row))
    return trials


def _by_rules(linker: Linker, links: Links, wanted: list[Item], offered: list[Item]) -> Pairs:
    """A rule counts once two proven pairs follow it."""
    name = linker.verifier.name
    renamed = ((row, link.act) for row, link in links.items() if link.act != row and link.is_proven)
    support = Counter(
        rule for row, act in renamed for rule in rename_rules(name("act", act), name("ref", row))
    )
    by_name = {(item.place, item.name): item for item in wanted}
    names = [item.name for item in offered]
    for (text, template), count in support.most_common(_MAX_RULES):
        pattern = Pattern(text)
        fill = pattern.filler(template)
        for at, captures in pattern.matches(names) if count > 1 else ():
            if item := by_name.get((offered[at].place, fill(captures))):
                yield item, offered[at]


def _beside_their_siblings(linker: Linker, links: Links, wanted: list[Item], offered: list[Item]) -> Pairs:
    """A bias lies beside its weight. Its own part of the name is the last word, or all after the last dot."""
    name = linker.verifier.name
    for holder in (module_of, parent_of):
        homes = grouped(
            (holder(name("ref", row)), holder(name("act", link.act))) for row, link in links.items()
        )
        ours = grouped(
            ((item.place, home, item.numel), item)
            for item in wanted
            for home in set(homes.get(holder(item.name), ()))
            if home
        )
        theirs = grouped(((item.place, holder(item.name), item.numel), item) for item in offered)
        for key, items in ours.items():
            if len(items) == len(theirs.get(key, ())) == 1:
                yield items[0], theirs[key][0]


def _equal_constants(linker: Linker, links: Links, wanted: list[Item], offered: list[Item]) -> Pairs:
    """Such tensors are too common to pair, unless their names have the same numbers and share a word."""

    def constants(side: SideName, items: list[Item]) -> dict[Hashable, list[Item]]:
        extremes = linker.verifier.statistics(side, [item.row for item in items])[:, 2:].tolist()
        return grouped(
            ((item.place, item.numel, numbers_in(item.name), low), item)
            for item, (low, high) in zip(items, extremes)
            if low == high
        )

    ours = constants("ref", wanted)
    theirs = constants("act", offered) if ours else {}
    pairs = [
        (item, other)
        for key, items in ours.items()
        for item in items[:_MAX_RULES]
        for other in theirs.get(key, [])[:_MAX_RULES]
        if share_a_word(item.name, other.name)
    ]
    return iter(sorted(pairs, key=lambda pair: -affinity(pair[0].name, pair[1].name)))
