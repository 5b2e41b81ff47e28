"""Log-probabilities are tested for a temperature on one side, before a loose fit can call them scaled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from tensorql.answer.notes import Side, Temperature
from tensorql.core.boxes import Box, Shape, grid_shape, tile_at, tile_shape
from tensorql.core.dtypes import Array
from tensorql.core.statuses import DIFFERS
from tensorql.diagnose.causes.sharpness import ROUNDED_ZERO, envelope_of, row_slope
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.items import Item, grouped
from tensorql.diagnose.match.links import Link, Links, Symptom
from tensorql.diagnose.score import SEVERAL

_GLANCE = 64
_MOST_TOKENS = 1 << 16
"""No more tokens of a tensor are read, nor of a list of sequences unless that leaves each too few."""
_FEWEST_TOKENS = 128
_LARGEST_VOCABULARY = 1 << 20

Values = tuple[Array, Array]
"""`Values` holds the reference's and the actual's, at the same positions."""


def with_temperatures(verifier: Verifier, links: Links, items: Sequence[Item]) -> Links:
    suspects = [item for item in items if _is_suspect(verifier, item, links.get(item.row))]
    changed = dict(links)
    for members in grouped((_pool(item), item) for item in suspects).values():
        for row, note in _temperatures(verifier, members):
            changed[row] = replace(links[row], symptom=Symptom("temperature", (note,)))
    return changed


def _is_suspect(verifier: Verifier, item: Item, link: Link | None) -> bool:
    """A few values rule out nearly every tensor that holds no log-probabilities."""
    if link is None or link.act != item.row or link.repairs or link.noise or link.outcome.status != DIFFERS:
        return False
    ours, theirs = (verifier.tensor(side, item.row) for side in ("ref", "act"))
    if ours.shape != theirs.shape or not ours.dtype.kind == theirs.dtype.kind == "float":
        return False
    first = tile_at(item.shape, tile_shape(item.shape, _GLANCE), 0)
    is_counted = _counted(verifier, item.row, first)
    return not (verifier.read(ours, [first])[0][is_counted] > ROUNDED_ZERO).any()


def _pool(item: Item) -> object:
    """The vectors of one list or dict may be sequences, each too short to show anything alone."""
    return (item.name.rpartition(".")[0], item.place) if len(item.shape) == 1 else item.row


def _temperatures(verifier: Verifier, members: Sequence[Item]) -> Iterator[tuple[int, Temperature]]:
    budget = max(_FEWEST_TOKENS, _MOST_TOKENS // len(members))
    samples = {}
    for item in members:
        tokens = _tokens(verifier, item, budget)
        if not all((values <= ROUNDED_ZERO).all() for values in tokens):
            continue
        if note := _of_rows(verifier, item):
            yield item.row, note
        else:
            samples[item.row] = tokens
    found = _of_tokens(samples) if len(samples) > 1 else {}
    yield from found.items()
    for row in samples.keys() - found.keys():
        yield from _of_tokens({row: samples[row]}).items()


def _of_rows(verifier: Verifier, item: Item) -> Temperature | None:
    if not item.shape or item.shape[-1] > _LARGEST_VOCABULARY:
        return None
    one_row = (*[1] * (len(item.shape) - 1), item.shape[-1])
    boxes = (box for box in _spread(item.shape, one_row, SEVERAL) if _counted(verifier, item.row, box).any())
    slope = row_slope(_values(verifier, item.row, box) for box in boxes)
    if slope is None:
        return None
    factor = max(slope, 1 / slope)
    return Temperature("ref" if slope > 1 else "act", factor, factor)


def _of_tokens(samples: dict[int, Values]) -> dict[int, Temperature]:
    """Return the rows that bear out what their tokens show together."""
    ref, act = _joined(list(samples.values()))
    sides: list[tuple[Side, int]] = [("ref", 1), ("act", -1)]
    for sharper, order in sides:
        if envelope := envelope_of(*(ref, act)[::order]):
            note = Temperature(sharper, envelope.least, envelope.most, len(ref))
            return {row: note for row, tokens in samples.items() if envelope.holds(*tokens[::order])}
    return {}


def _tokens(verifier: Verifier, item: Item, budget: int) -> Values:
    n_boxes = 1 if item.numel <= budget else SEVERAL
    boxes = _spread(item.shape, tile_shape(item.shape, budget // n_boxes), n_boxes)
    return _joined([_values(verifier, item.row, box) for box in boxes])


def _joined(parts: Sequence[Values]) -> Values:
    return np.concatenate([ref for ref, _ in parts]), np.concatenate([act for _, act in parts])


def _spread(shape: Shape, tile: Shape, most: int) -> list[Box]:
    """Return tiles at steps of the golden ratio, which fall on no one position of every sequence."""
    count = prod(grid_shape(shape, tile))
    numbers = range(count) if count <= most else {int(count * (at * 0.618034 % 1)) for at in range(most)}
    return [tile_at(shape, tile, number) for number in sorted(numbers)]


def _counted(verifier: Verifier, row: int, box: Box) -> Array:
    mask = verifier.mask(row)
    size = prod(part.stop - part.start for part in box)
    return np.ones(size, bool) if mask is None else ~mask.excluded(box).reshape(-1)


def _values(verifier: Verifier, row: int, box: Box) -> Values:
    ref, act = (verifier.read(verifier.tensor(side, row), [box])[0] for side in ("ref", "act"))
    is_kept = _counted(verifier, row, box) & np.isfinite(ref) & np.isfinite(act)
    return ref[is_kept], act[is_kept]
