"""A run of a torch side goes on into its backward pass, and leaves no gradient behind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint

from tensorql.capture.names import ROOT, Path, gradient_name, name_at, with_parts
from tensorql.capture.recorder import Recorder, warn
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import counted
from tensorql.formats.live import tensor_of
from tensorql.runtimes.results import ARGUMENT, Leaf
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.torch.autograd_graph import Edge, edge_of, is_tracked
from tensorql.runtimes.torch.dataflow import storage_of
from tensorql.runtimes.torch.gradient_steps import GradientSteps

_LOSS_GRADIENT = 0.75
"""It is not 1, so that a backward pass which ignores it shows."""


class Backward:
    """A `Backward` adds the backward pass to each run of one side."""

    def __init__(self, side: Runtime, wanted: Collection[Path]) -> None:
        """`wanted` has the keys of the arguments that get a gradient."""
        self._side = side
        self._wanted = wanted
        self.parameters = _trainable(side.parameters())
        self.seeded: Sequence[str] = ()
        """`seeded` names the results from which the backward pass starts. Without any, there is none."""
        self.converted: Callable[[Snapshot], Snapshot] | None = None
        """`converted` gives the parameters' gradients the other side's names and layouts."""
        self.markable: set[str] = set()
        """`markable` names the gradients that the last recorded run could have had."""
        self._arguments: dict[Path, Any] = {}

    @contextmanager
    def tracking(
        self, arguments: Arguments, recorder: Recorder | None, change_saved: Callable[[Any], Any] | None
    ) -> Iterator[Arguments]:
        """Yield the arguments of one run. `recorder` is None for a side that is called untouched.

        `change_saved` gives other values for each activation that is saved for the backward pass.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for parameter in self.parameters.values():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
            if recorder and self.seeded:
                recorder.gradients = GradientSteps(recorder)
                stack.callback(recorder.gradients.close)
            if recorder:
                stack.enter_context(_without_checkpointing())
            if change_saved:
                stack.enter_context(self._changing_saved(change_saved))
            stack.callback(self._arguments.clear)
            yield with_parts(arguments, self._tracked)

    def _changing_saved(self, change: Callable[[Any], Any]) -> Any:
        weights = {storage_of(each) for each in self._side.parameters().values()}

        def packed(tensor: Any) -> Any:
            with torch._C.DisableTorchFunction():
                return tensor.detach() if storage_of(tensor) in weights else change(tensor.detach())

        return torch.autograd.graph.saved_tensors_hooks(packed, lambda tensor: tensor)

    def _tracked(self, keys: Path, part: Any) -> Any:
        if keys not in self._wanted or not torch.is_tensor(part):
            return part
        self._arguments[keys] = part.detach().clone().requires_grad_()
        return self._arguments[keys].clone()  # A model may write to its argument, but not to a leaf.

    def gradients(self, results: Mapping[str, Any], recorder: Recorder) -> list[Leaf]:
        """Run the backward pass from these results, and record the gradients that it ends in."""
        if not self.seeded:
            return []
        steps = recorder.gradients or GradientSteps(recorder)
        assert isinstance(steps, GradientSteps)
        seeds = {
            name: _seed(results[name], at)
            for at, name in enumerate(self.seeded)
            if is_tracked(results.get(name))
        }
        roots = [results[name] for name in seeds]
        if recorder.gradients:
            roots = [_marked(steps, recorder, name, results[name]) for name in seeds]
            self.markable = steps.names
        anchors, edges = steps.begin(roots)
        leaves = [node.variable for node, _ in edges if hasattr(node, "variable")]
        known = {id(leaf) for leaf in (*self.parameters.values(), *self._arguments.values(), *steps.attached)}
        if n_others := sum(id(leaf) not in known for leaf in leaves):
            warn(f"not compared: the gradients of {counted(n_others, 'tensor')} outside the model")
        with _without_old_gradients([*self.parameters.values(), *leaves]):
            if roots or anchors:
                torch.autograd.backward(
                    [*roots, *anchors], [*seeds.values(), *map(torch.zeros_like, anchors)]
                )
            return [*self._of_parameters(steps, edges), *self._of_arguments(steps)]

    def _of_parameters(self, steps: GradientSteps, edges: Sequence[Edge]) -> Iterator[Leaf]:
        places = {edge: at for at, edge in enumerate(edges)}
        names = sorted(
            self.parameters, key=lambda name: places.get(edge_of(self.parameters[name]), len(places))
        )
        found = {name: _gradient_of(self.parameters[name]) for name in names}
        if self.converted:
            own = self.converted(Snapshot.of(names, list(map(tensor_of, found.values()))))
            found = {name: own.tensor(row) for row, name in enumerate(own.catalog.name)}
        for name, gradient in found.items():
            leaf = None if self.converted else self.parameters[name]
            steps.record_leaf(gradient_name(name), leaf, gradient, name.rpartition(".")[0] or ROOT)
            yield Leaf(gradient_name(name), (name,), False, is_gradient=True)

    def _of_arguments(self, steps: GradientSteps) -> Iterator[Leaf]:
        names = self._side.parameter_names()
        for (_, key, *inner), leaf in self._arguments.items():
            label = names[key] if isinstance(key, int) and key < len(names) else key
            name = gradient_name(name_at(ARGUMENT, (label, *inner)))
            steps.record_leaf(name, leaf, _gradient_of(leaf), ROOT)
            yield Leaf(name, (key, *inner), False, is_gradient=True)


def _trainable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A model that is frozen as a whole was made ready for inference, and all of it is meant."""
    if trainable := {name: each for name, each in parameters.items() if each.requires_grad}:
        return trainable
    plain = {name: each for name, each in parameters.items() if type(each) is torch.nn.Parameter}
    return {name: each for name, each in plain.items() if each.is_floating_point() and each.itemsize > 1}


def _marked(steps: GradientSteps, recorder: Recorder, name: str, result: Any) -> Any:
    """What a plain function returns was not seen while it ran."""
    if gradient_name(name) in steps.names:
        return result
    row = next(row for row in recorder.rows if row.name == name)
    return steps.of_step(row, result, result)


def _seed(result: Any, number: int) -> Any:
    """Each row has a norm of about 1, in values that every type of float holds exactly."""
    if result.numel() == 1:
        return torch.full_like(result, _LOSS_GRADIENT)
    values = torch.randn(result.numel(), generator=torch.Generator().manual_seed(number), device="cpu")
    width = next((size for size in reversed(result.shape) if size > 1), 1)
    values = (values * width**-0.5).half().bfloat16()
    return values.reshape(result.shape).to(result.device, result.dtype)


def _gradient_of(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()


@contextmanager
def _without_old_gradients(leaves: Sequence[Any]) -> Iterator[None]:
    """The hooks that follow accumulation are off too, since an optimiser may take its step in them."""
    with ExitStack() as stack:
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            if hooks := leaf._post_accumulate_grad_hooks:
                stack.enter_context(patch.dict(hooks, clear=True))
        yield


@contextmanager
def _without_checkpointing() -> Iterator[None]:
    """What checkpointing computes again would not be replayed. The untouched call still does it."""
    module = torch.utils.checkpoint
    with (
        patch.object(module, "_checkpoint_without_reentrant_generator", lambda *_, **__: iter([None])),
        patch.object(module.CheckpointFunction, "apply", lambda function, _, *args: function(*args)),
    ):
        yield
