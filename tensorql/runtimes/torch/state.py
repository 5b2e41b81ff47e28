"""A model's state is saved once, and put back after each run."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorql.core.errors import TensorQLError

_MAX_DEPTH = 6
"""State lies within a few steps of its module, as in `module.cache.layers[0].keys`."""


class ModelState:
    """A `ModelState` holds a model's attributes, hooks, buffers and parameters, and torch's own modes.

    Parameters are large and are seldom written to, so each is copied only when `before_write` names it.
    """

    def __init__(self, model: Any) -> None:
        if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            message = "the model has lazy parameters, which its first run would change"
            raise TensorQLError(message, hints=["call it once first"])
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._uncopied: dict[int, list[Any]] = {}
        for module in model.modules():
            self._save(vars(module), 0)
            if isinstance(module, torch.jit.ScriptModule):  # Its tensors are not among its attributes.
                self._save((*module.parameters(recurse=False), *module.buffers(recurse=False)), 0)
        self._n_modes = torch._C._len_torch_function_stack()
        self._has_grad = torch.is_grad_enabled()
        self._stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)

    def before_write(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if _is_plain(tensor) and (values := self._uncopied.pop(_address(tensor), None)) is not None:
                self._undo += [partial(_put_back, alias, alias.clone()) for alias in values]

    def restore(self) -> None:
        # An interrupt can come between entering one of torch's contexts and the promise to leave it.
        while torch._C._len_torch_function_stack() > self._n_modes:
            torch._C._pop_torch_function_stack()
        torch.set_grad_enabled(self._has_grad)
        if self._stance is not None:
            sys.modules["torch._dynamo.eval_frame"]._set_stance(self._stance)
        for undo in self._undo:
            undo()

    def _save(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _MAX_DEPTH or isinstance(value, torch.nn.Module):
            return
        self._seen.add(id(value))
        members: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            self._save_tensor(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, dict):
            self._undo.append(partial(_put_back_items, value, list(value.items())))
            members = list(value.values())
        elif isinstance(value, list | set | deque):
            members = list(value)
            self._undo.append(partial(_put_back_members, value, members))
        elif isinstance(value, tuple):
            members = value
        elif _is_own_object(value):
            members = [vars(value)]
        for member in members:
            self._save(member, depth + 1)

    def _save_tensor(self, tensor: Any) -> None:
        if not _is_plain(tensor):
            return
        alias = tensor.data
        self._undo.append(partial(_point_back, tensor, alias))
        if isinstance(tensor, torch.nn.Parameter):
            self._uncopied.setdefault(_address(tensor), []).append(alias)
        else:
            self._undo.append(partial(_put_back, alias, alias.clone()))


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and not tensor.is_meta


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _is_own_object(value: Any) -> bool:
    """The standard library's objects, such as loggers and threads, belong to the whole program."""
    package = type(value).__module__.partition(".")[0]
    is_shared = package in sys.stdlib_module_names and not isinstance(value, SimpleNamespace)
    return (
        not is_shared and not isinstance(value, type) and isinstance(getattr(value, "__dict__", None), dict)
    )


def _point_back(tensor: Any, alias: Any) -> None:
    is_same = (tensor.device, tensor.dtype, tensor.shape) == (alias.device, alias.dtype, alias.shape)
    if not (is_same and tensor.data_ptr() == alias.data_ptr()):
        tensor.data = alias


def _put_back(alias: Any, values: Any) -> None:
    """Memory that is unchanged is not written to, since it may be a file that is mapped read-only."""
    if not torch.equal(alias, values):
        with torch.inference_mode(alias.is_inference()):
            alias.copy_(values)


def _put_back_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    now = list(mapping.items())
    if len(now) != len(items) or any(a[0] is not b[0] or a[1] is not b[1] for a, b in zip(now, items)):
        for key in mapping.keys() - dict(items).keys():
            del mapping[key]
        for key, value in items:
            mapping[key] = value


def _put_back_members(container: Any, members: list[Any]) -> None:
    if list(map(id, container)) != list(map(id, members)):
        container.clear()
        fill = container.update if isinstance(container, set) else container.extend
        fill(members)
