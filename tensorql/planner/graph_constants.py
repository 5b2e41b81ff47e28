"""A graph has constants, which a source of another kind has no place for."""

from __future__ import annotations

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.io.local_file import reading

_INDEX_TYPES = ("int64", "int32", "bool")


def without_graph_constants(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """Shapes, indices and scalars are a part of the graph, which the other side does not have.

    Any other array may be a weight, and keeps its row. So does a NaN.
    """
    catalog = snapshot.catalog
    if snapshot.source_kind != "onnx" or snapshot.picked:
        return snapshot
    if other.source_kind != "onnx":
        is_of_graph = catalog.column("kind") == "constant"
    elif "storage" in catalog.optional and "storage" not in other.catalog.optional:
        # A quantiser adds nodes, and with them the shapes that they take.
        is_of_graph = (catalog.column("op") == "Reshape") & (catalog.column("slot") == 1)
    else:
        return snapshot
    is_index = catalog.by_dtype(lambda dtype: dtype.name in _INDEX_TYPES)
    candidates = np.flatnonzero(is_of_graph & catalog.readable)
    paired = set(other.catalog.name.tolist())
    unpaired = [row for row in candidates.tolist() if catalog.name[row] not in paired]
    dropped = [row for row in unpaired if is_index[row] or _is_sound_scalar(snapshot, row)]
    if not dropped:
        return snapshot
    kept = np.delete(np.arange(len(catalog)), dropped)
    return snapshot.take(kept).derived_from([snapshot, other], "without graph constants")


def _is_sound_scalar(snapshot: Snapshot, row: int) -> bool:
    tensor = snapshot.tensor(row)
    if tensor.numel > 1 or not tensor.dtype.numeric:
        return False
    with reading():
        return not np.isnan(tensor.dtype.decode(tensor.read_flat(0, tensor.numel))).any()
