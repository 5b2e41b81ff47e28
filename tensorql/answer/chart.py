"""A chart sets a column of a result against its steps, layers or groups, as plain data."""

from __future__ import annotations

from tensorql.core.records import dataclass


@dataclass(frozen=True)
class Line:
    label: str
    """A label reads like `run=a`. It is empty for a chart's only line."""
    xs: list[float]
    """`xs` ascend. Where the chart has `categories`, they are positions in that list."""
    ys: list[float | None]
    """A y is None for a broken row, and for a value that is unknown or not finite."""
    rows: list[int]
    """`rows` holds each point's row in the answer's table."""

    @property
    def is_joined(self) -> bool:
        """It is not if two rows share an x, as the columns then do not say which points belong together."""
        return len(set(self.xs)) == len(self.xs)


@dataclass(frozen=True)
class Chart:
    x_name: str
    y_name: str
    lines: list[Line]
    """If there are more than `MOST_NAMED_LINES`, the broken ones come first, and then the furthest off."""
    categories: list[str] | None = None
    """`categories` lists what stands along x, if that is not a number."""
    left_out: str = ""
    """`left_out` says in words which rows have no place along x, if there are any."""
    gap_name: str = "broken"
    """`gap_name` says what the points without a y are."""


MOST_NAMED_LINES = 8
