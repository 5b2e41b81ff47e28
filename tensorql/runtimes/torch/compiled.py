"""A model says here which of its parts `torch.compile` has taken, and with which backend and options."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from tensorql.capture.names import ROOT
from tensorql.runtimes.torch.paths import COMPILED, plain_path

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


_NO_LIMIT = 1 << 20


def without_limit_of_compilations() -> AbstractContextManager[object]:
    """Beyond its limit, dynamo would run a module uncompiled, and that would pass."""
    config = sys.modules["torch._dynamo"].config
    return config.patch(cache_size_limit=_NO_LIMIT, accumulated_cache_size_limit=_NO_LIMIT)  # type: ignore[no-any-return]


def compiled_parts(model: Any, call: Any) -> dict[str, Compiler]:
    """Return the path of each outermost compiled module, with what compiles a function in the same way."""
    if "torch._dynamo.eval_frame" not in sys.modules:
        return {}
    if call is not model and (compiler := _compiler_of(call)):
        return {ROOT: compiler}
    found: dict[str, Compiler] = {}
    for path, module in model.named_modules():
        own = getattr(module, "_compiled_call_impl", None) or getattr(module, "forward", None)
        compiled = module if COMPILED in module._modules else own
        is_inner = ROOT in found or any(plain_path(path).startswith(f"{outer}.") for outer in found)
        if not is_inner and (compiler := _compiler_of(compiled)):
            found.setdefault(plain_path(path) or ROOT, compiler)
    return found


def _compiler_of(compiled: Any) -> Compiler | None:
    """A compiled module has dynamo's context as an attribute, and a compiled function in its closure."""
    held = [getattr(compiled, "dynamo_ctx", None)]
    for cell in getattr(compiled, "__closure__", None) or ():
        with suppress(ValueError):  # A cell may be empty.
            held.append(cell.cell_contents)
    kind = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    return next((each for each in held if isinstance(each, kind)), None)
