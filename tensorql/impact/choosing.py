"""A choice of forms is predicted from their shares, measured, and made again if the prediction was wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.impact.budget import Choice, choice_of, chosen
from tensorql.impact.forms import Form
from tensorql.impact.measuring import Measuring
from tensorql.impact.shares import Shares
from tensorql.impact.tally import NOISE, Tally

MOST_SURPRISE = 1.5
"""A mix may measure this many times its prediction."""
_MOST_ROUNDS = 4
_N_STANDARD_ERRORS = 4

Tried = tuple[Choice, Tally]


def best_choice(measuring: Measuring, measured: Sequence[Shares], budget: int) -> Tried:
    """No choice is worse than a single form that fits."""
    tried = [*_mixes(measuring, measured, budget), *_single_forms(measured)]
    return min((each for each in tried if each[0].nbytes <= budget), key=lambda each: each[1].total)


def is_as_predicted(choice: Choice, tally: Tally) -> bool:
    return tally.total <= MOST_SURPRISE * choice.predicted + NOISE


def _mixes(measuring: Measuring, measured: Sequence[Shares], budget: int) -> Iterator[Tried]:
    """In a coarse form, one tensor's error can hide another's. The shares of the mix itself show those."""
    forms = [each.form for each in measured]
    costs = _costs(measured)
    earlier = []
    while (choice := chosen(forms, costs, budget)).forms not in earlier:
        earlier.append(choice.forms)
        weights = {name: forms[number].weights[name] for name, number in choice.forms.items()}
        mix = Form("the choice", weights, [], [])
        tally = measuring.total(mix)
        yield choice, tally
        if is_as_predicted(choice, tally) or len(earlier) == _MOST_ROUNDS:
            return
        (of_mix,) = measuring.shares([mix])
        for name, share in of_mix.tally.shares.items():
            squares = np.array([form.weights[name].rel_l2 for form in forms]) ** 2
            costs[name] = np.maximum(costs[name], share * squares / weights[name].rel_l2 ** 2)


def _single_forms(measured: Sequence[Shares]) -> Iterator[Tried]:
    forms = [each.form for each in measured]
    for number, each in enumerate(measured):
        tally = each.tally
        costs = dict.fromkeys(each.form.weights, 0.0) | tally.shares
        yield choice_of(forms, dict.fromkeys(each.form.weights, number), costs), tally


def _costs(measured: Sequence[Shares]) -> dict[str, Array]:
    """Return what each tensor is expected to cost in each form.

    A share includes how its error happens to meet those of the others, which another mix does not repeat.
    So the forms pool their evidence of what a squared error costs in a tensor, and one departs from that
    only as far as its batches agree.
    """
    tallies = [each.tally for each in measured]
    names = tallies[0].names
    squares = np.array([[each.form.weights[name].rel_l2 for name in names] for each in measured]) ** 2
    shares = np.array([tally.means[:-1] for tally in tallies])
    errors = np.array([tally.errors[:-1] for tally in tallies])
    is_changed = squares > 0
    per_square = np.divide(shares, squares, out=np.zeros_like(shares), where=is_changed)
    pooled = squares * per_square.sum(axis=0) / is_changed.sum(axis=0)
    doubt = _N_STANDARD_ERRORS * np.where(np.isnan(errors), np.inf, errors)
    # An error that happens to offset others is one that the output feels.
    costs = abs(pooled.clip(shares - doubt, shares + doubt))
    return dict.fromkeys(measured[0].form.weights, np.zeros(len(measured))) | dict(zip(names, costs.T))
