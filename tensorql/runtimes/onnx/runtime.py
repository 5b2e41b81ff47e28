"""ONNX Runtime runs a whole session for the real call, and one node at a time for the steps."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from tensorql.capture.names import LEGACY_CACHE_FIELD, ROOT
from tensorql.capture.recorder import Recorder, warn
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.formats.source import open_source
from tensorql.quantization.step import dequantize, looks_quantized
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.onnx.recorder import OnnxModel
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.tokens import IDS, implied_inputs


class OnnxRuntime(Runtime):
    can_change_arguments = False

    def __init__(self, given: Any) -> None:
        self._given = given
        self._model = OnnxModel(given)

    def call(self, arguments: Arguments) -> Any:
        return _as_results(self._model.run_whole(self._feeds(arguments)))

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        return _as_results(self._model.record(recorder, self._feeds(arguments), weights=False))

    def example(self) -> Arguments | None:
        shape = self._model.fixed_sizes(IDS) if IDS in self._model.inputs else ()
        if len(shape) != 2 or not shape[1]:
            return None
        return Arguments((), {IDS: np.zeros((shape[0] or 1, shape[1]), np.int64)})

    def weights(self) -> Snapshot:
        is_path = isinstance(self._given, str | os.PathLike)
        stored = open_source(self._given if is_path else self._model.initializers())
        return dequantize(stored) if looks_quantized(stored) else stored

    def _feeds(self, arguments: Arguments) -> dict[str, Array]:
        """An export has no input for an option such as `use_cache`, nor for a tensor that it never read."""
        kwargs = arguments.kwargs
        known = {name: kwargs[name] for name in kwargs if name in self._model.inputs}
        if unused := [name for name in kwargs if name not in known and hasattr(kwargs[name], "shape")]:
            warn(f"the ONNX model has no input named {some_of(unused)}")
        given = dict(zip(self._model.required, arguments.args)) | known
        if IDS in given:
            implied = self._implied(as_numpy(given[IDS]))
            known |= {
                name: implied[name] for name in self._model.required if name in implied.keys() - given.keys()
            }
        return self._model.feeds(arguments.args, known)

    def _implied(self, ids: Array) -> dict[str, Array]:
        """An export of a transformers model needs the inputs that the model would make itself."""
        implied = implied_inputs(ids)
        for name in (name for name in self._model.required if name.startswith(f"{LEGACY_CACHE_FIELD}.")):
            implied[name] = np.zeros((len(ids), *self._model.fixed_sizes(name)[1:]))
        return implied


def _as_results(outputs: dict[str, Any]) -> dict[object, Any]:
    """An output that is called `output` has that name alone, as the first of a tuple does."""
    return {0 if name == ROOT else name: value for name, value in outputs.items()}
