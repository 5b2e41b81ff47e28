"""An exported program or a TorchScript module runs as it is. Its steps are its operators."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorql.capture.names import Path, name_at, numbered, with_parts
from tensorql.capture.recorder import Recorder
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.core.tensor import Tensor
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.tokens import IDS
from tensorql.runtimes.torch.arithmetic import precision_of_call
from tensorql.runtimes.torch.dataflow import storage_of, tensors_in
from tensorql.runtimes.torch.runtime import TorchRuntime
from tensorql.runtimes.torch.state import ModelState


def exported_runtime(given: Any) -> Runtime:
    if isinstance(given, str):
        given = _loaded(given, torch.export.load, "an archive of torch.export.save")
    if not isinstance(given, torch.export.ExportedProgram):
        return GraphRuntime(given)
    return GraphRuntime(given.module(), Arguments(*given.example_inputs) if given.example_inputs else None)


def script_runtime(given: Any) -> Runtime:
    return GraphRuntime(_loaded(given, torch.jit.load, "TorchScript") if isinstance(given, str) else given)


def _loaded(path: str, load: Callable[[Any], Any], kind: str) -> Any:
    logger = logging.getLogger("torch.export")
    with os_errors(f"read '{path}'"), open(path, "rb") as file, ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # It logs a traceback before it raises.
        try:
            return load(file)
        except Exception as error:  # torch's errors share no narrower class.
            raise TensorQLError(f"torch cannot load '{path}' as {kind}: {error}") from error


class GraphRuntime(TorchRuntime):
    def __init__(self, model: Any, example: Arguments | None = None) -> None:
        super().__init__(model, model, ops=False)
        self._example = example
        self._is_script = isinstance(model, torch.jit.ScriptModule)

    def example(self) -> Arguments | None:
        return self._example

    def own_copy(self, arguments: Arguments) -> Arguments:
        """A program takes the options that it was exported with, and its token ids in the same place."""
        if self._example is None:
            return super().own_copy(arguments)
        args = list(arguments.args)
        wanted = self._example.kwargs
        kwargs = {
            name: value
            for name, value in arguments.kwargs.items()
            if name in wanted or hasattr(value, "shape")
        }
        if self._example.args and not args and IDS in kwargs:
            args.append(kwargs.pop(IDS))
        elif IDS in wanted and len(args) == 1 and not self._example.args:
            kwargs[IDS] = args.pop()
        options = {name: value for name, value in wanted.items() if not hasattr(value, "shape")}
        return super().own_copy(Arguments(args, options | kwargs))

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        nodes = [] if self._is_script else list(self._model.graph.nodes)
        steps = _OperatorSteps(recorder, nodes, self._tensors, self._state)
        with ExitStack() as stack:
            arguments = steps.entered(arguments)
            if self._is_script:
                stack.enter_context(torch.jit.optimized_execution(False))  # A fusion hides its operators.
            stack.enter_context((_DispatchHook if self._is_script else _OperatorHook)(steps))
            returned = self.call(arguments)
        return steps.returned(returned)

    def parameter_names(self) -> list[str]:
        return []

    def borrow(self, weights: Mapping[str, Tensor]) -> set[str]:
        return set()

    def track_gradients(self) -> bool:
        return False

    def module(self, node: str) -> Any:
        return None


class _OperatorSteps:
    """Values are replaced in place, so that their views follow. Views and constants are no steps."""

    def __init__(
        self, recorder: Recorder, nodes: list[Any], weights: Mapping[str, Any], state: ModelState
    ) -> None:
        self._recorder = recorder
        self._state = state
        self._sources = WeakIdKeyDictionary()
        self._owners = WeakIdKeyDictionary()
        for name, tensor in weights.items():
            self._owners[storage_of(tensor)] = name.rpartition(".")[0] or None
        self._counts: Counter[Any] = Counter()
        self._nodes: dict[Any, deque[Any]] = defaultdict(deque)
        for node in nodes:
            self._nodes[node.target].append(node)

    def entered(self, arguments: Arguments) -> Arguments:
        def tapped(keys: Path, part: Any) -> Any:
            if not torch.is_tensor(part):
                return part
            name = name_at("input", keys[1:])
            taken = self._recorder.tap(name, part, kind="input", inputs=[])
            self._sources[storage_of(taken)] = name
            return taken

        return with_parts(arguments, tapped)

    def returned(self, value: Any) -> Any:
        def tapped(keys: Path, part: Any) -> Any:
            if not torch.is_tensor(part):
                return part
            name = "output" if keys == (0,) else name_at("output", keys)
            return self._recorder.tap(name, part, kind="output", inputs=self._inputs([part]))

        return with_parts(value, tapped)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(tensors_in([*args, *kwargs.values()]))
        is_mutable = operator._schema.is_mutable
        if is_mutable:
            self._state.before_write(given)
        result = operator(*args, **kwargs)
        node = self._nodes[operator].popleft() if self._nodes[operator] else None
        inputs = self._inputs(given)
        storages = [storage_of(tensor) for tensor in given]
        op = operator.overloadpacket.__name__.strip("_")
        owner = next(filter(None, map(self._owners.get, storages)), None)
        for slot, tensor in enumerate(tensors_in([result]) if inputs else ()):
            if is_mutable or not any(storage_of(tensor) is storage for storage in storages):
                precision = precision_of_call(op, tensor)
                self._record(
                    numbered(node.name if node else op, self._counts),
                    tensor,
                    op=op,
                    node=_module_of(node) or owner,
                    slot=slot,
                    inputs=inputs,
                    precision=precision.name if precision.epsilon and tensor.is_floating_point() else None,
                )
        return result

    def _inputs(self, tensors: list[Any]) -> list[str]:
        return list(dict.fromkeys(filter(None, (self._sources.get(storage_of(each)) for each in tensors))))

    def _record(self, name: str, tensor: Any, **columns: Any) -> None:
        taken = self._recorder.tap(name, tensor, **columns)
        if taken is not tensor:
            tensor.copy_(taken)
        self._sources[storage_of(tensor)] = name


def _module_of(node: Any) -> str | None:
    calls = list(node.meta.get("nn_module_stack", {}).values()) if node else []
    return calls[-1][0] or None if calls else None


class _OperatorHook(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, steps: _OperatorSteps) -> None:
        super().__init__()
        self._steps = steps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            return self._steps.run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _DispatchHook(TorchDispatchMode):  # type: ignore[misc]
    """TorchScript's interpreter calls no Python function, but its operators pass the dispatcher."""

    def __init__(self, steps: _OperatorSteps) -> None:
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._steps.run(func, args, kwargs or {})
