"""Statistics leave NaN and infinities out. A row that prints one must also show that it is broken."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorql.aggregations.results import is_broken
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.statuses import NONFINITE, STATUSES
from tensorql.expr.vector import UNKNOWN, Vector


def with_status_if_hidden(vectors: Mapping[str, Vector], health: Array) -> Mapping[str, Vector]:
    """Add a last column `status`, if a broken row would otherwise print ordinary numbers and no more."""
    broken = is_broken(health)
    if not broken.any() or any(column.flavour == "status" for column in vectors.values()):
        return vectors
    misleads = np.zeros(len(health), bool)
    for column in vectors.values():
        if column.kind == "number":
            misleads |= (column.state == UNKNOWN) & ~column.blank & np.isfinite(column.values)
    for heading in ("n_nan", "n_inf"):
        if heading in vectors and vectors[heading].kind == "number":
            misleads &= ~((vectors[heading].values > 0) & (health == NONFINITE))
    if not (misleads & broken).any():
        return vectors
    heading = "status"
    while heading in vectors:
        heading += "_"
    return {**vectors, heading: Vector.of("text", objects(STATUSES)[health], ~broken)}
