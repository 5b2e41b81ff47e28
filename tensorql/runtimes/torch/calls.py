"""A module's call has steps inside it too, where attention or a choice is opened."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensorql.capture.names import name_at
from tensorql.capture.recorder import SETTINGS, UNDEFINED_ROWS, Recorder, Row
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.runtimes.torch.dataflow import Dataflow, StorageValue
from tensorql.runtimes.torch.opening import Opener
from tensorql.trace.precision import EXACT, Precision


@dataclass(eq=False)
class ModuleCall:
    """A `ModuleCall` is a call that has not returned yet."""

    path: str
    module: Any
    name: str
    """`name` is the path, numbered if the module was called before in this step."""
    given: Sequence[tuple[Any, Any, StorageValue | None]] = ()
    """`given` has each tensor that was passed, what the module got for it, and what that held at first."""
    dtensor: Any = None
    """`dtensor` is its output before tensor parallelism cut that down to this rank's shard."""
    precision: Precision = EXACT
    """`precision` is the coarsest arithmetic that its own code has used."""
    overflow: str | None = None
    """`overflow` names the first function of its own code that gave an infinity in float16."""
    opener: Opener | None = None


@dataclass(frozen=True)
class OpenedSteps:
    """These are the `Steps` that an `Opener` records within the call that is named `prefix`."""

    prefix: str
    recorder: Recorder
    flow: Dataflow
    add_row: Callable[[str, Any, str], Row | None]
    record: Callable[[str, Any, str], Any]
    """Both take a name, a value and a kind. `record` also replays, and returns what the run goes on with."""

    def enters(self, name: str, tensor: Any, form: Any) -> tuple[Any, bool]:
        row = self.add_row(name_at(self.prefix, (name,)), form, "input")
        assert row is not None
        replacement = self.recorder.replayed(row, form)
        gradients = self.recorder.gradients
        is_in_form = replacement is not form or gradients is not None
        taken = self.flow.entered(row, tensor, replacement if is_in_form else tensor)
        return gradients.of_step(row, taken, taken) if gradients else taken, is_in_form

    def stands(self, name: str, tensor: Any) -> Any:
        replacement = self.record(name_at(self.prefix, (name,)), tensor, "argument")
        self.flow.substitute(tensor, replacement)
        return replacement

    def leaves(self, name: str, tensor: Any, **facts: object) -> Any:
        replacement = self.record(name_at(self.prefix, (name,)), tensor, "output")
        self.recorder.rows[-1].facts[SETTINGS] = facts
        return replacement

    def note_undefined(self, names: Sequence[str], flags: Array) -> None:
        for name in names:
            if latest := next(self._rows_named(name), None):
                latest.facts[UNDEFINED_ROWS] = flags

    def forget(self, names: Sequence[str]) -> None:
        rows = [row for name in names for row in self._rows_named(name)]
        self.flow.forget(rows)
        for row in rows:
            row.is_withdrawn = True

    def is_activation(self, value: Any) -> bool:
        return type(value) is torch.Tensor and value.is_floating_point() and not self.flow.is_constant(value)

    def _rows_named(self, name: str) -> Iterator[Row]:
        """The latest comes first."""
        wanted = name_at(self.prefix, (name,))
        return (
            row for row in reversed(self.recorder.rows) if wanted in (row.name, row.name.rsplit("@", 1)[0])
        )
