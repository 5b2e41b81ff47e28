"""A JAX function is traced here, and its equations are then run one at a time."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorql.capture.names import ROOT, name_at, numbered
from tensorql.capture.recorder import Recorder
from tensorql.core.errors import TensorQLError, require
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.runtime import positional_names

jax = require("jax", "jax", "running a JAX function")
extend = require("jax.extend", "jax", "running a JAX function")

_CALLS = frozenset({"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2"})
_WEIGHT_MOVES = frozenset(
    {"transpose", "reshape", "convert_element_type", "squeeze", "slice", "broadcast_in_dim", "device_put"}
)


class _Operand(NamedTuple):
    array: Any
    sources: tuple[str, ...] = ()
    """The nearest rows that hold it, or feed it."""


class _Scope(NamedTuple):
    path: tuple[str, ...] = ()
    line: str | None = None
    """Of the user's call, for equations inside a library's function."""


def as_jax(arguments: Any) -> Any:
    """With each torch tensor and numpy array in it as a JAX array."""

    def converted(leaf: Any) -> Any:
        return jax.numpy.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(converted, _traceable(arguments))


def _traceable(arguments: Any) -> Any:
    """Tracing on numpy arrays does not start JAX, which would take most of a GPU's memory."""
    return jax.tree.map(lambda leaf: as_numpy(leaf) if is_torch_tensor(leaf) else leaf, arguments)


class JaxProgram:
    """A function's equations for these arguments. Those that are not arrays stay Python values."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TensorQLError(f"give a JAX function, not a {type(function).__name__}")
        leaves, structure = jax.tree.flatten_with_path(_traceable((tuple(args), dict(kwargs))))
        traced = {at: leaf for at, (_, leaf) in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

        def flat(*arrays: Any) -> Any:
            given = dict(zip(traced, arrays))
            args, kwargs = structure.unflatten(given.get(at, leaf) for at, (_, leaf) in enumerate(leaves))
            return function(*args, **kwargs)

        self.jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*traced.values())
        names = dict(enumerate(positional_names(function)))
        paths = (_keys(leaves[at][0])[1:] for at in traced)
        labels = (name_at("input", (names.get(first, first), *rest)) for first, *rest in paths)
        self._arguments = list(zip(labels, traced.values()))
        results, self._structure = jax.tree.flatten_with_path(shapes)
        keys = (_keys(path) for path, _ in results)
        self._results = [ROOT if path == (0,) else name_at(ROOT, path) for path in keys]

    def with_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JaxProgram:
        """Return the same equations for other arrays of the same shapes."""
        leaves = jax.tree.leaves(as_jax((tuple(args), dict(kwargs))))
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        program = copy.copy(self)
        program._arguments = [(name, array) for (name, _), array in zip(self._arguments, arrays)]
        return program

    def constants(self) -> Iterator[Any]:
        """Yield the arrays that the function has closed over, such as its weights."""
        pending = [self.jaxpr]
        while pending:
            closed = pending.pop()
            yield from filter(_is_array, getattr(closed, "consts", ()))
            for equation in getattr(closed, "jaxpr", closed).eqns:
                pending += [value for value in equation.params.values() if hasattr(value, "consts")]

    def record(self, recorder: Recorder, *, weights: bool = True) -> Any:
        """Give what the function returns. Without `weights`, equations that only move one get no row."""
        run = _Interpreter(recorder, weights)
        arguments = as_jax(self._arguments)
        operands = [run.recorded(name, _Operand(array), kind="input") for name, array in arguments]
        results = zip(self._results, run.evaluate(self.jaxpr, operands, _Scope()))
        return self._structure.unflatten([run.recorded(*result, kind="output").array for result in results])


class _Interpreter:
    def __init__(self, recorder: Recorder, weights: bool) -> None:
        self._recorder = recorder
        self._weights = weights
        self._counts: Counter[Any] = Counter()

    def recorded(self, name: str, value: _Operand, **columns: Any) -> _Operand:
        if not _is_array(value.array):
            return value
        name = numbered(name, self._counts)
        array = np.asarray(value.array)
        row = self._recorder.record(name, array, inputs=list(value.sources), **columns)
        replayed = self._recorder.replayed(row, array)
        return _Operand(value.array if replayed is array else jax.numpy.asarray(replayed), (name,))

    def evaluate(self, closed: Any, operands: Sequence[_Operand], scope: _Scope) -> list[_Operand]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Operand, constants), *operands]))
        uses = Counter(_variables([*jaxpr.outvars, *(atom for step in jaxpr.eqns for atom in step.invars)]))

        def read(atoms: Sequence[Any]) -> list[_Operand]:
            return [_Operand(a.val) if isinstance(a, extend.core.Literal) else values[a] for a in atoms]

        for equation in jaxpr.eqns:
            path = (*scope.path, *filter(None, [str(equation.source_info.name_stack)]))
            inner = _Scope(path, _line_of(equation) or scope.line)
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars), inner)))
            uses.subtract(_variables(equation.invars))
            for variable in _variables([*equation.invars, *equation.outvars]):
                if not uses[variable]:
                    values.pop(variable, None)
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[_Operand], scope: _Scope) -> list[_Operand]:
        primitive = equation.primitive
        params = equation.params
        op = primitive.name
        if op in _CALLS:
            path = (*scope.path, params["name"]) if op == "jit" else scope.path
            body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
            return self.evaluate(body, operands, scope._replace(path=path))
        if op == "cond":
            return self.evaluate(params["branches"][int(operands[0].array)], operands[1:], scope)
        if op == "while":
            return self._while(params, operands, scope)
        if op == "scan" and params["length"]:
            return self._scan(equation, operands, scope)
        with equation.ctx.manager:
            bound = primitive.bind(*(item.array for item in operands), **primitive.get_bind_params(params))
        arrays = bound if primitive.multiple_results else [bound]
        sources = _sources(operands)
        if not (self._weights or sources or op not in _WEIGHT_MOVES):
            return [_Operand(array) for array in arrays]
        name = "/".join((*scope.path, op))
        columns = {"kind": "output", "op": op, "node": scope.line, "precision": _precision_of(equation)}
        return [
            self.recorded(name_at(name, (slot,) if slot else ()), _Operand(array, sources), **columns)
            for slot, array in enumerate(arrays)
        ]

    def _while(self, params: Any, operands: list[_Operand], scope: _Scope) -> list[_Operand]:
        of_test, of_body, carry = _split(operands, params["cond_nconsts"], params["body_nconsts"])
        while True:
            goes_on = self.evaluate(params["cond_jaxpr"], [*of_test, *carry], scope)[0].array
            if not np.any(goes_on):
                return carry
            results = self.evaluate(params["body_jaxpr"], [*of_body, *carry], scope)
            # Under `vmap` each member of the batch stops in its own turn.
            carry = results if np.all(goes_on) else [_where(goes_on, *pair) for pair in zip(results, carry)]

    def _scan(self, equation: Any, operands: list[_Operand], scope: _Scope) -> list[_Operand]:
        constants, carry, stacks = _split(operands, *_scan_counts(equation))
        params = equation.params
        turns = []
        direction = -1 if params["reverse"] else 1
        for turn in range(params["length"])[::direction]:
            slices = [_Operand(stack.array[turn], stack.sources) for stack in stacks]
            results = self.evaluate(params["jaxpr"], [*constants, *carry, *slices], scope)
            carry = results[: len(carry)]
            turns.append(results[len(carry) :])
        columns = zip(*turns[::direction])
        stacked = (
            _Operand(jax.numpy.stack([item.array for item in parts]), _sources(parts)) for parts in columns
        )
        return [*carry, *stacked]


def _is_array(value: Any) -> bool:
    """A random key, a token and a mutable reference are none."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0 and not isinstance(value, jax.Ref)


