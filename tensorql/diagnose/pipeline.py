"""The stages of `why` lead from two snapshots to each tensor's link and convention, and the exceptions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field, replace
from math import inf

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.records import dataclass
from tensorql.core.statuses import EXTRA, NONFINITE, SHAPE
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes.symptoms import Describer
from tensorql.diagnose.causes.temperature import with_temperatures
from tensorql.diagnose.causes.updates import Base, with_updates_explained
from tensorql.diagnose.evidence.propagation import Propagation, propagation
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.likely_bugs import Judge, Judgement
from tensorql.diagnose.match.assignment import free_extras, reassigned
from tensorql.diagnose.match.by_names import with_named_pairs
from tensorql.diagnose.match.conventions import conventions
from tensorql.diagnose.match.items import Item, items_of
from tensorql.diagnose.match.links import Linker, Links, Noise, Trial
from tensorql.diagnose.match.peers import groups_of, with_quantisation_doubted
from tensorql.diagnose.match.repairing import with_repairs, with_shared_constants, without_drift
from tensorql.diagnose.match.ties import Tie, find_ties
from tensorql.diagnose.repairs import MOVES_VALUES, Hypothesis, composed
from tensorql.diagnose.structure.steps import Structure, find_structure
from tensorql.diagnose.structure.target import Requirement


@dataclass(frozen=True)
class Context:
    """A `Context` is what a statement gives beside the two sides."""

    reference: str | None = None
    """`reference` is what a step can call the reference, if anything."""
    base: Base | None = None
    floors: Mapping[int, float] = field(default_factory=dict)
    """For rows of the statement's join, `floors` has the `rel_l2` of a run that is known to be good."""


@dataclass(frozen=True)
class Pairing:
    """Its rows are those of `verifier`'s join, which has the two sides after the steps of `structure`."""

    context: Context
    structure: Structure
    given_rows: Mapping[int, int]
    """`given_rows` has the row of the statement's own join, for each row that has one."""
    outcomes: Mapping[int, Outcome]
    """`outcomes` compares the selected rows as they stand."""
    linker: Linker
    items: Sequence[Item]
    links: Links
    usual: Links = field(default_factory=dict)
    """`usual` has each tensor as its convention would pair and change it."""
    missing_copies: Sequence[Tie] = ()
    extra_copies: Sequence[Tie] = ()

    @property
    def verifier(self) -> Verifier:
        return self.structure.verifier

    @property
    def required(self) -> dict[int, Requirement]:
        required = self.structure.required
        return {item.row: required[item.name] for item in self.items if item.name in required}


@dataclass(frozen=True)
class Explanation:
    pairing: Pairing
    flow: Propagation
    judgement: Judgement
    absorbed: Mapping[str, str]
    """For each tensor of the reference that the actual has multiplied into another, this names that one."""


def pair_up(given: Verifier, given_outcomes: Mapping[int, Outcome], context: Context) -> Pairing:
    """`given_outcomes` has the selected rows of the statement's join, in order."""
    is_run = given.join.ref.catalog.ordered
    structure = find_structure(given, given_outcomes, context.reference, is_run)
    verifier = structure.verifier
    given_rows = _given_rows(given, verifier)
    outcomes = _outcomes(given, given_outcomes, given_rows, structure)
    floors = {row: context.floors[at] for row, at in given_rows.items() if at in context.floors}
    storages = {name: making.storage for name, making in structure.made.items() if making.storage}
    linker = Linker(verifier, is_run, floors, storages)
    items = _items(verifier, outcomes)
    pairing = Pairing(context, structure, given_rows, outcomes, linker, items, {})
    for stage in (_link_by_name, _find_temperatures, _repair, _assign, _find_copies, _find_conventions):
        pairing = stage(pairing)
    return pairing


def explain(pairing: Pairing) -> Explanation:
    """Look further into what the links leave, and then settle the exceptions."""
    linker = pairing.linker
    links = _with_conventions_adopted(pairing)
    if pairing.context.base:
        links = with_updates_explained(linker, links, pairing.context.base)
    flow = _flow(pairing, links)
    selected = [item for item in pairing.items if item.row in pairing.outcomes]
    described = [item for item in selected if item.name not in pairing.structure.unsorted]
    links = Describer(linker, groups_of(linker, links, described), flow, pairing.context.reference).described(
        links
    )
    pairing = _find_conventions(replace(pairing, links=links))
    absorbed = _absorbed(pairing)
    groups = groups_of(linker, links, [item for item in selected if item.name not in absorbed])
    judgement = Judge(linker, groups, links, pairing.usual, pairing.required, flow).judgement()
    judgement.exceptions |= {item.row: () for item in selected if item.name in pairing.structure.unsorted}
    return Explanation(pairing, flow, judgement, absorbed)


