"""`writer.tap` takes values that JAX is tracing. The compiled code calls back with them each time it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from tensorql.capture.names import parts_of, with_parts


def is_traced(value: Any) -> bool:
    return any(isinstance(part, jax.core.Tracer) for _, part in parts_of(value))


class TracedTaps:
    def __init__(self) -> None:
        self.error: Exception | None = None
        """`error` is the first that a callback met."""
        self._thread = threading.local()

    def tap(self, value: Any, record: Callable[[Any], Any]) -> Any:
        """`record` gets `value` with numpy arrays for its tracers, and gives what the run goes on with."""
        tracers = {keys: part for keys, part in parts_of(value) if isinstance(part, jax.core.Tracer)}
        paths = list(tracers)

        def filled(arrays: Any) -> Any:
            given = dict(zip(paths, arrays))
            return with_parts(value, lambda keys, part: given.get(keys, part))

        def on_host(*given: Any) -> list[Any]:
            arrays = [np.asarray(array) for array in given]
            self._thread.in_callback = True
            try:
                returned = dict(parts_of(record(filled(arrays))))
            except Exception as error:  # Raised here, it would be JAX's, and spoil every later callback.
                self.error = self.error or error
                return arrays
            finally:
                self._thread.in_callback = False
            return [returned[keys] for keys in paths]

        @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
        def call_back(*arrays: Any) -> Any:
            shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
            return io_callback(on_host, shapes, *arrays, ordered=True)

        call_back.def_vmap(lambda _, are_mapped, *arrays: (call_back(*arrays), list(are_mapped)))
        # As under torch's replay, gradients pass as if the value had not been replaced.
        tapped = jax.custom_jvp(call_back)
        tapped.defjvp(lambda arrays, tangents: (tapped(*arrays), list(tangents)))
        return filled(tapped(*tracers.values()))

    def wait(self) -> None:
        """Wait for the compiled code, which runs in the background, so that rows stay in order."""
        if not getattr(self._thread, "in_callback", False):
            jax.effects_barrier()