def _precision_of(equation: Any) -> str | None:
    """Unless told otherwise, a GPU takes products of float32 in TF32, and a TPU in bfloat16."""
    if "precision" not in equation.params or "HIGHEST" in str(equation.params["precision"]):
        return None
    return {"gpu": "tf32", "tpu": "bfloat16"}.get(jax.default_backend())


def _where(flags: Any, chosen: _Operand, other: _Operand) -> _Operand:
    leading = flags.reshape(*flags.shape, *[1] * (np.ndim(chosen.array) - flags.ndim))
    return _Operand(jax.numpy.where(leading, chosen.array, other.array), _sources([chosen, other]))


def _scan_counts(equation: Any) -> tuple[int, int]:
    """Count a scan's constants and its carry. The parameters that say so differ between releases.

    What is scanned over, or stacked, has one more axis outside the body than inside.
    """
    body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])

    def n_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner)
        return sum(getattr(ours.aval, "ndim", 0) == getattr(its.aval, "ndim", 0) for ours, its in pairs)

    n_carry = n_unstacked(equation.outvars, body.outvars)
    return n_unstacked(equation.invars, body.invars) - n_carry, n_carry


def _split(items: list[_Operand], first: int, second: int) -> tuple[list[_Operand], ...]:
    return items[:first], items[first : first + second], items[first + second :]


def _sources(operands: Sequence[_Operand]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for operand in operands for name in operand.sources))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, extend.core.Literal)]


def _line_of(equation: Any) -> str | None:
    """Such as `model.py:12:8 (attention)`."""
    line = extend.source_info_util.summarize(equation.source_info)
    return None if line.startswith(__file__) else os.path.basename(line) or None


def _keys(path: Sequence[Any]) -> tuple[Any, ...]:
    fields = ("key", "idx", "name")
    return tuple(next(getattr(key, field) for field in fields if hasattr(key, field)) for key in path)
