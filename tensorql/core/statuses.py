"""Each tensor of a comparison has a status."""

from __future__ import annotations

STATUSES = ("missing", "extra", "shape", "unchecked", "nonfinite", "differs", "close", "equal")
"""The worst status comes first."""

MISSING, EXTRA, SHAPE, UNCHECKED, NONFINITE, DIFFERS, CLOSE, EQUAL = range(len(STATUSES))
"""These are the codes of the statuses, so the lowest code is the worst."""

BROKEN_STATUSES = STATUSES[:DIFFERS]
