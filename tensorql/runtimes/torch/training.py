"""What an optimiser sees and keeps: final gradients, and its state under the parameters' names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorql.capture.distributed import is_flat_sharded, whole_parameters
from tensorql.capture.names import gradient_name, name_at, parts_of
from tensorql.core.errors import TensorQLError
from tensorql.formats.live import is_tensor
from tensorql.runtimes.torch.parameter_graph import ParameterGraph
from tensorql.runtimes.torch.paths import plain_path
from tensorql.runtimes.torch.recorder import TorchRecorder


class TrainingRecorder:
    """Its steps count updates, not forward calls, so that runs which accumulate differently line up."""

    def __init__(
        self, recorder: TorchRecorder, model: Any, graph: ParameterGraph, *, final_grads: bool, optimizer: Any
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TensorQLError(f"optimizer must be a torch optimiser, not a {type(optimizer).__name__}")
        if is_flat_sharded(model) and (optimizer is not None or not model._use_orig_params):
            raise TensorQLError(
                "FullyShardedDataParallel keeps flat shards, which have no parameters' names",
                hints=["use fully_shard; for gradients alone, use_orig_params=True also works"],
            )
        self._recorder = recorder
        self._model = model
        self._graph = graph
        self._optimizer = optimizer
        self._final_grads = final_grads
        self._updates: Counter[int] = Counter()
        self._forwards_seen = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
            if self._optimizer is not None:
                hooks.enter_context(self._optimizer.register_step_post_hook(self._after_update))
            yield
        if self._final_grads and self._recorder.n_forwards > self._forwards_seen:  # No update took these.
            self._record_gradients(dict(self._parameters()), max(self._updates.values(), default=0))

    def _before_update(self, optimizer: Any, *_: object) -> None:
        if not (held := self._held_by(optimizer)):
            return
        if self._final_grads:
            self._record_gradients(held, self._updates[id(optimizer)])
        self._updates[id(optimizer)] += 1
        self._forwards_seen = self._recorder.n_forwards

    def _record_gradients(self, wanted: dict[str, Any], step: int) -> None:
        with whole_parameters(self._model):
            gradients = {name: parameter.grad for name, parameter in self._parameters() if name in wanted}
            for name in self._graph.in_backward_order(gradients):
                if gradients[name] is not None:
                    self._recorder.record_at(step, name, gradient_name(name), gradients[name], "grad")

    def _after_update(self, optimizer: Any, *_: object) -> None:
        step = self._updates[id(optimizer)] - 1
        record = self._recorder.record_at
        if step < 0:
            raise TensorQLError("the optimiser holds none of the captured model's parameters")
        for number, group in enumerate(optimizer.param_groups):
            for keys, value in parts_of({key: item for key, item in group.items() if key != "params"}):
                if is_tensor(value):
                    record(step, "", name_at(f"optimizer.{number}", keys), value, "constant")
        for name, parameter in self._held_by(optimizer).items():
            for keys, value in parts_of(optimizer.state.get(parameter, {})):
                record(step, name, name_at(name, keys), value, "buffer")
            record(step, name, name, parameter, "param")

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        """Listed anew each time, since sharding swaps them."""
        return ((plain_path(name), parameter) for name, parameter in self._model.named_parameters())

    def _held_by(self, optimizer: Any) -> dict[str, Any]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return {name: parameter for name, parameter in self._parameters() if id(parameter) in held}