def _key(verifier: Verifier, row: int) -> Hashable:
    return verifier.join.catalog.name[row], verifier.place(row)


def _given_rows(given: Verifier, verifier: Verifier) -> dict[int, int]:
    if verifier is given:
        return {row: row for row in range(len(given.join))}
    by_key = {_key(given, row): row for row in range(len(given.join))}
    keys = (_key(verifier, row) for row in range(len(verifier.join)))
    return {row: by_key[key] for row, key in enumerate(keys) if key in by_key}


def _outcomes(
    given: Verifier,
    given_outcomes: Mapping[int, Outcome],
    given_rows: Mapping[int, int],
    structure: Structure,
) -> dict[int, Outcome]:
    """Only the rows that a step has changed are compared again."""
    verifier = structure.verifier
    if verifier is given:
        return dict(given_outcomes)
    changed = {*structure.made, *structure.decoded.values(), *structure.folded}
    places = {given.place(row) for row in given_outcomes}
    found: dict[int, Outcome | None] = {}
    for row, name in enumerate(verifier.join.catalog.name.tolist()):
        at = given_rows.get(row)
        if at is not None and at in given_outcomes:
            is_same = (
                name not in changed and verifier.comparison.statuses[row] == given.comparison.statuses[at]
            )
            found[row] = given_outcomes[at] if is_same else None
        elif at is None and name in structure.selected and verifier.place(row) in places:
            found[row] = None
    stale = np.array([row for row, outcome in found.items() if not outcome], np.int64)
    fresh = iter(
        verifier.outcomes(
            stale,
            with_rows="storage" in verifier.join.catalog.optional
            or "storage" in verifier.join.act.catalog.optional,
        )
    )
    return {row: outcome or next(fresh) for row, outcome in found.items()}


