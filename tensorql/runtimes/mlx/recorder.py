"""MLX has no hooks, so each module gets a subclass for one run, and a few functions are wrapped.

An MLX array is a handle, and assigning to `array[...]` changes it for all who hold it. Replay uses that.
"""

from __future__ import annotations

import copy
import inspect
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from tensorql.capture.names import ROOT, name_at, numbered, parts_of, with_parts
from tensorql.capture.recorder import SETTINGS, Recorder, attention_settings
from tensorql.core.records import dataclass
from tensorql.trace.parts import MASK_FILL
from tensorql.trace.precision import precision_named

_FUSED_PARAMETERS = ("q", "k", "v")
_ROLES = ("query", "key", "value")


@dataclass
class _Call:
    path: str
    name: str
    op: str
    steps: dict[str, Any] = field(default_factory=dict)
    """`steps` holds what was recorded within the call, so that its users can be traced to it."""
    has_ranked: bool = False


class MlxRecorder:
    def __init__(self, recorder: Recorder, model: Any) -> None:
        self._recorder = recorder
        self._model = model
        self._calls = [_Call(ROOT, ROOT, type(model).__name__)]
        self._call_counts: Counter[Any] = Counter()
        self._name_counts: Counter[Any] = Counter()
        self._n_forwards = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            if _compiles():  # A compiled function hides its values.
                stack.callback(mx.enable_compile)
                mx.disable_compile()
            modules = {id(module): (path or ROOT, module) for path, module in self._model.named_modules()}
            for path, module in modules.values():
                if callable(module):
                    stack.callback(object.__setattr__, module, "__class__", type(module))
                    object.__setattr__(module, "__class__", self._subclass(path, module))
            for owner, name, wrapper in (
                (mx.fast, "scaled_dot_product_attention", self._attention),
                (mx, "argpartition", self._ranking),
                (mx, "argsort", self._ranking),
                (mx, "take_along_axis", self._taking),
            ):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, partial(wrapper, getattr(owner, name)))
            yield

    def _subclass(self, path: str, module: Any) -> type:
        kind = type(module)
        prefix = "" if path == ROOT else f"{path}."
        weights = [prefix + name for name, _ in tree_flatten(module.parameters())]
        facts = {"weights": weights, "precision": _precision_of(module)}

        def __call__(own: Any, *args: Any, **kwargs: Any) -> Any:
            return self._called(path, partial(kind.__call__, own), facts, kind.__name__, args, kwargs)

        return type(kind.__name__, (kind,), {"__call__": __call__})

    def _called(
        self, path: str, function: Callable[..., Any], facts: dict[str, Any], op: str, args: Any, kwargs: Any
    ) -> Any:
        if path == ROOT:
            self._call_counts.clear()
            self._name_counts.clear()
            self._n_forwards += 1
        call = _Call(path, numbered(path, self._call_counts), op)
        names = [*inspect.signature(function).parameters]
        given = {names[at] if at < len(names) else at: value for at, value in enumerate(args)} | kwargs
        for at, (keys, array) in enumerate(_arrays_in(given)):
            name = name_at(call.name, ("input", *keys) if at else ("input",))
            if path == ROOT:
                self._record(name_at("input", keys), array, kind="input")
            elif not self._is_recorded(array) or self._recorder.expects(name):
                self._record(name, array, kind="input")
        self._calls.append(call)
        try:
            # A module may return an array that it keeps, which replay must not change.
            result = function(*args, **kwargs)
            result = with_parts(
                result, lambda keys, part: copy.copy(part) if isinstance(part, mx.array) else part
            )
            for slot, (keys, array) in enumerate(_arrays_in(result)):
                name = call.name if keys == (0,) else name_at(call.name, keys)
                self._record(name, array, self._calls[-2], slot=slot, **facts)
            return result
        finally:
            self._calls.pop()

    def _attention(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._calls[-1]
        entering = [*args, *(kwargs.pop(name) for name in _FUSED_PARAMETERS[len(args) :])]
        query = entering[0]
        for at, role in enumerate(_ROLES):
            repeats = query.shape[1] // entering[at].shape[1]
            form = mx.repeat(entering[at], repeats, 1) if repeats > 1 else copy.copy(entering[at])
            self._record(name_at(call.name, (role,)), form, kind="input")
            entering[at] = mx.contiguous(form[:, ::repeats]) if repeats > 1 else form
        result = function(*entering, **kwargs)
        self._record(name_at(call.name, ("attention",)), result)
        hidden = _hidden_share(kwargs.get("mask"), query.shape[-2], entering[1].shape[-2])
        self._recorder.rows[-1].facts[SETTINGS] = attention_settings(hidden, kwargs["scale"])
        return result

    def _ranking(self, function: Callable[..., Any], scores: Any, *args: Any, **kwargs: Any) -> Any:
        self._calls[-1].has_ranked |= mx.issubdtype(scores.dtype, mx.floating)
        return function(scores, *args, **kwargs)

    def _taking(self, function: Callable[..., Any], a: Any, indices: Any, axis: int | None = None) -> Any:
        """MLX has no top-k of indices, so a choice is a slice of a ranking, and shows where it is used.

        Its order means nothing, and is recorded as torch gives it.
        """
        call = self._calls[-1]
        if call.has_ranked:
            call.has_ranked = False
            order = mx.argsort(-function(a, indices, axis), axis)
            call.has_ranked = False
            ordered = function(indices, order, axis).astype(mx.int32)
            if self._record(name_at(call.name, ("choice",)), ordered):
                indices[...] = ordered.astype(indices.dtype)
        return function(a, indices, axis)

    def _record(self, name: str, array: Any, scope: _Call | None = None, **columns: Any) -> bool:
        """Tell whether replay has changed the array."""
        call = self._calls[-1]
        name = numbered(name, self._name_counts)
        row = self._recorder.record(
            name,
            array,
            **{"kind": "output", "inputs": self._sources(array)} | columns,
            step=max(0, self._n_forwards - 1),
            node=call.path,
            op=call.op,
        )
        taken = self._recorder.replayed(row, array)
        if taken is not array:
            array[...] = taken
            mx.eval(array)
        (scope or call).steps[name] = copy.copy(array)
        return taken is not array

    def _sources(self, array: Any) -> list[str]:
        """Name the steps that feed an array. Each is evaluated, and so a leaf of the array's lazy graph."""
        return self._graph(array)[0]

    def _is_recorded(self, array: Any) -> bool:
        sources, n_operations = self._graph(array)
        return bool(sources) and not n_operations

    def _graph(self, array: Any) -> tuple[list[str], int]:
        """Return the steps in an array's lazy graph, and how many operations it has."""
        steps = {name: value for call in self._calls for name, value in call.steps.items()}
        labelled = {f"step_{at}": value for at, value in enumerate(steps.values())}
        text = io.StringIO()
        # With one more operation, even an array that is a step itself has an edge.
        mx.export_to_dot(text, mx.stop_gradient(array), **labelled)
        used = dict.fromkeys(re.findall(r'"step_([0-9]+)" ->', text.getvalue()))
        names = list(steps)
        return [names[int(at)] for at in used], text.getvalue().count("[label") - 1


def _precision_of(module: Any) -> str | None:
    """A rotary angle of thousands of radians is no finer in float32 than a value is in float16."""
    if re.search("rope|rotary", type(module).__name__, re.IGNORECASE):
        return "float16"
    arrays = (value for value in module.values() if isinstance(value, mx.array))
    types = (
        str(array.dtype).rpartition(".")[2] for array in arrays if mx.issubdtype(array.dtype, mx.floating)
    )
    return max(types, key=precision_named, default=None)


def _arrays_in(value: Any) -> list[tuple[tuple[object, ...], Any]]:
    return [(keys, part) for keys, part in parts_of(value) if isinstance(part, mx.array)]


def _hidden_share(mask: Any, n_queries: int, n_keys: int) -> float:
    if mask is None:
        return 0.0
    if isinstance(mask, str):
        mask = mx.tri(n_queries, n_keys, n_keys - n_queries, mx.bool_)
    is_seen = mask if mask.dtype == mx.bool_ else mask > MASK_FILL
    return 1 - int(is_seen.sum()) / int(is_seen.size)


def _compiles() -> bool:
    """MLX does not say whether compilation is on. If it is, a compiled function's body runs only once."""
    calls = count()
    probe = mx.compile(lambda x: x + next(calls))
    probe(probe(mx.array(0)))
    return next(calls) == 1
