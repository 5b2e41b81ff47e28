"""This runs a torch module, one of its methods such as `generate`, or a function that calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tensorql.capture.names import Path, parts_of, with_parts
from tensorql.capture.recorder import Recorder, warn
from tensorql.capture.replay import converted, like
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.formats.live import from_object, tensor_of
from tensorql.formats.live_mlx import is_mlx_array
from tensorql.formats.live_torch import members
from tensorql.quantization.step import dequantize, looks_quantized
from tensorql.runtimes.arrays import as_torch
from tensorql.runtimes.results import RETURNED
from tensorql.runtimes.runtime import Arguments, Runtime, copy_of, positional_names
from tensorql.runtimes.torch.compiled import compiled_parts
from tensorql.runtimes.torch.paths import module_paths, plain_path, uncompiled
from tensorql.runtimes.torch.recorder import TorchRecorder
from tensorql.runtimes.torch.selection import NameFilter
from tensorql.runtimes.torch.state import ModelState


class TorchRuntime(Runtime):
    def __init__(self, model: Any, call: Callable[..., Any], ops: bool) -> None:
        self._model = model
        self._call = call
        self.compiled = compiled_parts(model, call)
        self._ops = ops
        self._state = ModelState(model)
        self._modules = dict(module_paths(model))
        self._tensors = {plain_path(name): member.tensor for name, member in members(model)}
        self._borrowed: dict[str, Any] = {}
        self._tracks_gradients = False
        self._has_left_vectors = False
        self._moves_vectors = False
        if call is not model:
            self.result_name = RETURNED

    def own_copy(self, arguments: Arguments) -> Arguments:
        """The arguments go to the model's device, and get its type of float."""
        floats = (tensor for tensor in self._tensors.values() if tensor.is_floating_point())
        first = next((tensor for tensor in floats if tensor.itemsize > 1), None)
        is_own_call = self._call is self._model or getattr(self._call, "__self__", None) is self._model
        if not is_own_call:
            return super().own_copy(arguments)
        devices = {part.device for _, part in parts_of(arguments) if torch.is_tensor(part)}

        def adapted(keys: Path, given: Any) -> Any:
            if isinstance(given, np.ndarray) or is_mlx_array(given):
                given = as_torch(given)
            if first is None or not torch.is_tensor(given):
                return copy_of(keys, given)
            dtype = first.dtype if given.is_floating_point() else given.dtype
            return given.detach().to(self._device_for(given, first.device, devices), dtype, copy=True)

        return with_parts(arguments, adapted)

    def _device_for(self, given: Any, device: Any, given_devices: set[Any]) -> Any:
        if device.type == "cpu":
            return device
        if device.type == "meta" or device in given_devices:  # It is offloaded, or the user has placed them.
            return given.device
        # torch needs lengths and the like on the CPU, and takes indices from there.
        if given.is_cpu and given.ndim <= 1 and not given.is_floating_point() and not self._moves_vectors:
            self._has_left_vectors = True
            return given.device
        return device

    def can_retry(self) -> bool:
        can = self._has_left_vectors and not self._moves_vectors
        self._moves_vectors |= can
        return can

    def call(self, arguments: Arguments) -> Any:
        with torch.set_grad_enabled(self._tracks_gradients):
            return self._call(*arguments.args, **arguments.kwargs)

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        for name, tensor in self._borrowed.items():
            path, _, key = name.rpartition(".")
            module = uncompiled(self._model).get_submodule(path)
            if self._tracks_gradients and (own := self._tensors[plain_path(name)]).requires_grad:
                tensor = tensor + (own - own.detach())  # Its gradient is then that of the model's own weight.
            (module._parameters if key in module._parameters else module._buffers)[key] = tensor
        filters = NameFilter("include", None), NameFilter("exclude", None)
        hooks = TorchRecorder(recorder, self._model, *filters, ops=self._ops, state=self._state)
        with hooks.attached():
            returned = self.call(arguments)
        for message in hooks.unhooked_warnings():
            warn(message)
        if dropouts := [path for path, module in self._modules.items() if _drops_at_random(module)]:
            warn(f"dropout is random in training mode, and is on in {some_of(dropouts)}: call .eval()")
        return returned

    def parameter_names(self) -> list[str]:
        return positional_names(self._call if self.result_name == RETURNED else self._model.forward)

    def restore(self) -> None:
        self._state.restore()

    def weights(self) -> Snapshot:
        snapshot = from_object(uncompiled(self._model))
        return dequantize(snapshot) if looks_quantized(snapshot) else snapshot

    def settings(self) -> Mapping[str, Any]:
        config = getattr(uncompiled(self._model), "config", None)
        return config.to_dict() if config is not None and hasattr(config, "to_dict") else {}

    def borrow(self, weights: Mapping[str, Tensor]) -> set[str]:
        copies: dict[object, Any] = {}
        for name, values in weights.items():
            own: Any = self._tensors.get(plain_path(name))
            if type(own) not in (torch.Tensor, torch.nn.Parameter) or own.is_meta:
                continue
            # Weights that are tied on both sides share a copy. Quantising one of them unties it.
            key = id(own), values.array.ctypes.data if isinstance(values, ArrayTensor) else name
            dtype = tensor_of(own).dtype
            if key not in copies and (stored := converted(values, dtype)) is not None:
                copy = like(own.data, dtype.to_numpy(stored))
                copies[key] = torch.nn.Parameter(copy, False) if isinstance(own, torch.nn.Parameter) else copy
            if key in copies:
                self._borrowed[name] = copies[key]
        return set(self._borrowed)

    def track_gradients(self) -> bool:
        self._tracks_gradients = True
        return True

    def parameters(self) -> Mapping[str, Any]:
        return {plain_path(name): parameter for name, parameter in self._model.named_parameters()}

    def module(self, node: str) -> Any:
        return self._modules.get(node)


def _drops_at_random(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.dropout._DropoutNd) and module.training and module.p > 0
