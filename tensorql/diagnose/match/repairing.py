"""Links that leave an error are searched for repairs. What tensors share is found and paid for once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import inf, log2

from tensorql.core.statuses import DIFFERS, NONFINITE, SHAPE
from tensorql.diagnose.causes.search import Probe, search
from tensorql.diagnose.match.items import Item, grouped
from tensorql.diagnose.match.links import Link, Linker, Links, Noise, Trial
from tensorql.diagnose.repairs import Hypothesis
from tensorql.diagnose.score import FAR, GAIN, MOST_FOR_A_CONSTANT

_LEADERS = 3
"""This many of a family are searched one at a time, in the hope of a repair that suits the rest."""
_SHARED_TRIES = 3


def with_repairs(linker: Linker, links: Links, items: Sequence[Item]) -> Links:
    first = links
    left = [item for item in items if item.row in links and _is_open(links[item.row])]
    for _ in range(_LEADERS):
        links, left = _after_leaders(linker, links, left)
    links = _searched(linker, links, [item.row for item in left], on_top=False)
    # A second fault may lie behind the first, or behind a layout that was assumed.
    rows = [item.row for item in items if item.row in links and _is_open(first[item.row])]
    rows = [row for row in rows if links[row].repairs and links[row].error and _is_open(links[row])]
    return _searched(linker, links, rows, on_top=True)


def _is_open(link: Link) -> bool:
    is_unlike = link.outcome.status in (SHAPE, NONFINITE, DIFFERS)
    return is_unlike and link.noise in (None, Noise.ROUNDING) and link.hypothesis.fixes and not link.symptom


def _after_leaders(linker: Linker, links: Links, items: list[Item]) -> tuple[Links, list[Item]]:
    """Search one of each family, try its repair on the others, and return those that are left."""
    verifier = linker.verifier

    def form(item: Item) -> tuple[object, ...]:
        sides = verifier.tensor("ref", item.row), verifier.tensor("act", links[item.row].act)
        return item.family, *((tensor.shape, tensor.dtype) for tensor in sides)

    groups = [group for group in grouped((form(item), item.row) for item in items).values() if len(group) > 1]
    led = dict(_searched(linker, links, [group[0] for group in groups], on_top=False))
    done = {group[0] for group in groups}
    trials = []
    for leader, *followers in groups:
        link = led[leader]
        # That values fit a narrower type must be seen in each tensor.
        is_general = link.hypothesis.fixes and all(repair.cause != "rounded" for repair in link.repairs)
        if is_general and link.expression != links[leader].expression and link.is_near:
            trials += [(link, Trial(row, links[row].act, link.hypothesis)) for row in followers]
    for (leader_link, trial), link in zip(trials, linker.measured([trial for _, trial in trials])):
        is_as_good = link.error <= GAIN * leader_link.error and link.is_near
        if is_as_good and link.improves_on(links[trial.row]):
            led[trial.row] = link
            done.add(trial.row)
    return led, [item for item in items if item.row not in done]


def _searched(linker: Linker, links: Links, rows: Sequence[int], on_top: bool) -> Links:
    """`on_top` keeps each link's repairs, and looks for more. Otherwise any that are found replace them."""
    verifier = linker.verifier
    probes = []
    for row in rows:
        link = links[row]
        act = linker.repaired(row, link) if on_top else verifier.tensor("act", link.act)
        outcome = link.outcome if link.outcome.status >= NONFINITE else None
        probes.append(Probe(verifier.tensor("ref", row), act, outcome, verifier.mask(row), not linker.is_run))
    trials: list[Trial] = []
    unchanged: list[Trial] = []
    for row, candidates in zip(rows, search(verifier, probes)):
        link = links[row]
        for hypothesis in (candidate.hypothesis for candidate in candidates):
            if on_top:
                if not hypothesis.repairs or (link.hypothesis.is_fitted and hypothesis.is_fitted):
                    continue
                scale = link.hypothesis.scale * hypothesis.scale
                hypothesis = replace(hypothesis, repairs=(*link.repairs, *hypothesis.repairs), scale=scale)
            trial = Trial(row, link.act, hypothesis)
            (unchanged if hypothesis.repairs == link.repairs else trials).append(trial)
    # The sample has shown how much of these may be rounding.
    known = linker.linked(unchanged, [links[trial.row].outcome for trial in unchanged])
    judged = {trial.row: link for trial, link in zip(unchanged, known) if link.noise is Noise.ROUNDING}
    return linker.with_better({**links, **judged}, trials)


def without_drift(linker: Linker, links: Links, items: Sequence[Item]) -> Links:
    """Training moves a tensor's mean and size too. So a loose fit is no cause where peers moved as far."""
    linked = [item for item in items if item.row in links and 0 < links[item.row].error < inf]
    fitted = [item for item in linked if _has_a_constant(links[item.row])]
    plain = [item for item in linked if not links[item.row].hypothesis.is_fitted and links[item.row].is_near]
    moved = grouped((key, links[item.row].error) for item in plain for key in (item.family, item.is_vector))
    trials = (
        [
            Trial(item.row, links[item.row].act, Hypothesis(links[item.row].hypothesis.layout))
            for item in fitted
        ]
        if plain
        else []
    )
    changed = dict(links)
    for item, unfitted in zip(fitted, linker.measured(trials)):
        farthest = max(moved.get(item.family) or moved.get(item.is_vector, [0.0]))
        if unfitted.error <= min(FAR * links[item.row].error, GAIN * farthest):
            changed[item.row] = unfitted
    return changed


def _has_a_constant(link: Link) -> bool:
    return any(repair.cause in ("scaled", "offset") for repair in link.repairs)


def with_shared_constants(linker: Linker, links: Links) -> Links:
    """A constant or an order that other tensors have replaces a tensor's own, if that saves bits.

    It also explains a tensor that is too small to prove a constant alone.
    """
    links = dict(links)
    fitted = [row for row, link in links.items() if link.is_proven and _can_be_shared(link)]
    small = [
        row
        for row, link in links.items()
        if _is_open(link) and link.error and link.outcome.n_compared <= MOST_FOR_A_CONSTANT
    ]
    small = [row for row in small if not links[row].hypothesis.is_fitted]
    for rows in grouped((links[row].hypothesis.causes, row) for row in fitted).values():
        rows = [*rows, *small]
        for _ in range(_SHARED_TRIES):
            counts = Counter(links[row].expression for row in rows if links[row].hypothesis.is_fitted)
            if not counts:
                break
            best = max(rows, key=lambda row: (counts[links[row].expression], links[row].outcome.n_compared))
            shared = links[best].hypothesis
            rows = [row for row in rows if links[row].expression != shared.expression()]
            trials = list(filter(linker.suits, (Trial(row, links[row].act, shared) for row in rows)))
            for trial, link in zip(trials, linker.measured(trials)):
                if _saves_bits(link, links[trial.row]):
                    links[trial.row] = link
                    rows.remove(trial.row)
    return links


def _can_be_shared(link: Link) -> bool:
    return link.hypothesis.is_fitted and link.hypothesis.fixes and not link.expression.names


def _saves_bits(shared: Link, own: Link) -> bool:
    if not own.hypothesis.is_fitted:
        return shared.is_near and shared.improves_on(own)
    if shared.outcome.matches or own.outcome.matches or shared.outcome.residual is None:
        return shared.outcome.matches
    lost = min(own.outcome.n_compared, MOST_FOR_A_CONSTANT) * log2(shared.outcome.rel_l2 / own.outcome.rel_l2)
    return lost <= sum(repair.cost for repair in own.repairs)
