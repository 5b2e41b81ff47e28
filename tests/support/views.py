"""Views over arrays, without a connection."""

from dataclasses import dataclass, field

import numpy as np

from tensorql.core.boxes import box_shape, whole
from tensorql.core.dtypes import dtype_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.language.parser import parse
from tensorql.views.steps.apply import apply_steps


def ar(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def snapshot_of(tensors, **columns):
    """From a dict, or from pairs where names repeat."""
    pairs = list(tensors.items() if isinstance(tensors, dict) else tensors)
    handles = [v if isinstance(v, Tensor) else ArrayTensor(dtype_of(v.dtype), v.shape, v) for _, v in pairs]
    return Snapshot.of([name for name, _ in pairs], handles, **columns)


def view(source, steps, **others):
    snapshot = source if isinstance(source, Snapshot) else snapshot_of(source)
    return apply_steps(snapshot, parse(f"let v = s | {steps}")[0].snapshots[0].steps, others.__getitem__)


def values_of(tensor):
    return tensor.dtype.to_numpy(tensor.read(whole(tensor.shape)))


def arrays_of(snapshot):
    return {
        snapshot.catalog.label(row): values_of(snapshot.tensor(row)) for row in range(len(snapshot.catalog))
    }


@dataclass(frozen=True, eq=False)
class Counting(Tensor):
    """Ones of any size, which notes how many elements each read asks for."""

    dtype: object
    shape: tuple
    reads: list = field(default_factory=list)

    def read(self, box):
        self.reads.append(int(np.prod(box_shape(box))))
        return np.ones(box_shape(box), self.dtype.storage)
