"""`db.capture`: a torch model's activations, gradients and caches, recorded by hooks."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tensorql.capture.names import arguments_of, cache_tensors, legacy_cache_name, name_at, parts_of
from tensorql.capture.writer import Writer, warn
from tensorql.core.errors import TensorQLError, some_of
from tensorql.execution.session import Session
from tensorql.formats.live import is_tensor
from tensorql.formats.live_torch import is_module
from tensorql.views.patterns import Pattern

ROOT = "output"
_COMPILED = "_orig_mod"  # Where torch.compile keeps the module that it wraps.

Choice = str | type | Iterable[str | type] | None


@contextmanager
def capture(
    state: Session,
    model: Any,
    name: str,
    include: Choice = None,
    exclude: Choice = None,
    grads: bool = False,
    cache: bool = False,
    replace: bool = False,
    codec: str | None = None,
) -> Iterator[Writer]:
    """Record what `model` computes inside the block. Yields the writer, for anything else worth keeping."""
    if not is_module(model):
        hint = "for other frameworks, use db.writer"
        raise TensorQLError(f"capture needs a torch.nn.Module, not a {type(model).__name__}", hints=[hint])
    model = getattr(model, _COMPILED, model)
    chosen = _Filter("include", include), _Filter("exclude", exclude)
    source = f"a capture of {type(model).__name__}"
    with Writer(state, name, replace, codec, source=source) as writer, ExitStack() as hooks:
        recorder = _Recorder(writer, *chosen, cache)
        recorder.attach(model, grads, hooks)
        yield writer
        recorder.check_recorded()
    for message in recorder.warnings(grads):
        warn(message)


class _Filter:
    """Patterns for a tensor's name or its module's path, and module classes."""

    def __init__(self, option: str, given: Choice) -> None:
        self.option, self.given = option, given is not None
        items: list[Any]
        if given is None:
            items = []
        elif isinstance(given, str | type) or not isinstance(given, Iterable):
            items = [given]
        else:
            items = list(given)
        if not all(isinstance(item, str | type) for item in items):
            raise TensorQLError(f"{option} takes patterns such as 'layers.*.mlp', or module classes")
        self._items = [Pattern(item) if isinstance(item, str) else item for item in items]
        self._used: set[Pattern | type] = set()

    def matches(self, name: str, path: str, module: Any) -> bool:
        found = {item for item in self._items if _matches(item, (name, path), module)}
        self._used |= found
        return bool(found)

    def unused(self) -> list[str]:
        idle = (item for item in self._items if item not in self._used)
        return [item.text if isinstance(item, Pattern) else item.__name__ for item in idle]


def _matches(item: Pattern | type, texts: tuple[str, ...], module: Any) -> bool:
    if isinstance(item, type):
        return isinstance(module, item)
    return any(item.match(text) is not None for text in texts)


class _Recorder:
    def __init__(self, writer: Writer, include: _Filter, exclude: _Filter, cache: bool) -> None:
        self._writer, self._include, self._exclude, self._cache = writer, include, exclude, cache
        self._torch = sys.modules["torch"]
        self._forwards = self._depth = 0
        self._calls: Counter[str] = Counter()
        self._names: Counter[str] = Counter()
        self._seen: set[str] = set()
        self._left_out: dict[str, None] = {}
        self._unhooked: list[str] = []
        self._recorded = self._cache_left_out = False

    def attach(self, model: Any, grads: bool, hooks: ExitStack) -> None:
        torch = self._torch
        if isinstance(model, torch.jit.ScriptModule):
            raise TensorQLError("a TorchScript module cannot be hooked", hints=["capture the eager model"])
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            hooks.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled graph skips new hooks.
        hooks.enter_context(model.register_forward_pre_hook(self._enter_root, with_kwargs=True))
        for full_path, module in model.named_modules():
            path = ".".join(part for part in full_path.split(".") if part != _COMPILED) or ROOT
            if isinstance(module, torch.jit.ScriptModule):
                self._unhooked.append(path)
            elif module is not model and _COMPILED not in module._modules:
                hooks.enter_context(module.register_forward_hook(partial(self._returned, path)))
        hooks.enter_context(model.register_forward_hook(self._leave_root, with_kwargs=True, always_call=True))
        if not grads:
            return
        for full_name, parameter in model.named_parameters():
            name, owner = full_name.replace(f"{_COMPILED}.", ""), full_name.rpartition(".")[0]
            if torch.nn.parameter.is_lazy(parameter):
                self._unhooked.append(name)
            elif parameter.requires_grad:
                hook = partial(self._gradient, name, model.get_submodule(owner))
                hooks.enter_context(parameter.register_hook(hook))

    def check_recorded(self) -> None:
        if not self._recorded:
            reason = "include and exclude left nothing" if self._seen else "the model was not called"
            raise TensorQLError(f"nothing was captured: {reason}", hints=self._unmatched())

    def warnings(self, grads: bool) -> Iterator[str]:
        if self._left_out:
            advice = "; cache=True records key-value caches" if self._cache_left_out else ""
            yield f"left out, since they are not tensors: {some_of(list(self._left_out), 8)}{advice}"
        if self._unhooked:
            yield f"left out, since TorchScript and lazy parameters take no hooks: {some_of(self._unhooked)}"
        if grads and "grad" not in self._seen:
            yield "grads=True recorded nothing: call backward() inside the block"
        if self._cache and "cache" not in self._seen:
            yield "cache=True recorded nothing: the model returned no key-value cache"
        yield from self._unmatched()

    def _unmatched(self) -> list[str]:
        idle = ((chosen.option, chosen.unused()) for chosen in (self._include, self._exclude))
        return [f"{option} matched nothing with {some_of(items)}" for option, items in idle if items]

    def _enter_root(self, module: Any, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or self._recomputing():
            return
        if self._forwards:  # What ran before the first forward, such as an encoder, shares its step.
            self._calls.clear()
            self._names.clear()
        self._forwards += 1
        for slot, (keys, value) in enumerate(parts_of(arguments_of(module, args, kwargs))):
            self._record(name_at("input", keys), value, "input", ROOT, module, slot)

    def _leave_root(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._recomputing():
            return
        self._returned(ROOT, module, args, output, is_root=True)
        if self._cache and output is not None:
            caches = (cache_tensors(value) for _, value in parts_of((output, args, kwargs)))
            for name, tensor in next(filter(None, caches), ()):
                self._record(name, tensor, "cache", ROOT, module, None)

    def _returned(self, path: str, module: Any, args: Any, output: Any, is_root: bool = False) -> None:
        if self._recomputing():
            return
        base = _numbered(path, self._calls)
        for slot, (keys, value) in enumerate(parts_of(output)):
            if self._cache and (cached := legacy_cache_name(keys)):
                if is_root:
                    self._record(cached, value, "cache", path, module, None)
                continue
            first = keys == (0,) and isinstance(output, list | tuple)
            self._record(base if first else name_at(base, keys), value, "output", path, module, slot)

    def _gradient(self, parameter: str, owner: Any, gradient: Any) -> None:
        self._record(f"{parameter}:grad", gradient, "grad", parameter.rpartition(".")[0] or ROOT, owner, None)

    def _record(self, name: str, value: Any, role: str, path: str, module: Any, slot: int | None) -> None:
        self._seen.add(role)
        included = self._include.matches(name, path, module) or not self._include.given
        if self._exclude.matches(name, path, module) or not included:
            return
        if is_tensor(value):
            self._writer.add(
                _numbered(name, self._names),
                value,
                step=max(0, self._forwards - 1),
                kind="buffer" if role == "cache" else role,
                op=type(module).__name__,
                node=path,
                slot=slot,
            )
            self._recorded = True
        elif not (is_cache := cache_tensors(value) is not None) or not self._cache:
            self._cache_left_out |= is_cache
            self._left_out[f"{name} ({type(value).__name__})"] = None

    def _recomputing(self) -> bool:
        """Gradient checkpointing runs modules again during backward; those are not further calls."""
        return bool(self._torch._C._current_graph_task_id() != -1)


def _numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}@{counts[name] - 1}"
