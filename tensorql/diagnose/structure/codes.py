"""Quantised layers may come with no config. Each way to read them is tried against the reference."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import distances
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.score import GAIN, UNRELATED, resembles
from tensorql.quantization.readings import factor_names, readings

_LINE = 32
_ANCHORS = 3
_MAX_REFERENCES = 2048


@dataclass(frozen=True)
class Reading:
    scheme: str
    """`scheme` becomes the `storage` of each layer that is read in this way."""
    term: Term


def find_readings(verifier: Verifier) -> dict[str, Reading]:
    """Return the reading of each tensor of codes that the actual has."""
    catalog = verifier.join.act.catalog
    narrow = catalog.by_dtype(lambda dtype: dtype.itemsize == 1 or dtype.name in ("int32", "uint32"))
    rows = {name: row for row, name in enumerate(catalog.name.tolist()) if catalog.readable[row]}
    kinds: dict[Hashable, dict[str, dict[str, Term]]] = {}
    tensor = verifier.join.act.tensor
    theirs = set(verifier.join.ref.catalog.name.tolist())
    for name, row in rows.items():
        if not narrow[row] or len(catalog.shape[row]) < 2:
            continue
        scale, zero = factor_names(name, rows)
        if scale and scale not in theirs and name not in (scale, zero):
            parts = [Named(part, tensor(rows[part])) for part in (scale, zero) if part]
            if options := dict(_options(tensor(row), *parts)):
                kinds.setdefault(catalog.dtype(row), {})[name] = options
    found = {}
    lines = _reference_lines(verifier) if kinds else np.zeros((0, _LINE))
    for layers in kinds.values() if len(lines) else ():
        scores: dict[str, float] = {}
        for name, options in layers.items():
            for scheme in options.keys() - scores.keys():
                anchors = [other for other in layers if scheme in layers[other]][:_ANCHORS]
                scores[scheme] = min(
                    _distance(verifier, layers[anchor][scheme], tensor(rows[anchor]), lines)
                    for anchor in anchors
                )
            if scores[best := min(options, key=scores.__getitem__)] < np.inf:
                found[name] = Reading(best, options[best])
    return found


def _options(codes: Tensor, *factors: Named) -> Iterator[tuple[str, Term]]:
    for scheme, expression in readings(codes, *(factor.tensor for factor in factors)):
        yield scheme, Term(expression, (X, *factors))


def _first_lines(verifier: Verifier, tensor: Tensor) -> list[Array]:
    axes = range(len(tensor.shape))
    boxes = [
        tuple(slice(0, _LINE if at == axis else 1) for at in axes)
        for axis in axes
        if tensor.shape[axis] >= _LINE
    ]
    return list(verifier.read(tensor, boxes)) if boxes else []


def _reference_lines(verifier: Verifier) -> Array:
    rows = [
        row for row in np.flatnonzero(verifier.real("ref")).tolist() if len(verifier.shape("ref", row)) > 1
    ]
    lines = [
        line for row in rows[:_MAX_REFERENCES] for line in _first_lines(verifier, verifier.tensor("ref", row))
    ]
    return np.array(lines).reshape(-1, _LINE)


def _distance(verifier: Verifier, term: Term, codes: Tensor, reference: Array) -> float:
    """Whatever the names and layout, the lines from the first element are in some tensor of the reference."""
    try:
        lines = _first_lines(verifier, term.applied(codes))
    except TensorQLError:
        return np.inf
    found = distances(np.stack(lines), reference).min(1) if lines else np.array([np.inf])
    is_found = resembles(float(found.min()), _LINE, len(reference))
    return float(found.clip(max=UNRELATED / GAIN).mean()) if is_found else np.inf
