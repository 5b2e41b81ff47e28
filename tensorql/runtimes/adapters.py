"""The side for each thing that `locate` takes."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.formats.live_torch import is_module
from tensorql.runtimes.function import FunctionSide
from tensorql.runtimes.side import ModelSide


def side_of(given: Any, ops: bool) -> ModelSide | None:
    """None for what cannot be run, and so may be a recorded snapshot."""
    is_path = isinstance(given, str | os.PathLike)
    if (is_path and os.fspath(given).lower().endswith(".onnx")) or type(given).__name__ == "ModelProto":
        from tensorql.runtimes.onnx.side import OnnxSide

        return OnnxSide(given)
    module = given if is_module(given) else getattr(given, "__self__", None)
    if callable(given) and _takes_tap(given.forward if is_module(given) else given):
        if "jax" in sys.modules and isinstance(given, sys.modules["jax"].stages.Wrapped):
            from tensorql.runtimes.jax.side import jitted_side

            return jitted_side(given)
        return FunctionSide(given)
    if is_module(module):
        from tensorql.runtimes.torch.side import TorchSide

        return TorchSide(module, given, ops)
    if callable(given) and "jax" in sys.modules:
        from tensorql.runtimes.jax.side import JaxSide

        return JaxSide(given)
    if callable(given):
        hint = "write it as def port(x, tap), and pass each step through it: h = tap('name', h)"
        raise TensorQLError("a function that is given to locate must take tap=", hints=[hint])
    return None


def _takes_tap(function: Any) -> bool:
    try:
        return "tap" in inspect.signature(function).parameters
    except ValueError:  # A built-in function may have no signature.
        return False
