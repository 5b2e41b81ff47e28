"""Each thing that `locate` can run has a runtime."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorql.formats.live_torch import is_module
from tensorql.runtimes.function import FunctionRuntime
from tensorql.runtimes.runtime import Arguments, Runtime


def runtime_of(given: Any, arguments: Arguments, ops: bool) -> Runtime | None:
    """Return None for what cannot be run, and so may be a recorded snapshot."""
    is_path = isinstance(given, str | os.PathLike)
    if (is_path and os.fspath(given).lower().endswith(".onnx")) or type(given).__name__ == "ModelProto":
        from tensorql.runtimes.onnx.runtime import OnnxRuntime

        return OnnxRuntime(given)
    if not callable(given):
        return None
    models = _models_behind(given)
    takes_tap = _takes_tap(given.forward if is_module(given) else given)
    is_torch = is_module(given) or is_module(getattr(given, "__self__", None))
    if "jax" in sys.modules and not is_torch:
        from tensorql.runtimes.jax.runtime import jax_runtime

        if runtime := jax_runtime(given, arguments, takes_tap):
            return runtime
    takes_hooks = len(models) == 1 and not isinstance(models[0], sys.modules["torch"].jit.ScriptModule)
    if takes_hooks and not takes_tap:
        from tensorql.runtimes.torch.runtime import TorchRuntime

        return TorchRuntime(models[0], given, ops)
    return FunctionRuntime(given, takes_tap, models)


def _takes_tap(function: Any) -> bool:
    try:
        return "tap" in inspect.signature(function).parameters
    except ValueError:  # A built-in function may have no signature.
        return False


def _models_behind(function: Callable[..., Any]) -> list[Any]:
    """Return the torch modules that a callable is, is a method of, or names."""
    if is_module(function):
        return [function]
    if is_module(owner := getattr(function, "__self__", None)):
        return [owner]
    named: list[Any] = []
    if isinstance(function, partial):
        named = [*_models_behind(function.func), *function.args, *function.keywords.values()]
    elif inspect.isfunction(plain := inspect.unwrap(function)):
        variables = inspect.getclosurevars(plain)
        named = [*variables.nonlocals.values(), *variables.globals.values(), *(plain.__defaults__ or ())]
    return list({id(value): value for value in named if is_module(value)}.values())
