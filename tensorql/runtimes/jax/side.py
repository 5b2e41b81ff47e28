"""A JAX function: as it is, or compiled and taking `tap=`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from tensorql.capture.writer import Writer
from tensorql.core.errors import TensorQLError
from tensorql.runtimes.function import FunctionSide
from tensorql.runtimes.jax.recorder import JaxProgram, as_jax
from tensorql.runtimes.side import Arguments, ModelSide


@dataclass
class JaxSide(ModelSide):
    function: Callable[..., Any]
    _program: JaxProgram | None = None

    def run(self, writer: Writer, arguments: Arguments) -> None:
        self._program = self._program or self._traced(arguments)
        self._program.record(writer, weights=False)

    def _traced(self, arguments: Arguments) -> JaxProgram:
        try:
            program = JaxProgram(self.function, arguments.args, arguments.kwargs)
        except Exception as error:  # Another library's code fails on JAX's tracers in any number of ways.
            raise _not_jax(str(error).partition("\n")[0]) from error
        if not program.jaxpr.eqns:
            raise _not_jax("it computes nothing in JAX")
        return program


def _not_jax(cause: str) -> TensorQLError:
    return TensorQLError(
        f"a function that is given to locate must take tap=, unless JAX can trace it: {cause}",
        hints=["write it as def port(x, tap), and pass each step through it: h = tap('name', h)"],
    )


def jitted_side(function: Callable[..., Any]) -> ModelSide:
    """`jax.jit` takes neither torch's tensors nor a plain function as an argument."""

    def call(*args: Any, tap: Callable[..., Any], **kwargs: Any) -> Any:
        return function(*as_jax(args), **as_jax(kwargs), tap=jax.tree_util.Partial(tap))

    return FunctionSide(call)
