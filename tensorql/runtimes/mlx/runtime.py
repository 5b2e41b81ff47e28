"""This runs an MLX module, a function that calls one, or a folder that mlx-lm loads."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorql.capture.names import Path as Keys
from tensorql.capture.names import with_parts
from tensorql.capture.recorder import Recorder
from tensorql.core.errors import require
from tensorql.core.parts import PlainValue
from tensorql.core.snapshot import Snapshot
from tensorql.formats.live import from_object
from tensorql.formats.live_mlx import mlx_array
from tensorql.quantization.step import dequantize
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.loading import loading
from tensorql.runtimes.results import RETURNED
from tensorql.runtimes.runtime import Arguments, Request, Runtime, positional_names
from tensorql.runtimes.tokens import token_ids

mx, tree = (require(module, "mlx", "running an MLX model") for module in ("mlx.core", "mlx.utils"))

_SCHEME = ("bits", "group_size", "mode")


def loaded_runtime(place: str, request: Request) -> Runtime:
    loader = require("mlx_lm.utils", "mlx", "running a model's folder in MLX")
    hub = require("huggingface_hub", "mlx", "running a model's folder in MLX")
    with loading(f"mlx-lm cannot load '{place}'"):
        folder = Path(place) if os.path.exists(place) else Path(hub.snapshot_download(place))
        model, _ = loader.load_model(folder, trust_remote_code=request.trust_remote_code)
    return MlxRuntime(model, model)


class MlxRuntime(Runtime):
    can_change_arguments = False

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        self._model = model
        self._call = call
        self._modules = dict(model.named_modules())
        self._held = [(module, dict(module), dict(vars(module))) for module in self._modules.values()]
        self._arrays = [
            (array, array.__copy__()) for _, array in tree.tree_flatten(model) if isinstance(array, mx.array)
        ]
        self._weights = dict(tree.tree_flatten(model.parameters()))
        self.gives_every_result = not type(model).__module__.startswith("mlx_lm.")
        if call is not model:
            self.result_name = RETURNED

    def own_copy(self, arguments: Arguments) -> Arguments:
        """A module gets its own kind of array, in its own type of float."""
        if self._call is not self._model:
            return super().own_copy(arguments)
        # The arguments of a transformers model have other names than those of its port.
        if arguments.kwargs.keys() - inspect.signature(self._call).parameters.keys():
            arguments = Arguments((token_ids(arguments, "this MLX model"),), {})
        floats = (array.dtype for array in self._weights.values() if mx.issubdtype(array.dtype, mx.floating))
        dtype = next(floats, None)

        def adapted(keys: Keys, given: Any) -> Any:
            if not hasattr(given, "shape"):
                return given
            array = mlx_array(np.ascontiguousarray(as_numpy(given)).reshape(given.shape))
            return array.astype(dtype) if dtype and mx.issubdtype(array.dtype, mx.floating) else array

        return with_parts(arguments, adapted)

    def call(self, arguments: Arguments) -> Any:
        return self._call(*arguments.args, **arguments.kwargs)

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        from tensorql.runtimes.mlx.recorder import MlxRecorder

        with MlxRecorder(recorder, self._model).attached():
            return self.call(arguments)

    def parameter_names(self) -> list[str]:
        return positional_names(self._call)

    def restore(self) -> None:
        for module, items, attributes in self._held:
            for mapping, saved in ((module, items), (vars(module), attributes)):
                dict.clear(mapping)
                dict.update(mapping, saved)
        for array, saved_array in self._arrays:
            array[...] = saved_array

    def weights(self) -> Snapshot:
        schemes: dict[str, PlainValue] = {
            f"config.quantization.{path}.{key}": getattr(module, key)
            for path, module in self._modules.items()
            if "scales" in module
            for key in _SCHEME
            if hasattr(module, key)
        }
        snapshot = from_object(self._weights)
        if not schemes:
            return snapshot
        usual = {"config.quantization.bits": 4, "config.quantization.group_size": 64}
        return dequantize(snapshot.with_values(usual | schemes))

    def settings(self) -> Mapping[str, Any]:
        args = getattr(self._model, "args", None)
        return asdict(args) if is_dataclass(args) and not isinstance(args, type) else {}
