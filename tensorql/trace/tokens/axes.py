"""A step's shape, beside that of its batch of tokens, says which of its axes count the tokens."""

from __future__ import annotations

from dataclasses import field
from functools import lru_cache
from math import prod

from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass


@dataclass(frozen=True)
class TokenAxes:
    """A step has the axes [sequences, *before, tokens, *after], as a query has its heads before."""

    n_before: int
    n_after: int
    before: Shape = field(compare=False)
    after: Shape = field(compare=False)

    @staticmethod
    def of(before: Shape, after: Shape) -> TokenAxes:
        return TokenAxes(prod(before), prod(after), before, after)


@lru_cache(maxsize=4096)
def possible_axes(shape: Shape, batch: Shape) -> dict[TokenAxes, int]:
    """Return each way in which a shape can hold this batch, with its number of rows.

    That is 1 for a step that all sequences share, such as a table of positions.
    """
    n_rows, n_tokens = batch
    found: dict[TokenAxes, int] = {}
    for axis, size in enumerate(shape):
        before = shape[:axis]
        after = shape[axis + 1 :]
        if size == n_rows * n_tokens and prod(before) == 1:
            found.setdefault(TokenAxes.of((), after), n_rows)
        elif size == n_tokens and before and before[0] % n_rows == 0:
            merged = before[0] // n_rows  # Heads may share the axis of the batch.
            found.setdefault(
                TokenAxes.of(before[1:] if merged == 1 else (merged, *before[1:]), after), n_rows
            )
        elif size == n_tokens:
            found.setdefault(TokenAxes.of(before[1:] if before[:1] == (1,) else before, after), 1)
    return found


def viewed_shape(axes: TokenAxes, shape: Shape, batch: Shape) -> Shape | None:
    """Return a shape as [rows, before, tokens, after], or None if it does not have these axes.

    One token needs no axis of its own. Logits may be those of the last token alone.
    """
    n_rows, n_tokens = batch
    if (own := possible_axes(shape, batch).get(axes)) is not None:
        return own, axes.n_before, n_tokens, axes.n_after
    if n_tokens == 1 or shape[:2] == (n_rows, 1):
        for own in (n_rows, 1):
            if prod(shape) == own * axes.n_before * axes.n_after:
                return own, axes.n_before, 1, axes.n_after
    return None
