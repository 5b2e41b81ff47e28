"""A compiled model runs here with only some of its modules compiled, each by itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from tensorql.capture.names import ROOT, Path, name_at, numbered, with_parts
from tensorql.capture.recorder import Recorder
from tensorql.names.layers import name_patterns
from tensorql.runtimes.runtime import Arguments, Runtime
from tensorql.runtimes.torch.compiled import Compiler, without_limit_of_compilations


def called_children(whole: Runtime, path: str) -> Iterator[str]:
    """A list of modules is never called itself, so its members stand in for it."""
    for name, child in whole.module(path).named_children():
        inner = name if path == ROOT else f"{path}.{name}"
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from called_children(whole, inner)
        elif whole.module(inner) is not None:
            yield inner


class PartsRuntime(Runtime):
    """The steps are what enters and leaves the `watched` modules. Those with a compiler run compiled.

    A watched module inside a compiled one runs uncompiled, so that only the code around it is compiled.
    """

    def __init__(self, whole: Runtime, watched: Sequence[str], compilers: Mapping[str, Compiler]) -> None:
        self._whole = whole
        self.result_name = whole.result_name
        self._recorder: Recorder | None = None
        self._counts: Counter[Any] = Counter()
        self._compiled_modules = [whole.module(path) for path in compilers]
        # The same module of each layer shares a function, so that dynamo reuses the graph where it can.
        patterns = dict(zip(compilers, name_patterns(compilers)))
        callers = {patterns[path]: compiler(_new_caller()) for path, compiler in compilers.items()}
        self._forwards = {
            path: self._watching(path, callers[patterns[path]] if path in compilers else None)
            for path in watched
        }

    def own_copy(self, arguments: Arguments) -> Arguments:
        return self._whole.own_copy(arguments)

    def call(self, arguments: Arguments) -> Any:
        for path, forward in self._forwards.items():
            vars(self._whole.module(path))["forward"] = forward
        with torch.compiler.set_stance("force_eager"), without_limit_of_compilations():
            return self._whole.call(arguments)

    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        self._recorder = recorder
        self._counts.clear()
        try:
            return self.call(arguments)
        finally:
            self._recorder = None

    def restore(self) -> None:
        self._whole.restore()

    def track_gradients(self) -> bool:
        return self._whole.track_gradients()

    def parameters(self) -> Mapping[str, Any]:
        return self._whole.parameters()

    def close(self) -> None:
        """What was compiled here must not count towards the limit of the user's own compilations."""
        for module in self._compiled_modules:
            if code := getattr(type(module).forward, "__code__", None):
                torch._dynamo.reset_code(code)

    def _watching(self, path: str, caller: Callable[..., Any] | None) -> Callable[..., Any]:
        original = self._whole.module(path).forward

        def compiled(*args: Any, **kwargs: Any) -> Any:
            assert caller
            with torch.compiler.set_stance("default"):
                return caller(original, *args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            name = numbered(f"{path}:part", self._counts)
            entering: list[str] = []
            args, kwargs = self._tapped(name_at(name, ("input",)), (args, kwargs), path, entering, None)
            result = (compiled if caller else original)(*args, **kwargs)
            return self._tapped(name, result, path, [], entering)

        return forward if caller else torch.compiler.disable(forward)

    def _tapped(self, name: str, value: Any, path: str, names: list[str], inputs: list[str] | None) -> Any:
        """Add the name of each step to `names`."""

        def tapped(keys: Path, part: Any) -> Any:
            if self._recorder is None or not torch.is_tensor(part):
                return part
            names.append(name_at(name, keys))
            op = type(self._whole.module(path)).__name__
            kind = "input" if inputs is None else "output"
            return self._recorder.tap(names[-1], part, node=path, op=op, kind=kind, inputs=inputs)

        return with_parts(value, tapped)


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _new_caller() -> Callable[..., Any]:
    """dynamo keeps its graphs on a function's code, so they go when this copy does."""
    return FunctionType(_call.__code__.replace(), _call.__globals__)
