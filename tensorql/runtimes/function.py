"""A function's steps are what it passes through `tap=`, if it takes that, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorql.capture.recorder import Recorder
from tensorql.runtimes.runtime import Arguments, Runtime, positional_names


class FunctionRuntime(Runtime):
    def __init__(self, function: Callable[..., Any], takes_tap: bool, models: Sequence[Any] = ()) -> None:
        """`models` are torch modules that the function may run, and that must be left as they are."""
        self._function = function
        self._takes_tap = takes_tap
        self._states = []
        if models:
            from tensorql.runtimes.torch.state import ModelState

            self._states = [ModelState(model) for model in models]

    def call(self, arguments: Arguments) -> Any:
        return self._run(arguments, untapped)

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        return self._run(arguments, recorder.tap)

    def parameter_names(self) -> list[str]:
        return positional_names(self._function)

    def restore(self) -> None:
        for state in self._states:
            state.restore()

    def _run(self, arguments: Arguments, tap: Callable[..., Any]) -> Any:
        options = {"tap": tap} if self._takes_tap else {}
        return self._function(*arguments.args, **arguments.kwargs, **options)


def untapped(name: str, value: Any, **columns: Any) -> Any:
    return value
