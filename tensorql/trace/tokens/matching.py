"""The tokens of two runs are paired where a whole sequence of one lies somewhere in the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.trace.tokens.passes import Pass, Passes
from tensorql.views.operations.reshape import reshaped

_TELLING_COLUMNS = 32
_SAME_VECTOR = 0.05
"""Without ids, vectors this close are the same token. That leaves room for a coarser type."""
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class TokenPairs:
    """Each array has an entry for each pair, in the reference's order."""

    places: tuple[Array, Array]
    """For each side, a place is a token's pass, its row in the batch and its column."""
    sequences: Array
    positions: Array
    """`positions` counts from the start of each sequence."""
    position_ids: tuple[Array, Array]
    """`position_ids` holds the positions that each side gives its tokens, or else counts its columns."""
    n_unpaired: int
    """`n_unpaired` counts the tokens with which the reference's sequences go on."""
    n_in_front: int
    """`n_in_front` counts the tokens that only the actual has before a sequence, and does not mask."""

    @property
    def shift(self) -> tuple[int, int] | None:
        """Return where each side starts a sequence's positions, if they differ by that alone."""
        ours, theirs = self.position_ids
        offsets = theirs - ours
        is_steady = (np.diff(offsets) == 0) | (np.diff(self.sequences) != 0)
        if not offsets.any() or not is_steady.all():
            return None
        first = np.flatnonzero(offsets)[0]
        return int(ours[first]), int(theirs[first])


@dataclass(eq=False)
class _Stream:
    """A stream holds the real tokens of one row of the batch, through all passes."""

    labels: Array
    places: Array
    position_ids: Array
    starts: list[int]
    """A sequence surely starts at each of `starts`, and may at each of `prompts`. Both end in the length."""
    prompts: list[int]
    is_free: Array


@dataclass(frozen=True)
class _Span:
    stream: _Stream
    start: int
    stop: int

    def of(self, array: Array) -> Array:
        return array[self.start : self.stop]


def paired_tokens(reference: Passes, actual: Passes) -> TokenPairs | None:
    labels = _labels(reference.passes, actual.passes)
    streams = [list(_streams(side.passes, own)) for side, own in zip((reference, actual), labels)]
    candidates = [(side, span) for side in (0, 1) for stream in streams[side] for span in _sequences(stream)]
    matches = []
    for side, span in sorted(candidates, key=lambda each: each[1].start - each[1].stop):
        if span.of(span.stream.is_free).all() and (other := _found(span, streams[1 - side])):
            for each in (span, other):
                each.of(each.stream.is_free)[:] = False
            matches.append((other, span) if side else (span, other))
    if not matches:
        return None
    matches.sort(key=lambda match: match[0].stream.places[match[0].start].tolist())
    ours, theirs = zip(*matches)
    lengths = [span.stop - span.start for span in ours]
    return TokenPairs(
        (_joined(ours, "places"), _joined(theirs, "places")),
        np.repeat(np.arange(len(ours)), lengths),
        np.concatenate([np.arange(length) for length in lengths]),
        (_joined(ours, "position_ids"), _joined(theirs, "position_ids")),
        sum(map(_n_free_after, ours)),
        max(map(_n_free_before, theirs)) if not any(map(_n_free_before, ours)) else 0,
    )


def _joined(spans: Sequence[_Span], field: str) -> Array:
    return np.concatenate([span.of(getattr(span.stream, field)) for span in spans])


def _n_free_after(span: _Span) -> int:
    end = min(start for start in span.stream.starts if start >= span.stop)
    return int(span.stream.is_free[span.stop : end].sum())


def _n_free_before(span: _Span) -> int:
    """Only those of the same pass count, since an earlier pass may be another run of the model."""
    stream = span.stream
    begin = max(start for start in stream.starts if start <= span.start)
    is_of_pass = stream.places[begin : span.start, 0] == stream.places[span.start, 0]
    return int((stream.is_free[begin : span.start] & is_of_pass).sum())


def _labels(ours: Sequence[Pass], theirs: Sequence[Pass]) -> list[list[Array]]:
    """Return numbers that are equal for the same token."""
    if all(each.ids is not None for each in (*ours, *theirs)):
        return [[np.asarray(each.ids, np.int64) for each in side] for side in (ours, theirs)]
    known = np.concatenate([_vectors(each) for each in ours])
    return [[_nearest(_vectors(each), known).reshape(each.shape) for each in side] for side in (ours, theirs)]


def _vectors(each: Pass) -> Array:
    matrix = reshaped(each.embeddings, (-1, each.embeddings.shape[-1]))
    box = slice(0, matrix.shape[0]), slice(0, min(matrix.shape[1], _TELLING_COLUMNS))
    return np.nan_to_num(matrix.dtype.decode(matrix.read(box)).astype(np.float64))


def _nearest(vectors: Array, known: Array) -> Array:
    """Return the first known vector that each one is, or -1."""
    squares = np.square(known).sum(1)
    found = []
    for start in range(0, len(vectors), _TOKENS_AT_ONCE):
        part = vectors[start : start + _TOKENS_AT_ONCE]
        gaps = np.square(part).sum(1, keepdims=True) - 2 * part @ known.T + squares
        is_same = gaps <= _SAME_VECTOR**2 * squares
        found.append(np.where(is_same.any(1), is_same.argmax(1), -1))
    return np.concatenate(found)


def _streams(passes: Sequence[Pass], labels: Sequence[Array]) -> Iterator[_Stream]:
    for row in range(max(each.shape[0] for each in passes)):
        parts = []
        starts = {0}
        prompts = {0}
        n_tokens = 0
        n_columns = 0
        for number, each in enumerate(passes):
            if row >= each.shape[0]:
                continue
            columns = np.flatnonzero(each.is_real[row])
            positions = n_columns + columns if each.positions is None else each.positions[row, columns]
            if each.positions is not None:
                starts.update((n_tokens + np.flatnonzero(positions == 0)).tolist())
            if each.shape[1] > 1:
                prompts.add(n_tokens)
            parts.append(
                np.stack(
                    np.broadcast_arrays(number, row, columns, labels[number][row, columns], positions), 1
                )
            )
            n_tokens += len(columns)
            n_columns += each.shape[1]
        table = np.concatenate(parts).astype(np.int64)
        edges = sorted({*starts, n_tokens}), sorted({*starts, *prompts, n_tokens})
        yield _Stream(table[:, 3], table[:, :3], table[:, 4], *edges, np.ones(n_tokens, bool))


def _sequences(stream: _Stream) -> Iterator[_Span]:
    spans = dict.fromkeys([*pairwise(stream.starts), *pairwise(stream.prompts)])
    return (_Span(stream, start, stop) for start, stop in spans)


def _found(wanted: _Span, streams: Sequence[_Stream]) -> _Span | None:
    """Return free tokens with the same labels. Those that start a sequence come first."""
    labels = wanted.of(wanted.stream.labels)
    found = []
    for stream in streams:
        for start in np.flatnonzero(
            stream.labels[: max(0, len(stream.labels) - len(labels) + 1)] == labels[0]
        ).tolist():
            span = _Span(stream, start, start + len(labels))
            if span.of(stream.is_free).all() and np.array_equal(span.of(stream.labels), labels):
                found.append(span)
    return min(found, key=lambda span: span.start not in span.stream.prompts, default=None)
