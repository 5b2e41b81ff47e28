"""A torch module, or one of its methods such as `generate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tensorql.capture.names import Path, is_output, with_parts
from tensorql.capture.writer import Writer, warn
from tensorql.core.dtypes import DType
from tensorql.runtimes.function import own_copy, tap_returned
from tensorql.runtimes.side import Arguments, ModelSide
from tensorql.runtimes.torch.recorder import TorchRecorder, module_paths, uncompiled
from tensorql.runtimes.torch.selection import NameFilter

_RANDOM_IN_TRAINING = torch.nn.modules.dropout._DropoutNd


@dataclass(frozen=True)
class TorchSide(ModelSide):
    model: Any
    call: Callable[..., Any]
    ops: bool = False
    precision: Any = None
    """The type of float to run in, if it is not the model's own."""
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The types that parameters and buffers then take, by name."""

    def run(self, writer: Writer, arguments: Arguments) -> None:
        everything, nothing = NameFilter("include", None), NameFilter("exclude", None)
        recorder = TorchRecorder(writer, self.model, everything, nothing, ops=self.ops, module_inputs=True)
        args, kwargs = with_parts((arguments.args, dict(arguments.kwargs)), self._argument)
        tensors = self._floats
        casts = {id(tensors[name]): dtype for name, dtype in self.dtypes.items()}
        precision = _Casts(casts, self.precision is torch.float64) if self.precision else nullcontext()
        with _unchanged(self.model), torch.no_grad(), recorder.attached(), precision:
            returned = self.call(*args, **kwargs)
        recorder.check_recorded()
        if not any(is_output(row.name) for row in writer._rows):  # A method that never calls the root.
            tap_returned(writer, returned)
        for message in recorder.unhooked_warnings():
            warn(message)
        if any(isinstance(m, _RANDOM_IN_TRAINING) and m.training and m.p for m in self.model.modules()):
            warn(f"{type(self.model).__name__} is in training mode, where dropout is random: call .eval()")

    def in_precision(self, dtype: DType, like: ModelSide) -> ModelSide | None:
        if dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            return None
        target, theirs = getattr(torch, dtype.name), like._floats if isinstance(like, TorchSide) else {}
        if not any(tensor.dtype == target for tensor in theirs.values()):
            theirs = {}
        # A narrow model often keeps a few tensors wide, such as its rotary frequencies.
        dtypes = {name: theirs[name].dtype if name in theirs else target for name in self._floats}
        return replace(self, precision=target, dtypes=dtypes)

    def module(self, node: str) -> Any:
        return self._modules.get(node)

    @cached_property
    def _modules(self) -> dict[str, Any]:
        return dict(module_paths(self.model))

    @cached_property
    def _floats(self) -> dict[str, Any]:
        model = uncompiled(self.model)
        named = (*model.named_parameters(), *model.named_buffers())
        return {name: tensor for name, tensor in named if tensor.is_floating_point() and tensor.itemsize > 1}

    def _argument(self, keys: Path, given: Any) -> Any:
        """A copy, on the model's device and with its type of float."""
        if isinstance(given, np.ndarray):
            given = torch.from_numpy(given.copy())
        name, first = next(iter(self._floats.items()), ("", None))
        if not torch.is_tensor(given):
            return own_copy(keys, given)
        first = given if first is None else first
        dtype = (
            self.dtypes.get(name, self.precision or first.dtype) if given.is_floating_point() else given.dtype
        )
        return given.detach().to(given.device if first.is_meta else first.device, dtype, copy=True)


class _Casts(TorchFunctionMode):  # type: ignore[misc]
    """Casts each parameter as a function takes it, so another precision needs no copy of the model."""

    def __init__(self, dtypes: Mapping[int, Any], widens_float32: bool) -> None:
        """Code that asks for float32, as norms do, would hide its rounding from a run in float64."""
        super().__init__()
        self._dtypes, self._widens_float32 = dtypes, widens_float32

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute == "dtype" and id(args[0]) in self._dtypes:
            return self._dtypes[id(args[0])]
        if attribute in ("device", "shape", "ndim", "requires_grad"):
            return func(*args)
        if self._widens_float32 and func is torch.Tensor.float:
            func = torch.Tensor.double
        return func(*map(self._cast, args), **{key: self._cast(item) for key, item in (kwargs or {}).items()})

    def _cast(self, item: Any) -> Any:
        if self._widens_float32 and item is torch.float32:
            return torch.float64
        if type(item) in (list, tuple):
            return type(item)(map(self._cast, item))
        return item.to(self._dtypes[id(item)]) if id(item) in self._dtypes else item


@contextmanager
def _unchanged(model: Any) -> Iterator[None]:
    """Every run draws the same random numbers, and what a run does to buffers is undone."""
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    saved = [
        (buffer, buffer.clone())
        for buffer in model.buffers()
        if not buffer.is_inference() and not torch.nn.parameter.is_lazy(buffer)
    ]
    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices):
            torch.random.default_generator.manual_seed(0)
            for index in devices:
                torch.cuda.default_generators[index].manual_seed(0)
            yield
    finally:
        for module, own in buffers:
            module._buffers.update(own)
        for buffer, before in saved:
            buffer.data = (
                buffer.data.copy_(before)
                if buffer.is_contiguous() and buffer.shape == before.shape
                else before
            )
