"""A pickle may hold sequences of different lengths in one object. Each is read as a tensor of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorql.core.boxes import whole
from tensorql.core.dtypes import FLOAT64, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.formats.pytorch.pickle_tree import LISTED
from tensorql.formats.pytorch.pickles import DICT, Inert
from tensorql.views.operations.slice import sliced_along

MAX_SEQUENCES = 1_000_000


class FloatLists:
    """A pickle can refer to one large list many times, so this converts each only once."""

    def __init__(self) -> None:
        self._inner: dict[int, tuple[Tensor | None, bool]] = {}
        self._outer: dict[int, list[Inert] | None] = {}

    def marked(self, value: Any) -> list[Inert] | None:
        """Return a call that stands for each sequence, if `value` is a list of lists of floats."""
        if not isinstance(value, list):
            return None
        if id(value) not in self._outer:
            self._outer[id(value)] = self._calls(value)
        return self._outer[id(value)]

    def _calls(self, items: list[Any]) -> list[Inert] | None:
        if not all(isinstance(item, list) for item in items):
            return None
        for item in items:
            if id(item) not in self._inner:
                self._inner[id(item)] = _tensor_of(item), float in map(type, item)
        found = [self._inner[id(item)] for item in items]
        if not any(has_floats for _, has_floats in found) or any(tensor is None for tensor, _ in found):
            return None
        return [Inert(LISTED, (tensor,)) for tensor, _ in found]


def _tensor_of(numbers: list[Any]) -> Tensor | None:
    """A sampler may give a certain token the whole number 0."""
    if not all(type(number) is float or (type(number) is int and number == 0) for number in numbers):
        return None
    return ArrayTensor(FLOAT64, (len(numbers),), np.array(numbers, float))


def with_listed_sequences(content: Any) -> Any:
    """Mark the lists of floats that are sequences. Those deeper in a checkpoint are settings."""
    lists = FloatLists()
    if not isinstance(content, Inert) or content.name != DICT or content.state is not None:
        return lists.marked(content) or content
    keys = [key for key, _ in content.items]
    values = [value for _, value in content.items]
    marked: list[Any] | None = lists.marked(values)
    marked = marked or [lists.marked(value) or value for value in values]
    content.items = list(zip(keys, marked))
    return content


def jagged_parts(values: Tensor, offsets: Tensor, lengths: Tensor | None, axis: int) -> Iterator[Tensor]:
    """Yield the sequences of a jagged tensor, which lie along one axis of `values`."""
    bounds = integers(offsets)
    starts = bounds[:-1]
    stops = bounds[1:] if lengths is None else starts + integers(lengths)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if not (0 <= start <= stop <= values.shape[axis] and axis >= 0):
            raise ValueError
        yield sliced_along(values, axis, slice(start, stop))


def integers(tensor: Tensor) -> Array:
    """Return the offsets, sizes or strides of a nested tensor."""
    if tensor.dtype.kind != "int":
        raise ValueError
    check_count(tensor.numel)
    return tensor.read(whole(tensor.shape))


def check_count(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise TensorQLError(f"it holds more than the limit of {MAX_SEQUENCES:,} sequences")
