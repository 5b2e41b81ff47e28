"""The gradients of parameters are the ends of a backward pass, whose own steps a capture does not have.

So the first that is wrong is blamed only if other gradients show that what flowed into its module was right.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.core.records import dataclass
from tensorql.relational.join import Join
from tensorql.trace.lineage import Lineage
from tensorql.trace.precision import FAULT_EXCESS

_NEARLY_ALL = 0.9
"""Some gradients are 0 whatever the loss is, as those of an expert that no token chose."""
_OF_THE_LOSS = (
    "the gradients differ from the loss down: the loss or its weighting differs, and no layer is to blame"
)
_WOULD_TELL = "tql.locate with grads=True names the step"


def parameter_modules(join: Join) -> dict[int, Hashable]:
    """For each row that is a parameter's gradient, return what those of its module and its step share."""
    catalog = join.catalog
    nodes = catalog.column("node")
    coordinates = list(join.coordinates.values())
    found: dict[int, Hashable] = {}
    for row in np.flatnonzero(catalog.column("kind") == "grad").tolist():
        parameter, _, suffix = catalog.name[row].rpartition(":")
        if suffix == "grad" and (parameter.rpartition(".")[0] or "output") == nodes[row] != parameter:
            found[row] = (nodes[row], *(column[row] for column in coordinates))
    return found


@dataclass
class Witnesses:
    join: Join
    lineage: Lineage
    modules: dict[int, Hashable]
    errors: Array
    """An error is NaN where it was not read."""

    def __post_init__(self) -> None:
        coordinates = [column.tolist() for column in self.join.coordinates.values()]
        self._passes: dict[Hashable, list[int]] = {}
        self._pass_of = {row: tuple(column[row] for column in coordinates) for row in self.modules}
        for row, key in self._pass_of.items():
            self._passes.setdefault(key, []).append(row)

    def unplaced(self, row: int, noise: float, is_scaled: bool) -> str | None:
        """Say where the error of a wrong gradient is born, unless that is at the gradient itself."""
        rows = self._passes[self._pass_of[row]]
        sound = {each for each in rows if self.errors[each] <= FAULT_EXCESS * noise}
        following = set(self._following(row, rows))
        has_sound_sibling = any(self.modules[each] == self.modules[row] for each in sound)
        if following <= sound and (following or has_sound_sibling):
            return None
        read = [each for each in rows if not np.isnan(self.errors[each])]
        wrong = [each for each in read if self.errors[each] > FAULT_EXCESS * noise]
        above = self.lineage.inputs[row]
        if not above and len(wrong) >= _NEARLY_ALL * len(read):
            return f"{_OF_THE_LOSS}; clipping would scale them too" if is_scaled else _OF_THE_LOSS
        modules = list(dict.fromkeys(name.rpartition(".")[0] or "output" for name in above or ()))
        start = some_of(modules) if modules else "the loss"
        node = self.join.catalog.column("node")[row]
        return f"error is born in the backward pass, somewhere from {start} down to '{node}'; {_WOULD_TELL}"

    def _following(self, row: int, rows: list[int]) -> Iterator[int]:
        name = self.join.catalog.name[row]
        return (each for each in rows if name in (self.lineage.inputs[each] or ()))
