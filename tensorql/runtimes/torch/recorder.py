"""Hooks on modules, and a hook on the functions that run inside them, record a torch model's steps."""

from __future__ import annotations

import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from tensorql.capture.distributed import is_dtensor
from tensorql.capture.names import (
    GRAD_INPUT,
    ROOT,
    Path,
    arguments_of,
    cache_tensors,
    gradient_name,
    legacy_cache_name,
    name_at,
    numbered,
    parts_of,
    with_parts,
)
from tensorql.capture.recorder import OVERFLOW, RANDOM_STREAM, UNDEFINED_ROWS, Recorder, Row
from tensorql.core.errors import TensorQLError, some_of
from tensorql.formats.live import is_tensor
from tensorql.runtimes.torch.arithmetic import precision_of_call, precision_of_parameters
from tensorql.runtimes.torch.calls import ModuleCall, OpenedSteps
from tensorql.runtimes.torch.dataflow import (
    Dataflow,
    FunctionHook,
    changes_in_place,
    function_name,
    may_write,
    tensors_in,
)
from tensorql.runtimes.torch.hook import ModuleHook
from tensorql.runtimes.torch.opening import Opener
from tensorql.runtimes.torch.parameter_graph import ParameterGraph
from tensorql.runtimes.torch.paths import COMPILED, module_paths, plain_path, uncompiled
from tensorql.runtimes.torch.selection import NameFilter
from tensorql.runtimes.torch.state import ModelState

_COPYING = re.compile(
    "to|type|type_as|float|half|bfloat16|double|cpu|cuda|contiguous|clone|reshape|flatten|get"
)
"""Whether these run depends on a tensor's type, device or strides, so two sound runs differ in them."""


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[ModuleCall] = []
        self.function_hook = ExitStack()


