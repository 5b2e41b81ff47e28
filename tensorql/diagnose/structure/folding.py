"""Batch norms of the reference that the actual has folded into the layer before them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tensorql.core.catalog import NULL, natural_keys
from tensorql.core.dtypes import Array
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import distances
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.hypothesis import Repair
from tensorql.diagnose.match.pairing import real_rows
from tensorql.names.families import DIGITS

_VARIANCE = re.compile(r"(.*[./])(running_var|moving_variance|_variance|var)")
_MEANS = ("running_mean", "moving_mean", "_mean", "mean")
_GAINS, _BIASES = ("weight", "gamma", "scale"), ("bias", "beta")
_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5, 1.001e-5)
_CHANNELS = 64
_NEAR = 0.05


@dataclass(frozen=True)
class Fold:
    prefix: str
    """Of the norm's names."""
    weight: Named
    bias: Named | None
    gain: Named
    shift: Named
    mean: Named
    variance: Named
    epsilon: float = _EPSILONS[0]

    @property
    def norm(self) -> str:
        return self.prefix[:-1]

    @property
    def names(self) -> set[str]:
        """Of the norm's tensors."""
        used = {named.name for named in (self.gain, self.shift, self.mean, self.variance)}
        return used | {f"{self.prefix}num_batches_tracked"}

    @property
    def _factor(self) -> Term:
        return Term(f"{{0}} / sqrt({{1}} + {self.epsilon!r})", (self.gain, self.variance))

    @property
    def _along_channels(self) -> Term:
        shape = self.weight.tensor.shape
        if shape[0] != self.gain.tensor.numel:
            return self._factor
        return Term(f"reshape({{0}}, {[-1, *[1] * (len(shape) - 1)]})", (self._factor,))

    def folded(self) -> dict[str, Tensor]:
        """What the actual holds, under the reference's names. A layer with no bias takes the norm's."""
        weight = Term("{0} * {1}", (X, self._along_channels)).applied(self.weight.tensor)
        centred = Term("{0} - {1}", (self.bias, self.mean)) if self.bias else Term("-{0}", (self.mean,))
        bias = Term("{0} * {1} + {2}", (centred, self._factor, X)).applied(self.shift.tensor)
        return {self.weight.name: weight, (self.bias or self.shift).name: bias}

    def repair(self, name: str) -> Repair:
        """Undoes the fold for one of the folded tensors."""
        if name == self.weight.name:
            detail = f"each channel has the factor of the batch norm '{self.norm}', which is folded into it"
            return Repair("{x} / {1}", detail, "channel_scaled", operands=(self._along_channels,))
        detail = f"it is the bias that results from folding the batch norm '{self.norm}'"
        if self.bias:
            operands = self.shift, self._factor, self.mean
            return Repair("({x} - {1}) / {2} + {3}", detail, "channel_scaled", operands=operands)
        return Repair("{x} + {1} * {2}", detail, "channel_scaled", operands=(self.mean, self._factor))


def find_folds(verifier: Verifier, reference: str | None) -> list[Fold]:
    """A norm is folded if the actual has the bias that would give, and lacks the norm's variance."""
    join = verifier.join
    if join.coordinates:
        return []
    rows = {join.catalog.name[row]: row for row in np.flatnonzero(real_rows(verifier, "ref")).tolist()}
    prefixes = [
        found for name in rows if (found := _VARIANCE.fullmatch(name)) and join.act_rows[rows[name]] == NULL
    ]
    if not prefixes:
        return []

    def named(prefix: str, endings: tuple[str, ...]) -> Named | None:
        name = next((prefix + ending for ending in endings if prefix + ending in rows), None)
        return None if name is None else Named(name, verifier.tensor("ref", rows[name]), reference)

    def head(tensor: Tensor) -> Array:
        return verifier.read(tensor, [(slice(0, min(tensor.numel, _CHANNELS)),)])

    vectors: dict[int, list[Array]] = {}
    for row in np.flatnonzero(real_rows(verifier, "act")).tolist():
        if len(shape := verifier.shape("act", row)) == 1:
            vectors.setdefault(shape[0], []).append(head(verifier.tensor("act", row)))

    def nearest(tensor: Tensor) -> float:
        others = vectors.get(tensor.numel)
        return float(distances(head(tensor), np.concatenate(others)).min()) if others else np.inf

    layers = {name: shape for name, row in rows.items() if len(shape := verifier.shape("ref", row)) > 1}
    folds, votes = [], Counter[float]()
    for found in prefixes:
        prefix = found[1]
        gain, shift, mean, variance = (named(prefix, own) for own in (_GAINS, _BIASES, _MEANS, (found[2],)))
        if not (gain and shift and mean and variance) or len(variance.tensor.shape) != 1:
            continue
        if {t.tensor.shape for t in (gain, shift, mean)} != {variance.tensor.shape}:
            continue
        fitting = [name for name, shape in layers.items() if variance.tensor.numel in (shape[0], shape[-1])]
        if not fitting or min(nearest(variance.tensor), nearest(mean.tensor)) < _NEAR / 10:
            continue
        weight = _layer_before(prefix, fitting)
        del layers[weight]
        bias = named(re.sub(r"[^./]*$", "", weight), _BIASES)
        fold = Fold(
            prefix, Named(weight, verifier.tensor("ref", rows[weight])), bias, gain, shift, mean, variance
        )
        folds.append(fold)
        misses = {e: nearest([*replace(fold, epsilon=e).folded().values()][1]) for e in _epsilons(votes)}
        if min(misses.values()) < _NEAR:
            votes[min(misses, key=misses.__getitem__)] += 1
    if 2 * votes.total() < len(folds) or not votes:
        return []
    return [replace(fold, epsilon=votes.most_common(1)[0][0]) for fold in folds]


def _epsilons(votes: Counter[float]) -> Iterator[float]:
    """One model has one epsilon, so a few norms settle it."""
    return iter([epsilon for epsilon, count in votes.most_common(1) if count > 2] or _EPSILONS)


def _layer_before(norm: str, weights: list[str]) -> str:
    """By names: `conv2` for `bn2` beside it, and else the last one before it, as `body.3` for `body.4`."""
    numbers, (own, *keys) = DIGITS.findall(norm), natural_keys([norm, *weights])

    def closeness(at: int) -> tuple[int, bool, bool, str]:
        depth = sum(weights[at].startswith(norm[: found.end()]) for found in re.finditer("[./]", norm))
        return depth, DIGITS.findall(weights[at]) == numbers, keys[at] < own, keys[at]

    return weights[max(range(len(weights)), key=closeness)]
