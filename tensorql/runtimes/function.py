"""A function that takes `tap=`, in any framework."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorql.capture.names import ROOT, Path, parts_of, with_parts
from tensorql.capture.writer import Writer
from tensorql.formats.live import is_tensor
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.runtimes.side import Arguments, ModelSide


@dataclass(frozen=True)
class FunctionSide(ModelSide):
    function: Callable[..., Any]

    def run(self, writer: Writer, arguments: Arguments) -> None:
        args, kwargs = with_parts((arguments.args, dict(arguments.kwargs)), own_copy)
        tap_returned(writer, self.function(*args, **kwargs, tap=writer.tap))


def tap_returned(writer: Writer, returned: Any) -> None:
    if any(is_tensor(part) for _, part in parts_of(returned)):
        last_step = max((row.columns.get("step", -1) for row in writer._rows), default=-1)
        writer.tap(ROOT, returned, kind="output", step=None if last_step < 0 else last_step)


def own_copy(keys: Path, argument: Any) -> Any:
    """A run may change its arguments, such as a cache, and the next must not see that."""
    return argument.detach().clone() if is_torch_tensor(argument) else copy.deepcopy(argument)
