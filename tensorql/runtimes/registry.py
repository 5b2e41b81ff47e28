"""Each thing that `locate` can run has a runtime. Other packages add theirs through an entry point."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import entry_points
from types import CodeType, FunctionType
from typing import Any

from tensorql.core.errors import TensorQLError, require, some_of
from tensorql.formats.live_mlx import is_mlx_module
from tensorql.formats.live_torch import is_module
from tensorql.runtimes.function import FunctionRuntime
from tensorql.runtimes.runtime import Request, Runtime

ENTRY_POINT_GROUP = "tensorql.runtimes"

Opener = Callable[[Any, Request], Runtime | None]
"""An `Opener` returns None for a side that is not of its kind. Until then it imports no library."""


def runtime_of(given: Any, request: Request, name: str | None = None) -> Runtime | None:
    """Return None for what cannot be run, and so may be a recorded snapshot."""
    openers = _openers()
    if name is None:
        return next(filter(None, (opener(given, request) for opener in openers.values())), None)
    if name not in openers:
        raise TensorQLError(f"unknown runtime '{name}'", hints=[f"use one of {some_of(list(openers), 20)}"])
    if runtime := openers[name](given, replace(request, is_named=True)):
        return runtime
    what = f"'{path}'" if (path := path_of(given)) else f"a {type(given).__name__}"
    raise TensorQLError(f"the runtime '{name}' cannot run {what}")


def module_of(given: Any, request: Request, user: str) -> Any:
    """Return the torch module that `given` is, or that transformers loads from it."""
    if is_module(given):
        return given
    hint = "give a torch module, a transformers folder, or a Hub id as owner/name"
    if not (path := path_of(given)):
        raise TensorQLError(f"{user} cannot run a {type(given).__name__}", hints=[hint])
    if not os.path.isdir(path) and not is_hub_id(given):
        problem = f"{user} cannot run" if os.path.lexists(path) else "there is no"
        raise TensorQLError(f"{problem} '{path}'", hints=[hint])
    from tensorql.runtimes.torch.pretrained import pretrained_module

    return pretrained_module(path, request)


def path_of(given: Any) -> str:
    """Return no text for a side that is not a path."""
    return os.path.expanduser(os.fsdecode(given)) if isinstance(given, str | os.PathLike) else ""


@cache
def _openers() -> dict[str, Opener]:
    """Those of other packages come first, since the last of ours takes any callable."""
    found: dict[str, Opener] = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found[entry_point.name] = entry_point.load()
        except Exception as error:
            raise TensorQLError(f"the runtime plugin '{entry_point.name}' failed to load: {error}") from error
    return found | {name: opener for name, opener in _BUILT_IN.items() if name not in found}


def _is_file_of(extension: str, given: Any, request: Request) -> bool:
    path = path_of(given)
    return path.lower().endswith(extension) or (request.is_named and os.path.isfile(path))


def is_hub_id(given: Any) -> bool:
    """A path under a folder that exists is a mistyped path, and is not sent to the Hub."""
    owner, _, name = given.partition("/") if isinstance(given, str) else ("", "", "")
    return bool(owner and name) and "/" not in name and not os.path.lexists(os.path.expanduser(owner))


def _llama_cpp(given: Any, request: Request) -> Runtime | None:
    if not _is_file_of(".gguf", given, request):
        return None
    from tensorql.runtimes.llama_cpp.runtime import LlamaCppRuntime

    return LlamaCppRuntime(path_of(given))


def _onnx(given: Any, request: Request) -> Runtime | None:
    if not _is_file_of(".onnx", given, request) and type(given).__name__ != "ModelProto":
        return None
    from tensorql.runtimes.onnx.runtime import OnnxRuntime

    return OnnxRuntime(given)


def _export(given: Any, request: Request) -> Runtime | None:
    is_exported = type(given).__name__ == "ExportedProgram" or (
        is_module(given) and hasattr(given, "_in_spec")
    )
    if not _is_file_of(".pt2", given, request) and not is_exported:
        return None
    require("torch", "torch", "running an exported model")
    from tensorql.runtimes.torch.graphs import exported_runtime

    return exported_runtime(path_of(given) or given)


def _torchscript(given: Any, request: Request) -> Runtime | None:
    is_script = is_module(given) and isinstance(given, sys.modules["torch"].jit.ScriptModule)
    if not is_script and not (request.is_named and path_of(given)):
        return None
    require("torch", "torch", "running TorchScript")
    from tensorql.runtimes.torch.graphs import script_runtime

    return script_runtime(path_of(given) or given)


def _mlx(given: Any, request: Request) -> Runtime | None:
    if request.is_named and (os.path.isdir(path_of(given)) or is_hub_id(given)):
        from tensorql.runtimes.mlx.runtime import loaded_runtime

        return loaded_runtime(path_of(given), request)
    models = _models_behind(given, is_mlx_module) if callable(given) else []
    if len(models) != 1 or _takes_tap(given):
        return None
    from tensorql.runtimes.mlx.runtime import MlxRuntime

    return MlxRuntime(models[0], given)


def _transformers(given: Any, request: Request) -> Runtime | None:
    path = path_of(given)
    if not (
        path and (request.is_named or is_hub_id(given) or os.path.isfile(os.path.join(path, "config.json")))
    ):
        return None
    from tensorql.runtimes.torch.pretrained import pretrained_runtime

    return pretrained_runtime(path, request)


def _jax(given: Any, request: Request) -> Runtime | None:
    is_torch = is_module(given) or is_module(getattr(given, "__self__", None))
    if "jax" not in sys.modules or is_torch or not callable(given):
        return None
    from tensorql.runtimes.jax.runtime import jax_runtime

    return jax_runtime(given, request.arguments, _takes_tap(given))


def _torch(given: Any, request: Request) -> Runtime | None:
    models = _models_behind(given, is_module) if callable(given) else []
    if len(models) != 1 or _takes_tap(given) or isinstance(models[0], sys.modules["torch"].jit.ScriptModule):
        return None
    from tensorql.runtimes.torch.runtime import TorchRuntime

    return TorchRuntime(models[0], given, request.ops)


def _function(given: Any, request: Request) -> Runtime | None:
    if not callable(given):
        return None
    return FunctionRuntime(given, _takes_tap(given), _variables_of(given, is_module))


_BUILT_IN: dict[str, Opener] = {
    "llama.cpp": _llama_cpp,
    "onnx": _onnx,
    "export": _export,
    "torchscript": _torchscript,
    "mlx": _mlx,
    "transformers": _transformers,
    "jax": _jax,
    "torch": _torch,
    "function": _function,
}


def _takes_tap(function: Any) -> bool:
    try:
        return "tap" in inspect.signature(function.forward if is_module(function) else function).parameters
    except ValueError:  # A built-in function may have no signature.
        return False


def _models_behind(function: Any, is_model: Callable[[object], bool]) -> list[Any]:
    """Return the modules that a callable is, is a method of, or names."""
    variables = _variables_of(function, is_model).values()
    return list({id(value): value for value in variables if is_model(value)}.values())


def _variables_of(function: Any, is_model: Callable[[object], bool]) -> dict[str, Any]:
    """A function that names no model may leave that to other functions of its own file."""
    for owner in (function, getattr(function, "__self__", None)):
        if is_model(owner):
            return {"self": owner}
    if isinstance(function, partial):
        given = {str(at): value for at, value in enumerate(function.args)}
        return _variables_of(function.func, is_model) | given | function.keywords
    found: dict[str, Any] = {}
    functions = [plain] if inspect.isfunction(plain := inspect.unwrap(function)) else []
    for each in functions:
        named = _named_by(each)
        found = named | found
        if any(map(is_model, found.values())):
            break
        helpers = (value for value in named.values() if inspect.isfunction(value))
        functions += [
            helper for helper in helpers if helper.__globals__ is each.__globals__ and helper not in functions
        ]
    return found


def _named_by(function: FunctionType) -> dict[str, Any]:
    of_file = function.__globals__
    parameters = inspect.signature(function).parameters
    return {
        **inspect.getclosurevars(function).nonlocals,
        **{name: of_file[name] for name in _global_names(function.__code__) if name in of_file},
        **{name: parameters[name].default for name in parameters},
    }


def _global_names(code: CodeType) -> Iterator[str]:
    """A comprehension or a lambda inside a function has code of its own."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)
