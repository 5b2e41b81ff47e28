"""AWQ and SmoothQuant scale a layer's channels up, and those of the layer before it down, to no effect.

Halfway between, the two do not cancel, and each would get a huge share. So such factors are taken out first.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorql.core.tensor import Tensor
from tensorql.formats.live import tensor_of
from tensorql.impact.forms import Form
from tensorql.locate.tape import Tape
from tensorql.names.layers import layer_numbers
from tensorql.runtimes.arrays import as_torch

_LEAST_CHANGE = 0.01
_LEAST_GAIN = 0.9
"""Factors are taken out only if that leaves less than this share of a matrix's error."""
_N_ROUNDS = 4


def without_rescaling(form: Form, own: Mapping[str, Any], tape: Tape) -> dict[str, Tensor]:
    """Return the weights that change without such factors. Only a run can tell if that is harmless."""
    vectors = [
        name for name, weight in form.weights.items() if weight.rel_l2 and len(weight.values.shape) == 1
    ]
    if not any(form.weights[name].rel_l2 > _LEAST_CHANGE for name in vectors):
        return {}
    found = {}
    for name, weight in form.weights.items():
        if weight.rel_l2 and len(weight.values.shape) in (2, 3):
            unscaled = _unscaled(as_torch(weight.values).float(), own[name].detach().cpu().float())
            if unscaled is not None:
                found[name] = tape.copy(tensor_of(unscaled))
    # A norm's gain, or a bias, has a factor for each value, and so is the model's own without them.
    restored = {name: tape.copy(tensor_of(own[name].detach().float())) for name in vectors if found}
    return found | restored


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Factors cancel within a layer, so each layer's tensors are a group."""
    listed = list(names)
    groups: dict[int | None, list[str]] = {}
    for name, layer in zip(listed, layer_numbers(listed)):
        groups.setdefault(layer, []).append(name)
    return list(groups.values())


def _unscaled(theirs: Any, ours: Any) -> Any:
    factors = {-1: torch.ones(()), -2: torch.ones(())}
    error = (theirs - ours).norm()
    for _ in range(_N_ROUNDS):
        for axis, other in ((-2, -1), (-1, -2)):
            scaled = ours * factors[other]
            fitted = (theirs * scaled).sum(axis, keepdim=True) / scaled.square().sum(axis, keepdim=True)
            fitted = torch.where(fitted.isfinite() & (fitted > 0), fitted, 1)
            left = (theirs - scaled * fitted).norm()
            if factors[axis].ndim or left < _LEAST_GAIN * error:
                factors[axis] = fitted
                error = left
        if not any(each.ndim for each in factors.values()):
            return None
    return theirs / factors[-1] / factors[-2]
