"""The actual may have folded the reference's batch norms into the layers before them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from tensorql.answer.notes import FoldedNorm
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import distances
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.match.items import grouped
from tensorql.diagnose.repairs import Repair
from tensorql.diagnose.score import FEW, SHARP, UNRELATED, VERY_FAR
from tensorql.names.roles import BatchNormNames, batch_norm_of, bias_beside, layer_before

_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5, 1.001e-5)
"""These are the defaults of the usual libraries and models."""
_CHANNELS = 64


@dataclass(frozen=True)
class Fold:
    norm: BatchNormNames
    weight: Named
    bias: Named | None
    gain: Named
    shift: Named
    mean: Named
    variance: Named
    epsilon: float = _EPSILONS[0]

    @property
    def names(self) -> set[str]:
        """Name the norm's tensors."""
        return {self.norm.gain, self.norm.shift, self.norm.mean, self.norm.variance, self.norm.counter}

    @property
    def _factor(self) -> Term:
        return Term(f"{{0}} / sqrt({{1}} + {self.epsilon!r})", (self.gain, self.variance))

    @property
    def _along_channels(self) -> Term:
        shape = self.weight.tensor.shape
        if shape[0] != self.gain.tensor.numel:
            return self._factor
        return Term(f"reshape({{0}}, {[-1, *[1] * (len(shape) - 1)]})", (self._factor,))

    @property
    def folded_bias(self) -> Tensor:
        centred = Term("{0} - {1}", (self.bias, self.mean)) if self.bias else Term("-{0}", (self.mean,))
        return Term("{0} * {1} + {2}", (centred, self._factor, X)).applied(self.shift.tensor)

    def folded(self) -> dict[str, Tensor]:
        """Return what the actual holds, under the reference's names. A missing bias is the norm's."""
        weight = Term("{0} * {1}", (X, self._along_channels)).applied(self.weight.tensor)
        return {self.weight.name: weight, (self.bias or self.shift).name: self.folded_bias}

    def repair(self, name: str) -> Repair:
        """Undo the fold for one of the folded tensors."""
        note = FoldedNorm(self.norm.module, is_weight=name == self.weight.name)
        if note.is_weight:
            return Repair("channel_scaled", "{x} / {1}", note, operands=(self._along_channels,))
        if self.bias:
            operands = self.shift, self._factor, self.mean
            return Repair("channel_scaled", "({x} - {1}) / {2} + {3}", note, operands=operands)
        return Repair("channel_scaled", "{x} + {1} * {2}", note, operands=(self.mean, self._factor))


def find_folds(verifier: Verifier, reference: str | None) -> list[Fold]:
    """A norm is folded if the actual has the bias that this would give, and lacks the norm's statistics."""
    join = verifier.join
    rows = {join.catalog.name[row]: row for row in np.flatnonzero(verifier.real("ref")).tolist()}
    lacking = (name for name, row in rows.items() if join.act_rows[row] == NULL and not join.coordinates)
    norms = [norm for name in lacking if (norm := batch_norm_of(name, rows))]
    if not norms:
        return []

    def named(name: str) -> Named:
        return Named(name, verifier.tensor("ref", rows[name]), reference)

    vectors = _Vectors(verifier)
    layers = {name: shape for name, row in rows.items() if len(shape := verifier.shape("ref", row)) > 1}
    folds = []
    votes: Counter[float] = Counter()
    for norm in norms:
        gain, shift, mean, variance = map(named, (norm.gain, norm.shift, norm.mean, norm.variance))
        size = variance.tensor.numel
        fitting = [name for name, shape in layers.items() if size in (shape[0], shape[-1])]
        if not fitting or {each.tensor.shape for each in (gain, shift, mean, variance)} != {(size,)}:
            continue
        if (
            SHARP * VERY_FAR * min(vectors.distance(variance.tensor), vectors.distance(mean.tensor))
            < UNRELATED
        ):
            continue
        weight = layer_before(norm.module, fitting)
        del layers[weight]
        bias = bias_beside(weight, rows)
        fold = Fold(norm, named(weight), named(bias) if bias else None, gain, shift, mean, variance)
        folds.append(fold)
        # One model has one epsilon, so a few norms settle it.
        epsilons = [epsilon for epsilon, count in votes.most_common(1) if count >= FEW] or _EPSILONS
        misses = {
            epsilon: vectors.distance(replace(fold, epsilon=epsilon).folded_bias) for epsilon in epsilons
        }
        if SHARP * min(misses.values()) < UNRELATED:
            votes[min(misses, key=misses.__getitem__)] += 1
    if 2 * votes.total() < len(folds) or not votes:
        return []
    return [replace(fold, epsilon=votes.most_common(1)[0][0]) for fold in folds]


class _Vectors:
    """These are the first values of each of the actual's vectors."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        tensors = (verifier.tensor("act", row) for row in np.flatnonzero(verifier.real("act")).tolist())
        self._by_size = grouped((each.numel, self._head(each)) for each in tensors if len(each.shape) == 1)

    def _head(self, tensor: Tensor) -> Array:
        return self._verifier.read(tensor, [(slice(0, min(tensor.numel, _CHANNELS)),)])

    def distance(self, tensor: Tensor) -> float:
        """Return that to the nearest."""
        others = self._by_size.get(tensor.numel)
        return float(distances(self._head(tensor), np.concatenate(others)).min()) if others else np.inf
