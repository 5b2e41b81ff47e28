"""By custom, a few names say what a tensor is, and the parts of any name say what holds it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from tensorql.core.catalog import natural_keys
from tensorql.core.records import dataclass
from tensorql.names.families import numbers_in

_FEED_FORWARD = re.compile(r"(?!.*(att|rope|rot|qk))(.*(ffn|mlp|expert|feed_?forward))", re.IGNORECASE)
_SEPARATOR = re.compile("[./]")
_VARIANCE = re.compile(r"(.*[./])(running_var|moving_variance|_variance|var)")
_MEANS = ("running_mean", "moving_mean", "_mean", "mean")
_GAINS = ("weight", "gamma", "scale")
_BIASES = ("bias", "beta")


def could_be_attention(name: str) -> bool:
    return not _FEED_FORWARD.match(name)


def is_model_input(name: str) -> bool:
    return name.startswith("input:")


def top_module(name: str) -> str:
    return _SEPARATOR.split(name, 1)[0]


def parent_of(name: str) -> str:
    """Return all but the last part, with the separator that follows."""
    return name[: max(name.rfind("."), name.rfind("/")) + 1]


def without_prefixes(name: str) -> list[str]:
    """Return the name, and what is left as each leading part is taken away."""
    return [name, *(name[found.end() :] for found in _SEPARATOR.finditer(name))]


@dataclass(frozen=True)
class BatchNormNames:
    module: str
    gain: str
    shift: str
    mean: str
    variance: str
    counter: str


def batch_norm_of(variance: str, names: Collection[str]) -> BatchNormNames | None:
    """Return the names of the batch norm whose variance this is, if it is one and is all there."""
    if not (found := _VARIANCE.fullmatch(variance)):
        return None
    gain, shift, mean = (_first_of(found[1], endings, names) for endings in (_GAINS, _BIASES, _MEANS))
    if not (gain and shift and mean):
        return None
    return BatchNormNames(found[1][:-1], gain, shift, mean, variance, f"{found[1]}num_batches_tracked")


def bias_beside(weight: str, names: Collection[str]) -> str | None:
    return _first_of(parent_of(weight), _BIASES, names)


def _first_of(parent: str, endings: Sequence[str], names: Collection[str]) -> str | None:
    return next((parent + ending for ending in endings if parent + ending in names), None)


def layer_before(norm: str, weights: Sequence[str]) -> str:
    """Return `conv2` for the `bn2` beside it, or else the last one before it: `body.3` for `body.4`."""
    own, *keys = natural_keys([norm, *weights])
    parents = [norm[: found.end()] for found in _SEPARATOR.finditer(norm)]

    def closeness(at: int) -> tuple[int, bool, bool, str]:
        depth = sum(map(weights[at].startswith, parents))
        return depth, numbers_in(weights[at]) == numbers_in(norm), keys[at] < own, keys[at]

    return weights[max(range(len(weights)), key=closeness)]
