"""Two tensors that hold the same values can differ in shape and in the order of their axes."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.permute import permuted
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.take import taken

Order = tuple[int, ...]

_MAX_AXES_IN_ANY_ORDER = 4


@dataclass(frozen=True)
class AxisOrder:
    """With their axes in these orders, both tensors list their values alike. Empty is as it stands."""

    of_reference: Order = ()
    of_port: Order = ()
    columns: Order = ()
    """Within each run of this many values, `columns` gives the port's place for each of the reference's."""

    def as_reference(self, tensor: Tensor, shape: Shape) -> Tensor:
        return _rearranged(_regrouped(tensor, self.columns), self.of_port, self.of_reference, shape)

    def keeps_axes(self, reference: Shape, port: Shape) -> bool:
        """Tell whether each axis of one side is then a run of whole axes of the other."""
        sides = (reference, self.of_reference), (port, self.of_port)
        listed = ([shape[axis] for axis in order] or shape for shape, order in sides)
        ours, theirs = ({1, *accumulate(sizes, mul)} for sizes in listed)
        return ours <= theirs or theirs <= ours

    def as_port(self, tensor: Tensor, shape: Shape) -> Tensor:
        rearranged = _rearranged(tensor, self.of_reference, self.of_port, shape)
        return _regrouped(rearranged, tuple(np.argsort(self.columns).tolist()))


def _regrouped(tensor: Tensor, columns: Order) -> Tensor:
    if not columns or tensor.numel % len(columns):
        return tensor
    return reshaped(taken(reshaped(tensor, (-1, len(columns))), columns, 1), tensor.shape)


def _rearranged(tensor: Tensor, own: Order, other: Order, shape: Shape) -> Tensor:
    """Return `tensor` itself if it does not fit, so that the comparison reports its shape."""
    if (
        tensor.numel != np.prod(shape)
        or len(own) not in (0, len(tensor.shape))
        or len(other) not in (0, len(shape))
    ):
        return tensor
    listed = permuted(tensor, own) if own else tensor
    if not other:
        return reshaped(listed, shape)
    return permuted(reshaped(listed, [shape[axis] for axis in other]), np.argsort(other).tolist())


@lru_cache(maxsize=1024)
def orders_of(shape: Shape) -> list[Order]:
    """Return each distinct way to list a tensor's values, starting with the way in which it stands."""
    short = [axis for axis, size in enumerate(shape) if size == 1]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(axes) <= _MAX_AXES_IN_ANY_ORDER:
        orders = [list(order) for order in permutations(axes)][1:]
    else:  # One axis moves to the end, or from it, as channels do.
        orders = [[*axes[:at], *axes[at + 1 :], axes[at]] for at in range(len(axes) - 1)]
        orders += [[*axes[:at], axes[-1], *axes[at:-1]] for at in range(len(axes) - 2)]
    return [(), *((*short, *order) for order in orders)]