def _items(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> list[Item]:
    """A selected tensor that only the actual has may belong to any that only the reference has."""
    is_wanted = np.zeros(len(verifier.join), bool)
    is_wanted[list(outcomes)] = True
    if any(outcome.status == EXTRA for outcome in outcomes.values()):
        is_wanted |= verifier.join.act_rows == NULL
    return items_of(verifier, "ref", np.flatnonzero(is_wanted & verifier.usable("ref")).tolist())


def _link_by_name(pairing: Pairing) -> Pairing:
    partners = pairing.structure.partners
    is_usable = pairing.verifier.usable("act")
    rows = [item.row for item in pairing.items]
    proposed = [
        Trial(row, partners[row].row, Hypothesis(partners[row].layout)) for row in rows if row in partners
    ]
    proposed = [trial for trial in proposed if trial.act != trial.row or trial.hypothesis.repairs]
    links = dict(zip((trial.row for trial in proposed), pairing.linker.measured(proposed)))
    standing = [Trial(row, row) for row in rows if is_usable[row] and row not in links]
    outcomes = [pairing.outcomes[trial.row] for trial in standing]
    links.update(zip((trial.row for trial in standing), pairing.linker.linked(standing, outcomes)))
    return replace(pairing, links=with_quantisation_doubted(pairing.linker, links, pairing.items))


def _find_temperatures(pairing: Pairing) -> Pairing:
    return replace(pairing, links=with_temperatures(pairing.verifier, pairing.links, pairing.items))


def _repair(pairing: Pairing) -> Pairing:
    items = [item for item in pairing.items if item.name not in pairing.structure.unsorted]
    return replace(pairing, links=with_repairs(pairing.linker, pairing.links, items))


def _assign(pairing: Pairing) -> Pairing:
    """A tensor that equals a paired one needs no partner of its own, and in a run would take a wrong one."""
    linker = pairing.linker
    unpaired = [item.row for item in pairing.items if item.row not in pairing.links]
    copies = (
        {tie.copy.row for tie in find_ties(pairing.verifier, "ref", unpaired, list(pairing.links))}
        if linker.is_run
        else set()
    )
    items = [item for item in pairing.items if item.row not in copies]
    links = with_named_pairs(linker, reassigned(linker, pairing.links, items), items)
    moved = [item for item in items if links.get(item.row) is not pairing.links.get(item.row)]
    links = with_repairs(linker, with_quantisation_doubted(linker, links, items), moved)
    links = with_shared_constants(linker, links)
    return replace(pairing, links=without_drift(linker, links, items))


def _find_copies(pairing: Pairing) -> Pairing:
    verifier = pairing.verifier
    both = np.flatnonzero(verifier.usable("ref") & verifier.usable("act")).tolist()
    paired = dict(zip(both, both)) | {row: link.act for row, link in pairing.links.items()}
    missing = [item.row for item in pairing.items if item.row not in paired and item.row in pairing.outcomes]
    extra = [row for row in free_extras(verifier, pairing.links) if row in pairing.outcomes]
    missing_copies = find_ties(verifier, "ref", missing, list(paired))
    unseen = [Trial(row, row) for row in {tie.original.row for tie in missing_copies} - pairing.links.keys()]
    copies = {tie.copy.row for tie in missing_copies}
    return replace(
        pairing,
        items=[
            item
            for item in pairing.items
            if item.row not in copies and (item.row in pairing.outcomes or item.row in paired)
        ],
        links={
            **pairing.links,
            **dict(zip((trial.row for trial in unseen), pairing.linker.measured(unseen))),
        },
        missing_copies=missing_copies,
        extra_copies=find_ties(verifier, "act", extra, list(paired.values())),
    )


def _find_conventions(pairing: Pairing) -> Pairing:
    partners = pairing.structure.partners
    required: dict[int, Trial | None] = {}
    for row, requirement in pairing.required.items():
        is_there = row in partners and pairing.verifier.name("act", partners[row].row) == requirement.name
        required[row] = Trial(row, partners[row].row, Hypothesis(requirement.repairs)) if is_there else None
    return replace(
        pairing, usual=conventions(pairing.linker, pairing.links, pairing.items, required, pairing.usual)
    )


def _with_conventions_adopted(pairing: Pairing) -> Links:
    """A tensor that proves nothing itself is judged as its convention would have it."""
    links = dict(pairing.links)
    holders = {link.act: row for row, link in links.items()}
    for row, usual in pairing.usual.items():
        own = links.get(row)
        holder = holders.get(usual.act, row)
        rival = links.get(holder) if holder != row else None
        if (own and own.is_proven) or (rival and rival.is_proven):
            continue
        if rival and rival.act == usual.act:
            del links[holder]
        if not own or own.act != usual.act or not own.improves_on(usual):
            links[row] = usual
    changed = [item for item in pairing.items if links.get(item.row) is not pairing.links.get(item.row)]
    return without_drift(pairing.linker, with_repairs(pairing.linker, links, changed), pairing.items)


def _flow(pairing: Pairing, links: Links) -> Propagation:
    verifier = pairing.verifier
    errors = {}
    for row, link in links.items():
        # A port may store a tensor in its own order, and compute the same.
        first = link.repairs[0].cause if link.repairs else "padded"
        changes_values = link.act == row and first not in (*MOVES_VALUES, "padded", "shifted")
        outcome = pairing.outcomes.get(row, link.outcome) if changes_values else link.outcome
        if outcome.status == SHAPE:  # It has no error to pass on, and is not equal either.
            continue
        error = inf if outcome.status == NONFINITE else outcome.residual or 0.0
        errors[row] = 0.0 if link.noise is Noise.KNOWN_GOOD else error

    def tensors(row: int) -> tuple[Tensor, Tensor]:
        link = links.get(row)  # A row that `where` left out may still feed one that it chose.
        layout = composed(*link.hypothesis.layout) if link else composed()
        return verifier.tensor("ref", row), layout.applied(verifier.tensor("act", link.act if link else row))

    return propagation(verifier, errors, tensors)


def _absorbed(pairing: Pairing) -> dict[str, str]:
    holders: dict[str, str] = {}
    for row, link in pairing.links.items():
        operands = (
            operand
            for repair in link.repairs
            if repair.cause == "channel_scaled"
            for operand in repair.operands
        )
        named = (leaf.name for operand in operands for leaf in operand.leaves() if leaf.snapshot)
        holders |= dict.fromkeys(named, pairing.verifier.name("ref", row))

    def is_gone(item: Item) -> bool:
        link = pairing.links.get(item.row)
        return link is None or link.cause == "constant"

    return {item.name: holders[item.name] for item in pairing.items if item.name in holders and is_gone(item)}
