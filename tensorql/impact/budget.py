"""Under a budget, each tensor takes one of the forms, so that the sum of their shares is least."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.units import format_size
from tensorql.impact.forms import Form
from tensorql.impact.rescaling import by_layer

_N_STEPS = 1 << 15
"""The room that the budget leaves is counted in this many steps, and each size is rounded up to one."""
_MOST_ALIGNMENT = 32


@dataclass(frozen=True)
class Choice:
    forms: dict[str, int]
    """`forms` gives the number of each tensor's form."""
    costs: dict[str, float]
    nbytes: int

    @property
    def predicted(self) -> float:
        return sum(self.costs.values())


def check_budget(forms: Sequence[Form], budget: int) -> None:
    names = set(forms[0].weights)
    for form in forms[1:]:
        if unshared := sorted(names ^ form.weights.keys()):
            raise TensorQLError(f"only one of {forms[0].label} and {form.label} has {some_of(unshared)}")
    least = _overhead(forms) + int(_sizes(forms, _units(forms)).min(axis=1).sum())
    if budget < least:
        raise TensorQLError(
            f"the smallest choice takes {format_size(least)}, or {least:,} bytes, which is over the budget"
        )


def chosen(forms: Sequence[Form], costs: Mapping[str, Array], budget: int) -> Choice:
    """`costs` has what each tensor is expected to cost in each form."""
    check_budget(forms, budget)
    units = _units(forms)
    sizes = _sizes(forms, units)
    of_units = np.array([sum(costs[name] for name in unit) for unit in units])
    numbers = _cheapest(of_units, sizes, budget - _overhead(forms))
    of_names = {name: number for unit, number in zip(units, numbers.tolist()) for name in unit}
    return choice_of(forms, of_names, {name: float(costs[name][at]) for name, at in of_names.items()})


def choice_of(forms: Sequence[Form], numbers: dict[str, int], costs: dict[str, float]) -> Choice:
    nbytes = sum(forms[number].weights[name].nbytes for name, number in numbers.items())
    return Choice(numbers, costs, _overhead(forms) + nbytes)


def _units(forms: Sequence[Form]) -> list[list[str]]:
    """Tensors that some form keeps as one, or rescales together, must take the same form."""
    units = {name: [name] for name in forms[0].weights}
    for form in forms:
        holders: dict[str, list[str]] = {}
        for name, weight in form.weights.items():
            for source in weight.sources:
                holders.setdefault(source, []).append(name)
        for first, *others in (*holders.values(), *by_layer(form.unscaled)):
            for name in others:
                if units[first] is not units[name]:
                    joined = units[first] + units[name]
                    units |= dict.fromkeys(joined, joined)
    return list({id(unit): unit for unit in units.values()}.values())


def _sizes(forms: Sequence[Form], units: Sequence[Sequence[str]]) -> Array:
    return np.array([[sum(form.weights[name].nbytes for name in unit) for form in forms] for unit in units])


def _overhead(forms: Sequence[Form]) -> int:
    """Return what the forms' files hold beside these tensors, such as a tokenizer, and room to align them."""
    found = 0
    for form in forms:
        files = [path for path in form.paths if os.path.isfile(path)]
        tensors = sum(weight.nbytes for weight in form.weights.values())
        padding = sum(-weight.nbytes % _MOST_ALIGNMENT for weight in form.weights.values())
        found = max(found, sum(map(os.path.getsize, files)) - tensors + padding if files else 0)
    return found


def _cheapest(costs: Array, sizes: Array, room: int) -> Array:
    """Solve the knapsack in which each row takes one column, by dynamic programming."""
    extra = sizes - sizes.min(axis=1, keepdims=True)
    spare = min(room - int(sizes.min(axis=1).sum()), int(extra.max(axis=1).sum()))
    step = max(1, -(-spare // _N_STEPS))
    steps = -(-extra // step)
    # If everything fits, rounding the sizes up must not push anything out.
    n_steps = int(steps.max(axis=1).sum()) if spare == extra.max(axis=1).sum() else spare // step
    least = np.zeros(n_steps + 1)
    choices = np.empty((len(costs), n_steps + 1), np.uint8)
    orders = np.argsort(sizes, axis=1, kind="stable")
    for row, order in enumerate(orders):
        options = np.full((len(order), n_steps + 1), np.inf)
        for option, cost, taken in zip(options, costs[row, order], steps[row, order]):
            option[taken:] = cost + least[: max(0, n_steps + 1 - taken)]
        choices[row] = order[options.argmin(axis=0)]
        least = options.min(axis=0)
    numbers = np.empty(len(costs), int)
    for row in reversed(range(len(costs))):
        numbers[row] = choices[row, n_steps]
        n_steps -= steps[row, numbers[row]]
    return numbers
