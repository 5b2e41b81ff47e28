"""Read the options of a `with` clause."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorql.aggregations.batch import Rules
from tensorql.aggregations.differences import Differences
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.records import dataclass
from tensorql.language import values
from tensorql.language.ast import Node, Option
from tensorql.relational.join import SHAPE_RULES

DEFAULT_BINS = 20
MAX_BINS = 1000


@dataclass(frozen=True)
class OptionKind:
    description: str
    read: Callable[[Node, str], Any]


def _tolerance(node: Node, key: str) -> float:
    value = float(values.number(node, key))
    if not value >= 0:
        raise TensorQLError(f"{key} must be zero or more, not {value}", node.span)
    return value


def _shapes(node: Node, key: str) -> str:
    rule = values.text(node, key).lower()
    if rule not in SHAPE_RULES:
        raise TensorQLError(f"unknown shapes rule '{rule}'", node.span, [f"use {', '.join(SHAPE_RULES)}"])
    return rule


def _bins(node: Node, key: str) -> int:
    if not 1 <= (count := values.integer(node, key)) <= MAX_BINS:
        raise TensorQLError(f"bins must be from 1 to {MAX_BINS}", node.span)
    return count


OPTIONS = {
    "atol": OptionKind("absolute tolerance; giving it alone sets rtol to 0", _tolerance),
    "rtol": OptionKind("relative tolerance; giving it alone sets atol to 0", _tolerance),
    "equal_nan": OptionKind("let NaN match NaN", values.boolean),
    "finite_only": OptionKind("leave out positions that hold NaN or inf", values.boolean),
    "shapes": OptionKind(
        "'exact', 'squeeze' (ignore axes of size 1) or 'flat' (element count only)", _shapes
    ),
    "mask": OptionKind("a tensor of the reference; positions where it is zero are left out", values.text),
    "mask_axes": OptionKind("the axes that the mask lies along, such as [0, 2]", values.integers),
    "strict": OptionKind("also judge provenance, and fail on whatever was not read", values.boolean),
    "precision": OptionKind("the arithmetic of a recorded run, such as 'tf32' or 'int8'", values.text),
    "align": OptionKind(
        "find the actual's names, layouts, fusion and quantisation, and undo them", values.boolean
    ),
    "base": OptionKind("for why: the snapshot that both sides were tuned or merged from", values.text),
    "bins": OptionKind("bars of a hist, or cells along each side of a heatmap", _bins),
}
STATS_OPTIONS = ("finite_only", "mask", "mask_axes", "strict")
DIFF_OPTIONS = ("atol", "rtol", "equal_nan", "shapes", "precision", *STATS_OPTIONS)


@dataclass(frozen=True)
class Options:
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = False
    finite_only: bool = False
    shapes: str = "exact"
    mask: str | None = None
    mask_axes: tuple[int, ...] | None = None
    bins: int | None = None
    base: str | None = None
    precision: str | None = None
    strict: bool | None = None
    """None leaves `strict` to the setting."""

    @property
    def rules(self) -> Rules:
        return Rules(self.equal_nan, self.finite_only)

    @property
    def differences(self) -> Differences:
        by_dtype = self.atol is None and self.rtol is None
        return Differences(None if by_dtype else (self.atol or 0.0, self.rtol or 0.0))


def is_strict(written: tuple[Option, ...], settings: Mapping[str, Any]) -> bool:
    given = (values.boolean(option.value, option.key) for option in written if option.key == "strict")
    return next(given, bool(settings.get("strict")))


def read_options(written: tuple[Option, ...], accepted: Collection[str]) -> Options:
    given: dict[str, Any] = {}
    for option in written:
        if option.key not in accepted:
            hints = did_you_mean(option.key, accepted) or [f"this statement takes {', '.join(accepted)}"]
            raise TensorQLError(f"unknown option '{option.key}'", option.span, hints)
        if option.key in given:
            raise TensorQLError(f"the option '{option.key}' is given twice", option.span)
        given[option.key] = OPTIONS[option.key].read(option.value, option.key)
    if "mask_axes" in given and "mask" not in given:
        raise TensorQLError("mask_axes needs a mask", written[0].span, ["with mask='NAME', mask_axes=[0, 1]"])
    return Options(**given)
