"""A column of a result against its steps, layers or groups, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    label: str
    """Such as `run=a`; empty for a chart's only line."""
    xs: list[float]
    """Ascending. Where the chart has `categories`, positions in that list."""
    ys: list[float | None]
    """None for a broken row, and for a value that is unknown or not finite."""
    rows: list[int]
    """Each point's row in the answer's table."""

    @property
    def is_joined(self) -> bool:
        """False if two rows share an x, since the columns then do not say which points belong together."""
        return len(set(self.xs)) == len(self.xs)


@dataclass(frozen=True)
class Chart:
    x_name: str
    y_name: str
    lines: list[Line]
    """If there are more than `MOST_NAMED_LINES`, the broken ones come first, and then the furthest off."""
    categories: list[str] | None = None
    """What stands along x, if that is not a number."""
    left_out: str = ""
    """Which rows have no place along x, in words, if there are any."""
    gap_name: str = "broken"
    """What the points without a y are."""


MOST_NAMED_LINES = 8
