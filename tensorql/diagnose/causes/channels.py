"""A factor for each channel, and the tensor that supplies those, if there is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.boxes import whole
from tensorql.core.dtypes import Array
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Named, Term
from tensorql.diagnose.hypothesis import Repair
from tensorql.diagnose.match.pairing import real_rows
from tensorql.names.families import DIGITS

_MAX_SUPPLIERS = 32
_FORMS: tuple[tuple[str, str, str, Callable[[Array], Array]], ...] = (
    ("{0}", "/", "times {}", lambda v: v),
    ("{0}", "*", "divided by {}", lambda v: 1 / v),
    ("1 + {0}", "/", "times one plus {}", lambda v: 1 + v),
)


@dataclass(frozen=True)
class Channels:
    """The actual is the reference times a factor for each index of an axis."""

    axis: int
    factors: Array
    """NaN where the reference is all zeros."""
    misfit: float
    """The `rel_l2` that remains in a typical channel."""


def described(channels: Channels) -> str:
    factors = channels.factors[np.isfinite(channels.factors)]
    if np.allclose(np.abs(factors), 1, rtol=0, atol=max(channels.misfit, 1e-6)):
        share = f"{(factors < 0).sum():,} of the {len(channels.factors):,}"
        return f"{share} indices of axis {channels.axis} have the other sign"
    span = f"from {factors.min():.3g} to {factors.max():.3g}"
    return f"the actual is the reference times a factor for each index of axis {channels.axis}, {span}"


@dataclass
class Suppliers:
    """The vectors of both sides."""

    verifier: Verifier
    reference: str | None
    vectors: dict[tuple[object, ...], list[tuple[SideName, int]]] = field(default_factory=dict)

    def _index(self) -> None:
        verifier = self.verifier
        for side in SIDES[::-1] if self.reference else SIDES[1:]:
            for row in np.flatnonzero(real_rows(verifier, side)).tolist():
                tensor, numbers = verifier.tensor(side, row), DIGITS.findall(verifier.name(side, row))
                if max(tensor.shape, default=0) == tensor.numel:
                    for key in {(), tuple(numbers[:1])}:
                        self.vectors.setdefault((verifier.place(row), tensor.numel, key), []).append(
                            (side, row)
                        )

    def repairs(self, row: int, channels: Channels) -> Iterator[Repair]:
        if not self.vectors:
            self._index()
        verifier, factors = self.verifier, channels.factors
        keys = tuple(DIGITS.findall(verifier.name("ref", row))[:1]), ()
        near = (
            self.vectors.get((verifier.place(row), len(factors), key), [])[:_MAX_SUPPLIERS] for key in keys
        )
        n_after = len(verifier.shape("ref", row)) - channels.axis - 1
        for side, at in dict.fromkeys(found for listed in near for found in listed):
            tensor, name = verifier.tensor(side, at), verifier.name(side, at)
            values = verifier.read(tensor, [whole(tensor.shape)])[0]
            for template, symbol, words, as_factors in _FORMS:
                if _agree(as_factors(values), factors, channels.misfit):
                    operand: Term | Named = Named(name, tensor, self.reference if side == "ref" else None)
                    operand = operand if template == "{0}" else Term(template, (operand,))
                    if n_after or len(tensor.shape) > 1:
                        operand = Term(f"reshape({{0}}, {[-1, *[1] * n_after]})", (operand,))
                    whose = f"the {'reference' if side == 'ref' else 'actual'}'s '{name}'"
                    detail = f"the actual is the reference {words.format(whose)} along axis {channels.axis}"
                    yield Repair(f"{{x}} {symbol} {{1}}", detail, "channel_scaled", operands=(operand,))
                    return


def _agree(values: Array, factors: Array, misfit: float) -> bool:
    known = np.isfinite(factors)
    return bool(np.allclose(values[known], factors[known], rtol=max(4 * misfit, 1e-5), atol=0))
