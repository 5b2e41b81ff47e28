"""The kernel that counts a histogram."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import numpy as np

from tensorql.aggregations.kernels.primitives import (
    INF64,
    kernel,
    load,
    magnitude64,
    segment,
    subtract,
)
from tensorql.core.dtypes import Array


@kernel
def bins(
    ref: Array,
    r_table: Array,
    act: Array,
    a_table: Array,
    starts: Array,
    out: Array,
    edges: Array,
    errors: bool,
) -> None:
    """Counts of |d|, or of the reference's values, between each segment's `edges`."""
    last = out.shape[1] - 1
    for number in range(len(starts)):
        r, a, own = segment(ref, starts, number), segment(act, starts, number), edges[number]
        counts, per_unit = np.zeros(last + 1, np.int64), (last + 1) / max(own[-1] - own[0], 1e-300)
        for i in range(len(r)):
            x = np.float64(load(r, r_table, i))
            x = abs(subtract(load(a, a_table, i), x)) if errors else x
            if magnitude64(x) >= INF64:
                out[number, 0] = np.nan
                break
            cell = int(min(max((x - own[0]) * per_unit, 0), last))
            while cell > 0 and x < own[np.uintp(cell)]:
                cell -= 1
            while cell < last and x >= own[np.uintp(cell + 1)]:
                cell += 1
            counts[np.uintp(cell)] += 1
        out[number] += counts
