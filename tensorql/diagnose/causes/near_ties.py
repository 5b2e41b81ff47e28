"""Indices may differ only because their scores, in the same snapshot, are within rounding of each other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorql.answer.notes import NearTie
from tensorql.core.boxes import whole
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import PairSample, sample_boxes
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.links import Links
from tensorql.io.local_file import reading
from tensorql.trace.precision import precision_of
from tensorql.trace.ties import NEAREST_SCORES, is_tie
from tensorql.views.operations.slice import sliced_along

_MOST_SCORES = 1 << 20
"""Scores are read whole, so larger tensors are not searched for ties."""


def near_tie(verifier: Verifier, links: Links, row: int, theirs: Tensor) -> tuple[NearTie, int] | None:
    """Return the tie that explains this row's indices, with the row of its scores."""
    ours = verifier.tensor("ref", row)
    are_indices = ours.dtype.kind == theirs.dtype.kind == "int" and ours.shape == theirs.shape
    if not are_indices or not len(ours.shape) > 0 or ours.numel > _MOST_SCORES:
        return None
    catalog = verifier.join.catalog
    may_be_scores = verifier.real("ref") & catalog.by_dtype(lambda dtype: dtype.kind == "float")
    nearest = sorted(
        np.flatnonzero(may_be_scores & (catalog.numel > ours.numel)), key=lambda other: abs(other - row)
    )
    with reading():
        for other in map(int, nearest[:NEAREST_SCORES]):
            scores = verifier.tensor("ref", other)
            tolerance = _tolerance(
                verifier, scores, verifier.tensor("act", links[other].act) if other in links else scores
            )
            if scores.numel <= _MOST_SCORES and is_tie(scores, ours, theirs, tolerance):
                return NearTie(catalog.name[other]), other
            firsts = list(_first_tokens(scores, ours, theirs))
            if firsts and all(is_tie(*choice, tolerance) for _, choice in firsts):
                return NearTie(catalog.name[other], min(position for position, _ in firsts)), other
    return None


def _tolerance(verifier: Verifier, ours: Tensor, theirs: Tensor) -> float:
    values = [verifier.read(each, sample_boxes(each.shape)[:1])[0] for each in (ours, theirs)]
    length = min(map(len, values))
    sample = PairSample.of(values[0][:length], values[1][:length], ours.dtype, theirs.dtype)
    return precision_of(sample.precision).allowance


def _first_tokens(
    scores: Tensor, ours: Tensor, theirs: Tensor
) -> Iterator[tuple[int, tuple[Tensor, Tensor, Tensor]]]:
    """For each sequence, yield where its tokens first differ, and the scores and both tokens there.

    The scores are those of the last positions, since a prompt has none, or only its last one is sampled.
    """
    if scores.shape[:-2] != ours.shape[:-1] or len(scores.shape) != len(ours.shape) + 1:
        return
    differs = ours.read(whole(ours.shape)) != theirs.read(whole(ours.shape))
    for sequence in np.argwhere(differs.any(-1)).tolist():
        position = int(differs[tuple(sequence)].argmax())
        scored = position + scores.shape[-2] - ours.shape[-1]
        wanted, chosen = (_row(each, sequence, slice(position, position + 1)) for each in (ours, theirs))
        yield position, (_row(scores, sequence, max(0, scored)), wanted, chosen)


def _row(tensor: Tensor, sequence: list[int], position: int | slice) -> Tensor:
    for index in (*sequence, position):
        tensor = sliced_along(tensor, 0, index)
    return tensor
