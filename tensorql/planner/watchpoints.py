"""The watchpoint conditions of MindSpore's debugger are written here as data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.records import dataclass
from tensorql.language import ast, values

NAN_PRESENT = 1
INF_PRESENT = 2
NO_PREVIOUS_STEP = 4
UNREADABLE = 8
VANISHED = 16
"""These are the bits of `error_code`."""

_COMPARISONS = {"gt": operator.gt, "lt": operator.lt, "ge": operator.ge, "eq": operator.eq}


@dataclass(frozen=True)
class Condition:
    id: int
    description: str
    parameters: Mapping[str, float | None] = field(default_factory=dict)
    """Each has its default. QUANTITY_gt, _lt and _ge are thresholds. `param` goes by the condition's name."""
    own_test: str | None = None
    """A condition with no threshold has this QUANTITY_COMPARISON against zero."""
    across_steps: bool = False

    @property
    def judges_nonfinite(self) -> bool:
        return self.own_test is not None and not self.across_steps


def _each(comparison: str) -> dict[str, float | None]:
    return {f"{quantity}_{comparison}": None for quantity in ("abs_mean", "max", "min", "mean")}


_SIMPLE = {
    "max": "the maximum",
    "min": "the minimum",
    "max_min": "max - min",
    "mean": "the mean",
    "sd": "std",
}
_RANGE = ("range_percentage_lt", "range_percentage_gt", "max_min_lt", "max_min_gt")

CONDITIONS: dict[str, Condition] = {
    "has_nan": Condition(0, "holds a NaN", own_test="n_nan_gt"),
    "has_inf": Condition(1, "holds an infinity", own_test="n_inf_gt"),
    **{
        f"{quantity}_{comparison}": Condition(3 + 2 * at + below, f"{words} is {side} param", {"param": None})
        for at, (quantity, words) in enumerate(_SIMPLE.items())
        for below, (comparison, side) in enumerate([("gt", "above"), ("lt", "below")])
    },
    "general_overflow": Condition(13, "holds a NaN or an infinity", own_test="n_nonfinite_gt"),
    "init": Condition(
        14, "suspect initial values", {"zero_percentage_ge": 100, "max_gt": None, "min_lt": None}
    ),
    "too_large": Condition(15, "a statistic is above its threshold", _each("gt")),
    "too_small": Condition(16, "a statistic is below its threshold", _each("lt")),
    "all_zero": Condition(17, "is all zeros, or mostly", {"zero_percentage_ge": 100}),
    "change_too_large": Condition(
        18, "changed much since the step before", {"abs_mean_update_ratio_gt": 0.1}, None, True
    ),
    "change_too_small": Condition(
        19, "changed little since the step before", {"abs_mean_update_ratio_lt": 1e-4}, None, True
    ),
    "not_changed": Condition(
        20, "is close to the step before", {"rtol": 1e-5, "atol": 1e-8}, "n_changed_eq", True
    ),
    "range": Condition(
        21,
        "the percentage of values in a range, or max - min, passes a threshold",
        dict.fromkeys(("range_start_inclusive", "range_end_inclusive", *_RANGE)),
    ),
}
_HARDWARE_CONDITIONS = ("is_overflow", "operator_overflow", "overflow")


@dataclass(frozen=True)
class Check:
    parameter: str | None
    quantity: str
    compare: Callable[[Any, float], Any]
    threshold: float


@dataclass(frozen=True)
class Watchpoint:
    id: int
    name: str
    parameters: Mapping[str, float]
    checks: tuple[Check, ...]
    written: frozenset[str]
    """`written` names the parameters that are the user's choice, and not defaults."""

    @property
    def condition(self) -> Condition:
        return CONDITIONS[self.name]


def bind_watchpoint(node: ast.WatchpointCall, number: int) -> Watchpoint:
    name = node.condition.name.lower()
    if name in _HARDWARE_CONDITIONS:
        message = f"'{name}' reads the hardware's overflow records, which are not tensor values"
        raise TensorQLError(
            message, node.condition.span, ["general_overflow finds NaN and inf in the values"]
        )
    if name not in CONDITIONS:
        raise TensorQLError(
            f"unknown condition '{name}'", node.condition.span, did_you_mean(name, CONDITIONS)
        )
    condition = CONDITIONS[name]
    given = {key: float(default) for key, default in condition.parameters.items() if default is not None}
    for option in node.parameters:
        if option.key not in condition.parameters:
            hints = did_you_mean(option.key, condition.parameters) or [
                f"it takes {', '.join(condition.parameters) or 'none'}"
            ]
            raise TensorQLError(f"{name} has no parameter '{option.key}'", option.span, hints)
        value = float(values.number(option.value, option.key))
        given[option.key] = value
        if value != value or (option.key in ("atol", "rtol") and value < 0):
            raise TensorQLError(f"{option.key} cannot be {value}", option.span)
    given = {key: given[key] for key in condition.parameters if key in given}
    checks = [_check(key, name if key == "param" else key, value) for key, value in given.items()]
    if condition.own_test:
        checks.append(_check(None, condition.own_test, 0))
    if not any(checks):
        thresholds = [key for key in condition.parameters if not key.endswith("_inclusive")]
        raise TensorQLError(f"{name} needs a threshold", node.span, [f"give {' or '.join(thresholds)}"])
    written = frozenset(option.key for option in node.parameters)
    return Watchpoint(number, name, given, tuple(filter(None, checks)), written)


def _check(parameter: str | None, test: str, threshold: float) -> Check | None:
    quantity, _, comparison = test.rpartition("_")
    compare = _COMPARISONS.get(comparison)
    return compare and Check(parameter, quantity, compare, threshold)
