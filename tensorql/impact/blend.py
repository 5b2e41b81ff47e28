"""The model runs on one copy of its weights, which can lie anywhere between its own and a form's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorql.capture.names import Path, with_parts
from tensorql.core.boxes import BLOCK
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.tensor import Tensor
from tensorql.formats.live_mlx import is_mlx_array
from tensorql.formats.live_torch import members
from tensorql.runtimes.arrays import as_torch
from tensorql.runtimes.runtime import Arguments, copy_of
from tensorql.runtimes.torch.state import ModelState

_PIECE = 4 * BLOCK


def floats_of(module: Any) -> dict[str, Any]:
    found = {name: member.tensor for name, member in members(module)}
    is_plain = {
        name: type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta
        for name, each in found.items()
    }
    if unusable := [name for name in found if not is_plain[name]]:
        hint = "load it whole and unquantised, and give the quantised form as the weights"
        raise TensorQLError(
            f"the model's own {some_of(unusable)} are quantised, sharded or offloaded", hints=[hint]
        )
    return {name: each for name, each in found.items() if each.is_floating_point() and each.numel()}


def ties_of(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each further name of a tensor, return its first."""
    firsts = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    return {name: firsts[id(tensor)] for name, tensor in tensors.items() if firsts[id(tensor)] != name}


class Blend:
    """It computes in float32 at least, since a narrow type would round away a part of a small change."""

    def __init__(self, module: Any, changed: Collection[str], seed: Callable[[], None]) -> None:
        """`changed` names the tensors that some form changes. `seed` starts the random numbers afresh."""
        self._module = module
        self._seed = seed
        self.state = ModelState(module)
        self._own = floats_of(module)
        self._ties = ties_of(self._own)
        self._copies: dict[str, Any] = {}
        for name, own in self._own.items():
            if name in changed or (name not in self._ties and own.itemsize < 4):
                dtype = torch.promote_types(own.dtype, torch.float32)
                self._copies[name] = own.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
        self._changed: Mapping[str, Tensor] = {}
        self._t = 0.0

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Put these in the place of the model's own, which is at t = 1."""
        weights = {
            name: each
            for name in self._copies
            if (each := weights.get(name) or weights.get(self._ties.get(name, "")))
        }
        for name in self._changed.keys() - weights.keys():
            self._copies[name].copy_(self._own[name].detach())
        for name, values in weights.items():
            for start, piece in _pieces(self._copies[name]):
                piece.copy_(torch.from_numpy(values.read_flat(start, start + len(piece))))
        self._changed = weights
        self._t = 1.0

    def move(self, t: float) -> None:
        """Go back to this share of the way from the model's own weights."""
        for name in self._changed:
            for piece, own in self._paired(name):
                piece.lerp_(own, 1 - t / self._t)
        self._t = t

    def output(self, arguments: Arguments) -> Any:
        with self._installed(self._copies), torch.no_grad():
            return self._call(arguments)

    def slopes(self, arguments: Arguments, root_of: Callable[[Any], Any]) -> dict[str, float]:
        """Return the derivative of a measure by each tensor's own t. `root_of` starts the backward pass."""
        found: dict[str, Any] = {}
        leaves = {}
        # Each use of a tied tensor has its own leaf, so that no gradient waits for another.
        for name in self._own:
            copied = name if name in self._copies else self._ties.get(name, "")
            if copied in self._changed:
                leaves[name] = self._copies[copied].detach().requires_grad_()
                leaves[name].register_post_accumulate_grad_hook(partial(self._reduce, copied, found))
        with self._installed(self._copies | leaves), torch.enable_grad(), ExitStack() as stack:
            if any(not isinstance(self._own[name], torch.nn.Parameter) for name in leaves):
                stack.enter_context(_PlainBatchNorm())
            root = root_of(self._call(arguments))
            if root.requires_grad and leaves:
                _backward(root, list(leaves.values()))
        return {name: float(slope) for name, slope in found.items()}

    def _reduce(self, name: str, found: dict[str, Any], leaf: Any) -> None:
        """Each gradient is dropped as soon as it has come."""
        gradient = leaf.grad.to_dense().reshape(-1).split(_PIECE)
        leaf.grad = None
        found[name] = sum(map(torch.dot, gradient, self._changes(name)), found.get(name, 0))

    def _changes(self, name: str) -> Iterator[Any]:
        """Yield ΔW in pieces. The copy tells it, which spares reading the form, anywhere but at t = 0."""
        for number, (piece, own) in enumerate(self._paired(name)):
            if self._t:
                yield (piece - own).div_(self._t)
            else:
                start = number * _PIECE
                theirs = self._changed[name].read_flat(start, start + len(piece))
                yield torch.from_numpy(theirs).to(own) - own

    def _paired(self, name: str) -> Iterator[tuple[Any, Any]]:
        own = self._own[name].detach().reshape(-1)
        for start, piece in _pieces(self._copies[name]):
            yield piece, own[start : start + _PIECE].to(piece.dtype)

    def _call(self, arguments: Arguments) -> Any:
        first = next(iter(self._own.values()))

        def adapted(keys: Path, given: Any) -> Any:
            if hasattr(given, "__array_interface__") or is_mlx_array(given):
                given = as_torch(given)
            if not torch.is_tensor(given):
                return copy_of(keys, given)
            dtype = (
                torch.promote_types(first.dtype, torch.float32) if given.is_floating_point() else given.dtype
            )
            return given.detach().to(first.device, dtype, copy=True)

        own = with_parts(arguments, adapted)
        self._seed()
        return self._module(*own.args, **own.kwargs)

    @contextmanager
    def _installed(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        try:
            for name in self._own:
                if (tensor := tensors.get(name, tensors.get(self._ties.get(name, "")))) is not None:
                    path, _, key = name.rpartition(".")
                    module = self._module.get_submodule(path)
                    (module._parameters if key in module._parameters else module._buffers)[key] = tensor
            self._module.eval()
            yield
        finally:
            self.state.restore()


def _backward(root: Any, leaves: list[Any]) -> None:
    try:
        root.backward(inputs=leaves)
    except RuntimeError as error:
        raise TensorQLError(f"the shares need a backward pass, which fails in this model: {error}") from error


def _pieces(tensor: Any) -> Iterator[tuple[int, Any]]:
    return zip(range(0, tensor.numel(), _PIECE), tensor.view(-1).split(_PIECE))


class _PlainBatchNorm(TorchFunctionMode):  # type: ignore[misc]
    """torch's own batch norm has no derivative by its running statistics, which a fine-tune changes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is torch.nn.functional.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if training:
        return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)
    shape = (-1,) + (1,) * (x.ndim - 2)
    factor = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * factor
    return x * factor.view(shape) + shift.view(shape)