class TorchRecorder:
    def __init__(
        self,
        recorder: Recorder,
        model: Any,
        include: NameFilter,
        exclude: NameFilter,
        *,
        grads: bool = False,
        cache: bool = False,
        ops: bool = False,
        state: ModelState | None = None,
        first_step: int = 0,
        graph: ParameterGraph | None = None,
    ) -> None:
        """`state` is given by `locate`, whose runs have finer steps.

        They add attention, choices, and a module's arguments where its parent's own code computed them.
        `graph` is given where the gradients of parameters are recorded.
        """
        self._recorder = recorder
        self._model = uncompiled(model)
        self._include = include
        self._exclude = exclude
        self._grads = grads
        self._graph = graph
        self._cache = cache
        self._ops = ops
        self._state = state
        self._is_untouched = False
        self._flow = Dataflow(lambda: len(recorder.rows), [*model.parameters(), *model.buffers()])
        self._calls = _Calls()
        self._lock = threading.RLock()
        self._forwards = 0
        self._first_step = first_step
        self._call_counts: Counter[Any] = Counter()
        self._name_counts: Counter[Any] = Counter()
        self._seen: set[str] = set()
        self._left_out: dict[str, None] = {}
        self._unhooked: list[str] = []
        self._recorded = self._cache_left_out = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        if isinstance(self._model, torch.jit.ScriptModule):
            raise TensorQLError("a TorchScript module cannot be hooked", hints=["capture the eager model"])
        with ExitStack() as hooks:
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                hooks.enter_context(torch.compiler.set_stance("force_eager"))  # A graph skips new hooks.
            hooks.callback(self._calls.function_hook.close)  # Ctrl-C skips the hook that would.
            scripts: list[str] = []
            for path, module in module_paths(self._model):
                if any(path.startswith(f"{script}.") for script in scripts):
                    self._unhooked.append(path)
                    continue
                if isinstance(module, torch.jit.ScriptModule):
                    scripts.append(path)
                # A TorchScript module refuses hooks, but Python code that calls it runs them.
                register_before = partial(torch.nn.Module.register_forward_pre_hook, module)
                register_after = partial(torch.nn.Module.register_forward_hook, module)
                # A child's own pre-hooks are part of it. The root's prepare the run's inputs.
                enter = partial(self._enter, path)
                first = module is not self._model
                before = ModuleHook(module, enter, register_before, prepend=first)
                hooks.enter_context(closing(before))
                after = ModuleHook(module, self._leave, register_after, always_call=True)
                hooks.enter_context(closing(after))
                if any(map(is_dtensor, module.parameters(recurse=False))):
                    early = ModuleHook(module, self._note_dtensor, register_after, prepend=True)
                    hooks.enter_context(closing(early))
            if self._grads:
                self._hook_gradients(hooks)
            yield

    @property
    def n_forwards(self) -> int:
        return self._forwards

    @property
    def _step(self) -> int:
        return self._first_step + max(0, self._forwards - 1)

    def record_at(self, step: int, parameter: str, name: str, value: Any, kind: str) -> None:
        """Record something that belongs to a parameter, outside any forward call."""
        self._seen.add(kind)
        path = parameter.rpartition(".")[0]
        module = self._model.get_submodule(path)
        if not self._is_chosen(name, path or ROOT, module):
            return
        if not is_tensor(value):
            self._left_out[f"{name} ({type(value).__name__})"] = None
            return
        op = type(module).__name__
        step = self._first_step + step
        row = self._recorder.record(name, value, step=step, kind=kind, op=op, node=path or ROOT)
        if row and kind == "grad":
            self._place_gradient(row)
        elif row and parameter and self._graph:
            row.columns["inputs"] = [gradient_name(parameter)]
        self._recorded = True

    def _place_gradient(self, row: Row) -> None:
        assert self._graph is not None
        row.columns["inputs"] = self._graph.inputs(plain_path(row.name.rpartition(":")[0]))
        if self._graph.precision.epsilon > row.dtype.epsilon:
            row.columns["precision"] = self._graph.precision.name

    def has_recorded(self, kind: str) -> bool:
        return kind in self._seen

    def check_recorded(self) -> None:
        if not self._recorded and not self._recorder.is_in_child():
            reason = "include and exclude left nothing" if self._seen else "the model was not called"
            raise TensorQLError(f"nothing was captured: {reason}", hints=self._unmatched())

    def warnings(self) -> Iterator[str]:
        if self._left_out:
            advice = "; cache=True records key-value caches" if self._cache_left_out else ""
            yield f"left out, since they are not tensors: {some_of(list(self._left_out), 8)}{advice}"
        yield from self.unhooked_warnings()
        if self._grads and "grad" not in self._seen:
            yield "grads=True recorded nothing: call backward() inside the block"
        if self._cache and "cache" not in self._seen:
            yield "cache=True recorded nothing: the model returned no key-value cache"
        yield from self._unmatched()

    def unhooked_warnings(self) -> Iterator[str]:
        if self._unhooked:
            yield f"left out, since TorchScript and lazy parameters take no hooks: {some_of(self._unhooked)}"

    def _unmatched(self) -> list[str]:
        idle = ((chosen.option, chosen.unused()) for chosen in (self._include, self._exclude))
        return [f"{option} matched nothing with {some_of(items)}" for option, items in idle if items]

    def _hook_gradients(self, hooks: ExitStack) -> None:
        for full_name, parameter in self._model.named_parameters():
            name = full_name.replace(f"{COMPILED}.", "")
            owner = full_name.rpartition(".")[0]
            if torch.nn.parameter.is_lazy(parameter):
                self._unhooked.append(name)
            elif parameter.requires_grad:
                call = ModuleCall(
                    name.rpartition(".")[0] or ROOT, self._model.get_submodule(owner), f"{name}:grad"
                )
                hooks.enter_context(parameter.register_hook(partial(self._gradient, call)))

    def _gradient(self, call: ModuleCall, gradient: Any) -> None:
        if not self._recorder.is_in_child():
            with self._lock:
                self._record(call.name, gradient, "grad", call)

    def _enter(self, path: str, module: Any, args: Any, kwargs: Any) -> Any:
        if self._passes_over():
            return None
        calls = self._calls.open
        starts_step = module is self._model and not any(call.module is module for call in calls)
        if not calls:
            self._calls.function_hook.enter_context(
                FunctionHook(self._function_entered, self._function_called)
            )
        with self._lock, torch._C.DisableTorchFunction():
            if starts_step:
                if self._forwards:  # What ran before the first forward, such as an encoder, shares its step.
                    self._call_counts.clear()
                    self._name_counts.clear()
                self._forwards += 1
            call = ModuleCall(
                path, module, ROOT if module is self._model else numbered(path, self._call_counts)
            )
            call.precision = precision_of_parameters(module)
            call.opener = Opener(self._steps_within(call)) if self._state else None
            calls.append(call)
            if self._graph:
                self._graph.entered(path)
            replaced = (
                self._root_inputs(call, args, kwargs) if starts_step else self._input(call, args, kwargs)
            )
            new_of = {id(old): new for old, new in replaced if new is not old}
            if self._recorder.gradients and not starts_step:
                new_of |= self._shares(call, args, kwargs, new_of)
            given = ((old, new_of.get(id(old), old)) for old in tensors_in([*args, *kwargs.values()]))
            call.given = [(old, new, self._flow.value_of(new)) for old, new in given]
            return with_parts((args, kwargs), lambda _, part: new_of.get(id(part), part)) if new_of else None

    def _shares(self, call: ModuleCall, args: Any, kwargs: Any, new_of: dict[int, Any]) -> dict[int, Any]:
        """The module gets an alias of each argument, whose gradient is the module's share alone."""
        assert self._recorder.gradients
        columns = {"step": self._step, "op": type(call.module).__name__, "node": call.path}
        aliases: dict[int, Any] = {}
        for at, (keys, part) in enumerate(parts_of(arguments_of(call.module, args, kwargs))):
            if torch.is_tensor(part) and id(part) not in aliases:
                name = name_at(call.name, (GRAD_INPUT, *keys) if at else (GRAD_INPUT,))
                given = new_of.get(id(part), part)
                aliases[id(part)] = self._flow.aliased(
                    given, self._recorder.gradients.of_argument(name, columns, given)
                )
        return aliases

    def _steps_within(self, call: ModuleCall) -> OpenedSteps:
        row = partial(self._row, call=call, op=type(call.module).__name__)
        return OpenedSteps(call.name, self._recorder, self._flow, row, partial(self._record, call=call))

    def _root_inputs(self, call: ModuleCall, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
        parts = enumerate(parts_of(arguments_of(call.module, args, kwargs)))
        return [
            (part, self._record(name_at("input", keys), part, "input", call, at))
            for at, (keys, part) in parts
        ]

    def _input(self, call: ModuleCall, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
        """A fault in the code between two modules shows in these rows, and not in the module that follows."""
        if len(self._calls.open) < 2 or not (self._state or self._recorder.replay):
            return []
        replaced = []
        for at, (keys, part) in enumerate(parts_of(arguments_of(call.module, args, kwargs))):
            if not torch.is_tensor(part):
                continue
            name = name_at(call.name, ("input", *keys) if at else ("input",))
            current = self._flow.current(part)
            is_new = self._state and not (self._flow.is_recorded(current) or self._flow.is_constant(current))
            if is_new or self._recorder.expects(name):
                current = self._record(name, current, "argument", self._calls.open[-2])
                self._flow.substitute(part, current)
            replaced.append((part, current))
        return replaced

    def _note_dtensor(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if self._calls.open and self._calls.open[-1].module is module and is_dtensor(output):
            self._calls.open[-1].dtensor = output

    def _leave(self, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        calls = self._calls.open
        if self._passes_over() or not calls or calls[-1].module is not module:
            return None
        try:
            with self._lock, torch._C.DisableTorchFunction():
                if opener := calls[-1].opener:
                    opener.close()
                self._keep_fast_path(module, args, kwargs, output)
                returned = self._returned(calls[-1], args, kwargs, output)
                if self._graph:
                    self._graph.returned(module, returned, calls[-1].precision)
                    if len(calls) == 1:
                        self._graph.settle(returned)
                return returned
        finally:
            calls.pop()
            if not calls:
                self._calls.function_hook.close()
                with self._lock:
                    self._flow.settle()

    def _keep_fast_path(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Under a function hook, `TransformerEncoder` leaves the path on which it gives zeros for padding."""
        if self._state or self._recorder.replay or not isinstance(module, torch.nn.TransformerEncoder):
            return
        is_padded = arguments_of(module, args, kwargs).get("src_key_padding_mask") is not None
        if is_padded and not module.training and torch.is_tensor(output) and not output.requires_grad:
            self._is_untouched = True
            try:
                output.copy_(module.forward(*args, **kwargs))
            finally:
                self._is_untouched = False

    def _returned(self, call: ModuleCall, args: Any, kwargs: Any, output: Any) -> Any:
        is_root = call.module is self._model
        n_parts = 0
        base = numbered(ROOT, self._call_counts) if is_root else call.name
        changed = [(old, new) for old, new, value in call.given if self._flow.value_of(new) is not value]

        def recorded(keys: Path, part: Any) -> Any:
            nonlocal n_parts
            n_parts += 1
            if self._cache and (cached := legacy_cache_name(keys)):
                return self._record(cached, part, "cache", call) if is_root else part
            name = base if keys == (0,) and isinstance(output, list | tuple) else name_at(base, keys)
            if not keys and call.dtensor is not None and call.dtensor.shape != part.shape:
                self._record(name, call.dtensor, "output", call, 0)
                return part
            in_place = any(part is new for _, new in changed)
            return self._record(name, part, "output", call, n_parts - 1, in_place=in_place)

        replayed = with_parts(output, recorded)
        for old, new in changed:  # The module changed its argument, and the caller may rely on that.
            if old is not new:
                self._flow.overwrite(old, new)
        if is_root and self._cache and output is not None:
            caches = (cache_tensors(value) for _, value in parts_of((output, args, kwargs)))
            for name, tensor in next(filter(None, caches), ()):
                self._record(name, tensor, "cache", call)
        return replayed

    def _function_entered(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self._state is None or self._passes_over() or not self._calls.open:
            return args, kwargs
        if may_write(function, kwargs):
            self._state.before_write(tensors_in([*args, *kwargs.values()]))
            args = (*args[:1], *map(self._flow.current, args[1:]))
        else:
            args = tuple(map(self._flow.current, args))
        opener = self._calls.open[-1].opener
        assert opener is not None
        with self._lock:
            return opener.before(function_name(function).strip("_"), args, kwargs)

    def _function_called(
        self, function: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        if self._passes_over() or not self._calls.open:
            return result
        with self._lock:
            written = self._flow.called(function, args, kwargs, result)
            call = self._calls.open[-1]
            op = function.strip("_")
            if written and written[0].is_floating_point():
                self._note_arithmetic(call, op, written[0])
            if call.opener and (opened := call.opener.after(op, args, kwargs, result)) is not None:
                return opened
            if not (self._ops and written) or _COPYING.fullmatch(op) or _is_one_function(call.module):
                return result
            in_place = changes_in_place(function, kwargs)
            base = name_at("forward" if call.module is self._model else call.name, (op,))

            def recorded(keys: Path, part: Any) -> Any:
                if not any(part is tensor for tensor in written) or not part.is_floating_point():
                    return part
                return self._record(base, part, "output", call, op=op, in_place=in_place)

            return with_parts(result, recorded)

    def _note_arithmetic(self, call: ModuleCall, op: str, result: Any) -> None:
        call.precision = max(call.precision, precision_of_call(op, result))
        may_overflow = self._state and result.dtype == torch.float16 and type(result) is torch.Tensor
        if may_overflow and not call.overflow and result.layout == torch.strided and result.isposinf().any():
            call.overflow = op

    def _row(self, name: str, value: Any, kind: str, call: ModuleCall, **columns: Any) -> Row | None:
        row = self._recorder.record(
            numbered(name, self._name_counts),
            value,
            step=self._step,
            kind=kind,
            node=call.path,
            **columns,
        )
        self._recorded = True
        if row and row.dtype.inexact and call.precision.epsilon > row.dtype.epsilon:
            row.columns["precision"] = call.precision.name
        if row and self._state and torch.is_tensor(value):
            row.facts = {OVERFLOW: call.overflow, RANDOM_STREAM: _random_stream(value.device)}
            if call.opener:
                row.facts[UNDEFINED_ROWS] = call.opener.blind_rows(value)
        return row

    def _record(
        self,
        name: str,
        value: Any,
        role: str,
        call: ModuleCall,
        slot: int | None = None,
        *,
        op: str | None = None,
        in_place: bool = False,
    ) -> Any:
        """Return what the run goes on with. With `in_place`, others hold `value` and must see it too."""
        self._seen.add(role)
        if not self._is_chosen(name, call.path, call.module):
            return value
        if not is_tensor(value):
            if not (is_cache := cache_tensors(value) is not None) or not self._cache:
                self._cache_left_out |= is_cache
                self._left_out[f"{name} ({type(value).__name__})"] = None
            return value
        kind = {"cache": "buffer", "argument": "input"}.get(role, role)
        row = self._row(name, value, kind, call, op=op or type(call.module).__name__, slot=slot)
        if row and role == "grad":
            self._place_gradient(row)
        if row is None or role == "grad":
            return value
        if not torch.is_tensor(value):
            row.columns["inputs"] = [] if role == "input" else None
            return value
        if role == "cache":
            self._flow.observed(row, value)
            return value
        replacement = self._recorder.replayed(row, value)
        if in_place and replacement is not value and self._flow.is_writable(value):
            value.data.copy_(replacement)
            replacement = value
        self._flow.recorded(row, value, replacement, is_source=role == "input")
        if gradients := self._recorder.gradients:
            return self._flow.aliased(replacement, gradients.of_step(row, value, replacement))
        return replacement

    def _is_chosen(self, name: str, path: str, module: Any) -> bool:
        included = self._include.matches(name, path, module) or not self._include.given
        return not self._exclude.matches(name, path, module) and included

    def _passes_over(self) -> bool:
        """Gradient checkpointing runs modules again during backward; those are not further calls."""
        is_backward = torch._C._current_graph_task_id() != -1
        return bool(self._is_untouched or is_backward or self._recorder.is_in_child())


def _random_stream(device: Any) -> int:
    """Return a number that changes whenever the device's generator is drawn from."""
    is_cpu = device.type in ("cpu", "meta")
    state = torch.get_rng_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)
    return xxh3_64_intdigest(state.numpy().data)


def _is_one_function(module: Any) -> bool:
    """The output of a module such as `Linear` is recorded already."""
    home = type(module).forward.__module__ or ""
    return home.startswith("torch.nn.") and not module._modules
