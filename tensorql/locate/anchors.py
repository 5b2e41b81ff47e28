"""An engine's steps are paired by the weights that they use, which no fault in their values can mislead.

1. Two steps that use the same weights are anchors, and what feeds one is what feeds the other.
2. The parts of attention and of a choice pair where a pair feeds both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorql.capture.recorder import WEIGHTS
from tensorql.core.boxes import long_sizes
from tensorql.core.catalog import NULL
from tensorql.locate.axis_order import AxisOrder
from tensorql.locate.runs import Run
from tensorql.locate.step_pairs import StepPair
from tensorql.locate.trace_samples import best_layout, sample_steps
from tensorql.locate.weight_pairs import WeightPair
from tensorql.trace.graph import TraceGraph, first_rows

_ROLES = ("query", "key", "value", "attention", "choice")
_LEAST_USED = 0.25
"""A state-space layer uses most of its weights in its own code, where they mark no step."""


def names_weights(run: Run) -> bool:
    return any(WEIGHTS in facts for facts in run.facts.values())


def role_of(name: str) -> str | None:
    """Return the part of attention or of a choice that a step is. An argument may be called `key` too."""
    role = name.rpartition(":")[2].partition("@")[0]
    return role if role in _ROLES and ":input:" not in name else None


class _Side:
    def __init__(self, run: Run, partners: Mapping[str, Collection[str]], results: Collection[str]) -> None:
        """`partners` gives the port's weights for each of this side's that has a pair."""
        catalog = run.trace.catalog
        rows = list(first_rows(catalog).values())
        self.run = run
        self.graph = TraceGraph(catalog)
        self.forms = list(zip(self.graph.sizes, catalog.by_dtype(lambda dtype: dtype.inexact)[rows].tolist()))
        self.roles = list(map(role_of, self.graph.names))
        # What a router returns for each of its choices is in their order, which is arbitrary.
        places = list(zip(catalog.column("node")[rows].tolist(), self.graph.sizes))
        slots = {place for place, role in zip(places, self.roles) if role == "choice"}
        self.steps = [
            step
            for step, name in enumerate(self.graph.names)
            if name not in results and (self.roles[step] or places[step] not in slots)
        ]
        named = {name: facts.get(WEIGHTS, ()) for (name, _), facts in reversed(run.facts.items())}
        if not names_weights(run):
            # A module's output uses the weights under its path.
            under = _by_module(partners)
            is_output = (catalog.column("slot") != NULL) & (catalog.column("kind") == "output")
            named = {catalog.name[row]: under[catalog.column("node")[row]] for row in rows if is_output[row]}
        self.weights = [
            frozenset(partner for weight in named.get(name, ()) for partner in partners.get(weight, ()))
            for name in self.graph.names
        ]


def _by_module(names: Iterable[str]) -> dict[str, list[str]]:
    under = defaultdict(list)
    for name in names:
        for at in (at for at, letter in enumerate(name) if letter == "."):
            under[name[:at]].append(name)
    return under


class Anchors:
    def __init__(
        self, runs: Sequence[Run], weights: Sequence[WeightPair], results: Sequence[set[str]]
    ) -> None:
        """`runs` and `results` have an entry for the reference, and then one for the port."""
        partners = {pair.ours.name: [source.name for source in pair.sources] for pair in weights}
        self._ours = _Side(runs[0], partners, results[0])
        own = {name: [name] for names in partners.values() for name in names}
        self._theirs = _Side(runs[1], own, results[1])
        self._weights = {pair.theirs.name: pair for pair in weights}
        self._anchors = dict(self._alike(lambda side, step: side.weights[step] or None))
        self._partners: dict[int, int] = {}

    def are_enough(self) -> bool:
        """Tell whether enough of the weights that pair have led to a pair of steps."""
        used = {name for step in self._anchors for name in self._ours.weights[step]}
        return bool(used) and len(used) >= _LEAST_USED * len(self._weights)

    def pairs(self) -> list[StepPair]:
        weights = [self._ours.weights[step] for step in self._anchors]
        self._partners = dict(self._anchors)
        for (step, partner), own in zip(self._anchors.items(), weights):
            if not any(other < own for other in weights):
                self._pair_inputs(step, partner)
        self._pair_opened_steps()
        self._pair_by_name()
        columns = self._column_orders()
        return [
            self._pair(step, other, columns.get(other, ())) for step, other in sorted(self._partners.items())
        ]

    def _pair_by_name(self) -> None:
        taken = set(self._partners.values())
        for step, other in self._alike(lambda side, at: None if side.roles[at] else side.graph.names[at]):
            if step not in self._partners and other not in taken:
                self._partners[step] = other

    def _alike(self, key_of: Callable[[_Side, int], Hashable]) -> list[tuple[int, int]]:
        """Pair the steps that have one key and one size, in their order."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for at, side in enumerate((self._ours, self._theirs)):
            for step in side.steps:
                if (key := key_of(side, step)) is not None:
                    groups[key, side.forms[step]][at].append(step)
        return sorted(pair for group in groups.values() for pair in zip(*group))

    def _pair_inputs(self, step: int, partner: int) -> None:
        ours = _only_of_their_form(self._ours, step)
        theirs = _only_of_their_form(self._theirs, partner)
        for form in ours.keys() & theirs.keys():
            parent = ours[form]
            other = theirs[form]
            is_float = form[1]
            if is_float and self._may_pair(parent, other):
                self._partners[parent] = other
                # A norm without weights is known by the step that it feeds.
                ops = self._ours.graph.ops[parent], self._theirs.graph.ops[other]
                if not self._ours.weights[parent] and all("norm" in str(op).lower() for op in ops):
                    self._pair_inputs(parent, other)

    def _may_pair(self, step: int, partner: int) -> bool:
        earlier = [other for other, its in self._partners.items() if its == partner]
        if step in self._partners:
            # The port may do in a further step what the reference's module does itself, such as scaling.
            is_further = self._theirs.graph.parents[partner] == [self._anchors.get(step)]
            return is_further and not earlier
        # The port's step takes one value in a replay, so it can stand only for steps in a row.
        return all(self._ours.graph.children[other] == [step] for other in earlier[-1:])

    def _pair_opened_steps(self) -> None:
        for roles in (_ROLES[:3], _ROLES[3:]):
            feeding = [
                self._ours.graph.nearest_among(self._partners),
                self._theirs.graph.nearest_among(set(self._partners.values())),
            ]
            offered = defaultdict(list)
            for step in (step for step in self._ours.steps if self._ours.roles[step] in roles):
                for parent in feeding[0][step]:
                    key = self._ours.roles[step], self._ours.forms[step], self._partners[parent]
                    offered[key].append(step)
            for other in (step for step in self._theirs.steps if self._theirs.roles[step] in roles):
                role = self._theirs.roles[other]
                parents = set(feeding[1][other])
                if role == "choice":  # A router may choose before it has handed its scores on as a step.
                    parents.update(earlier for parent in feeding[1][other] for earlier in feeding[1][parent])
                found = (offered[role, self._theirs.forms[other], parent] for parent in parents)
                if free := [step for steps in found for step in steps if step not in self._partners]:
                    # A router may first choose among groups.
                    self._partners[max(free) if role == "choice" else min(free)] = other

    def _column_orders(self) -> dict[int, tuple[int, ...]]:
        """Where the port has a matrix's rows in another order, its product has the columns in that order.

        That is a convention only where something may undo it. Elsewhere the product is judged as it stands.
        """
        paired = set(self._partners.values())
        feeding = self._theirs.graph.nearest_among(paired)
        followers: dict[int, list[int]] = defaultdict(list)
        for step in paired:
            for parent in feeding[step]:
                followers[parent].append(step)
        orders: dict[int, tuple[int, ...]] = {}
        for step in paired:
            matrices = self._matrices(step)
            order = _shortest_period(matrices[0].row_order) if len(matrices) == 1 else ()
            if order and not self._theirs.graph.sizes[step] % len(order):
                orders |= dict.fromkeys(self._until_undone(step, len(order), feeding, followers), order)
        return orders

    def _matrices(self, step: int) -> list[WeightPair]:
        pairs = (self._weights[name] for name in self._theirs.weights[step] if name in self._weights)
        return [pair for pair in pairs if len(pair.ours.tensor.shape) > 1]

    def _until_undone(
        self, step: int, period: int, feeding: Sequence[frozenset[int]], followers: Mapping[int, list[int]]
    ) -> list[int]:
        """Return the steps that share a step's order of columns, or none if it would spread.

        Attention does not mind the order within the heads of its query and key. Slices may regroup any order.
        """
        graph = self._theirs.graph
        sharing = [step]
        for follower in followers[step]:
            role = self._theirs.roles[follower]
            if graph.sizes[follower] < graph.sizes[step] and not self._matrices(follower):
                continue
            if role in ("query", "key") and period <= graph.shapes[follower][-1]:
                further = [follower]
            elif role or self._matrices(follower) or len(feeding[follower]) > 1:
                further = []
            else:
                further = self._until_undone(follower, period, feeding, followers)
            if not further:
                return []
            sharing += further
        return sharing if followers[step] else []

    def _pair(self, step: int, partner: int, columns: tuple[int, ...]) -> StepPair:
        layout = replace(self._axis_order(step, partner), columns=columns)
        return StepPair(
            self._ours.graph.names[step], self._theirs.graph.names[partner], layout, is_certain=True
        )

    def _axis_order(self, step: int, partner: int) -> AxisOrder:
        """Each runtime gives attention one form, and a matrix has its features last. Else values tell."""
        sides = (self._ours, step), (self._theirs, partner)
        shapes = [side.graph.shapes[at] for side, at in sides]
        is_matrix = min(len(long_sizes(shape)) for shape in shapes) <= 2 and AxisOrder().keeps_axes(*shapes)
        if self._ours.roles[step] or is_matrix:
            return AxisOrder()
        sizes = {self._ours.graph.sizes[step]}
        ours, theirs = (sample_steps(side.run.values, [side.graph.names[at]], sizes)[0] for side, at in sides)
        return best_layout(ours, theirs) if ours and theirs else AxisOrder()


def _only_of_their_form(side: _Side, step: int) -> dict[tuple[int, bool], int]:
    parents = side.graph.parents[step] if side.graph.has_inputs[step] else []
    forms = [side.forms[parent] for parent in parents]
    return {form: parent for form, parent in zip(forms, parents) if forms.count(form) == 1}


def _shortest_period(order: tuple[int, ...]) -> tuple[int, ...]:
    """An order that is the same within each head is given for one head."""
    for period in (period for period in range(1, len(order)) if not len(order) % period):
        runs = np.reshape(order, (-1, period)) - np.arange(0, len(order), period)[:, None]
        if (runs == runs[0]).all() and runs.max() < period:
            return order[:period]
    return order
