"""A box of an earlier view is computed once, however many times the later views name that tensor."""

from __future__ import annotations

from contextvars import ContextVar
from functools import cached_property

from tensorql.core.boxes import Box
from tensorql.core.dtypes import Array
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.core.units import KIB, MIB
from tensorql.views.operations.derived import Derived, UnaryView

_CHEAP_OPERATIONS = 8
_BUDGET = 8 * MIB
_ALWAYS_KEPT = 4  # These stay whatever their size, since an expression may name a few tensors in turn.

_Key = tuple[int, tuple[tuple[int, int], ...]]


def shared(tensor: Tensor) -> Tensor:
    """Prepare a tensor of an earlier view for a later one to use.

    A short expression is just computed again.
    """
    if isinstance(tensor, Derived) and tensor.n_operations > _CHEAP_OPERATIONS:
        return Shared(tensor.dtype, tensor.shape, tensor)
    return tensor


class _RecentBoxes:
    """This holds what one read has computed lately. It ends with that read, so it is never stale."""

    def __init__(self) -> None:
        self._values: dict[_Key, Array] = {}
        self._nbytes = 0

    def read(self, tensor: Tensor, box: Box) -> Array:
        key = id(tensor), tuple((part.start, part.stop) for part in box)
        values = self._values.pop(key, None)
        if values is None:
            check_cancelled()
            values = tensor.read(box)
            self._nbytes += values.nbytes + KIB
        self._values[key] = values
        while self._nbytes > _BUDGET and len(self._values) > _ALWAYS_KEPT:
            oldest = self._values.pop(next(iter(self._values)))
            self._nbytes -= oldest.nbytes + KIB
        return values


_RECENT: ContextVar[_RecentBoxes | None] = ContextVar("recent boxes", default=None)


class Shared(UnaryView):
    @cached_property
    def depth(self) -> int:
        """It computes nothing, so it does not count towards the limit."""
        assert isinstance(self.source, Derived)
        return self.source.depth

    @cached_property
    def n_operations(self) -> int:
        return 1

    def read(self, box: Box) -> Array:
        recent = _RECENT.get() or _RecentBoxes()
        token = _RECENT.set(recent)
        try:
            return recent.read(self.source, box)
        finally:
            _RECENT.reset(token)
