"""Live objects as snapshots."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorql.dtypes import dtype_of
from tensorql.sources.snapshot import Snapshot
from tensorql.sources.tensor import ArrayTensor


def from_object(source: Any) -> Snapshot:
    arrays = {str(name): np.asarray(value) for name, value in source.items()}
    return Snapshot.of(list(arrays), [ArrayTensor(dtype_of(a.dtype), a.shape, a) for a in arrays.values()])
