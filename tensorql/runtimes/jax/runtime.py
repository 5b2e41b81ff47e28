"""A JAX function is called as it is for the real call. Its steps are its equations, or its taps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorql.capture.recorder import Recorder
from tensorql.core.snapshot import Snapshot
from tensorql.formats.live import from_object
from tensorql.runtimes.function import FunctionRuntime
from tensorql.runtimes.jax.recorder import JaxProgram, as_jax, jax
from tensorql.runtimes.runtime import Arguments, Runtime


def jax_runtime(function: Callable[..., Any], arguments: Arguments, takes_tap: bool) -> Runtime | None:
    """Return None for a function of another library."""
    if takes_tap:
        return _jitted_with_tap(function) if isinstance(function, jax.stages.Wrapped) else None
    try:
        program = JaxProgram(function, arguments.args, arguments.kwargs)
    except Exception:  # Another library's code fails on JAX's tracers in any number of ways.
        return None
    # Operators and methods work on tracers too, but JAX would compute float64 arrays in float32.
    return JaxRuntime(function, program) if program.jaxpr.eqns and _is_jax(function, arguments) else None


def _is_jax(function: Callable[..., Any], arguments: Arguments) -> bool:
    """A function is taken for JAX's unless it accepts the arguments as they are, and returns other arrays."""
    if isinstance(function, jax.stages.Wrapped):
        return True
    copies = FunctionRuntime(function, False).own_copy(arguments)
    try:
        returned = function(*copies.args, **copies.kwargs)
    except Exception:
        return True
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(returned))


class JaxRuntime(Runtime):
    can_change_arguments = False

    def __init__(self, function: Callable[..., Any], program: JaxProgram) -> None:
        self._function = function
        self._program = program

    def call(self, arguments: Arguments) -> Any:
        return self._function(*as_jax(arguments.args), **as_jax(arguments.kwargs))

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        program = self._program.with_arguments(arguments.args, arguments.kwargs)
        return program.record(recorder, weights=False)

    def weights(self) -> Snapshot:
        return from_object(list(self._program.constants()))


def _jitted_with_tap(function: Callable[..., Any]) -> Runtime:
    """`jax.jit` takes neither torch's tensors nor a plain function as an argument."""

    def call(*args: Any, tap: Callable[..., Any], **kwargs: Any) -> Any:
        return jax.block_until_ready(
            function(*as_jax(args), **as_jax(kwargs), tap=jax.tree_util.Partial(tap))
        )

    return FunctionRuntime(call, takes_tap=True)
