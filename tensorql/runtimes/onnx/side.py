"""An ONNX model, run by ONNX Runtime."""

from __future__ import annotations

from typing import Any

from tensorql.capture.writer import Writer, warn
from tensorql.core.errors import some_of
from tensorql.runtimes.onnx.recorder import OnnxModel
from tensorql.runtimes.side import Arguments, ModelSide


class OnnxSide(ModelSide):
    def __init__(self, given: Any) -> None:
        self._model = OnnxModel(given)

    def run(self, writer: Writer, arguments: Arguments) -> None:
        """An export has no input for an option such as `use_cache`, nor for a tensor that it never read."""
        model, kwargs = self._model, arguments.kwargs
        feeds = model.feeds(arguments.args, {name: kwargs[name] for name in kwargs if name in model.inputs})
        if unused := [name for name in kwargs if name not in feeds and hasattr(kwargs[name], "shape")]:
            warn(f"the ONNX model has no input named {some_of(unused)}")
        model.record(writer, feeds, weights=False)
