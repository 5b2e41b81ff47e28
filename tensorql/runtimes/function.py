"""A function's steps are what it passes through `tap=`, if it takes that, and what it returns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tensorql.capture.recorder import Recorder
from tensorql.formats.live_torch import is_module, is_torch_tensor
from tensorql.runtimes.runtime import Arguments, Runtime, positional_names


class FunctionRuntime(Runtime):
    def __init__(
        self, function: Callable[..., Any], takes_tap: bool, variables: Mapping[str, Any] | None = None
    ) -> None:
        """`variables` holds what the function names. Its torch modules must be left as they are."""
        variables = variables or {}
        self._variables = variables
        self._models = models = list(
            {id(each): each for each in variables.values() if is_module(each)}.values()
        )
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

    def track_gradients(self) -> bool:
        return "torch" in sys.modules

    def parameters(self) -> Mapping[str, Any]:
        tensors = {name: each for name, each in self._variables.items() if is_torch_tensor(each)}
        found = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad and tensor.is_leaf}
        for number, model in enumerate(self._models):
            found |= model.named_parameters(str(number) if len(self._models) > 1 else "")
        return found

    def restore(self) -> None:
        for state in self._states:
            state.restore()

    def _run(self, arguments: Arguments, tap: Callable[..., Any]) -> Any:
        options = {"tap": tap} if self._takes_tap else {}
        return self._function(*arguments.args, **arguments.kwargs, **options)


def untapped(name: str, value: Any, **columns: Any) -> Any:
    return value
