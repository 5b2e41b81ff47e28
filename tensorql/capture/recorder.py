"""A runtime hands each step of a run to a recorder, and goes on with the value that it gets back."""

from __future__ import annotations

import json
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import field
from itertools import takewhile
from numbers import Integral
from traceback import walk_stack
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from tensorql.capture.distributed import whole
from tensorql.capture.names import Path, name_at, numbered, with_parts
from tensorql.capture.replay import Replay
from tensorql.core.boxes import Shape
from tensorql.core.catalog import COORDINATES, MAX_TENSORS, Catalog
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.live import is_tensor, tensor_of
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.trace.precision import precision_named

KINDS = ("param", "buffer", "input", "output", "grad", "constant")
OVERFLOW = "overflow"
"""This fact names a function that overflowed within a step."""
RANDOM_STREAM = "random stream"
"""This fact changes whenever random numbers are drawn."""
SETTINGS = "settings"
"""This fact holds texts, by what they tell of, such as the scale of attention."""
UNDEFINED_ROWS = "undefined rows"
"""This fact flags the rows of a step that a mask makes meaningless, as it does those of padding."""
WEIGHTS = "weights"
"""This fact names the weights that a step computes with."""
NOISE = "noise"
"""This fact is arithmetic that a step may use. It excuses noise, and no smooth error."""
GRADIENT = "gradient"
"""This fact is a `Gradient`."""
MASKED_SHARE = "the share that the mask hides"
T = TypeVar("T")


@dataclass(eq=False)
class Row:
    """A row is a recorded tensor. Until the run ends, a runtime may correct its columns and its place."""

    name: str
    dtype: DType
    shape: Shape
    columns: dict[str, Any]
    place: tuple[float, ...]
    """Execution order follows `place`. It starts as the number of rows that were recorded before."""
    facts: dict[str, Any] = field(default_factory=dict)
    """`facts` holds what else the runtime saw, for `locate` to explain an error with. It is not stored."""
    is_withdrawn: bool = False
    """`is_withdrawn` says that it turned out to be no step. Only the runs of `locate` have such rows."""


@dataclass(frozen=True)
class Gradient:
    """A `Gradient` is a row's place in the backward pass."""

    step: str | None
    """`step` is the step that it flows into, and None for a parameter's or a module's share."""
    above: tuple[str, ...]
    """`above` names the nearest gradients that flow into it."""


class GradientMarks(Protocol):
    """Both methods arrange for a gradient to be recorded, and return what the run goes on with."""

    def of_step(self, row: Row, value: Any, replacement: Any) -> Any: ...

    def of_argument(self, name: str, columns: Mapping[str, Any], value: Any) -> Any: ...


class Recorder(ABC):
    """A `Recorder` names and orders the steps of one run. Its subclass says where their values go."""

    def __init__(self, replay: Replay | None) -> None:
        self.replay = replay
        self.gradients: GradientMarks | None = None
        """`gradients` is set while the backward pass is to be recorded too."""
        self._lock = threading.RLock()
        self._begin()

    def _begin(self) -> None:
        self.rows: list[Row] = []
        self._keys: set[tuple[object, ...]] = set()
        self._taps: Counter[tuple[object, ...]] = Counter()
        self._traced: Any = None

    @abstractmethod
    def _keep(self, row: Row, tensor: Tensor) -> None:
        """Copy the values now."""

    def is_in_child(self) -> bool:
        """Tell whether this is a forked process, which must record nothing."""
        return False

    def expects(self, name: str) -> bool:
        """Tell whether the other side has this step, so that it is wanted even where it repeats another."""
        return self.replay is not None and name in self.replay.names

    def tap(self, name: str, value: T, **columns: Any) -> T:
        """Record each tensor in `value`, and return what the run should go on with."""
        if self.is_in_child():
            return value
        if "jax" in sys.modules:
            from tensorql.capture.jax_tap import TracedTaps, is_traced

            if is_traced(value):
                self._traced = self._traced or TracedTaps()
                return cast(T, self._traced.tap(value, lambda known: self.tap(name, known, **columns)))
        self._await_traced()
        with self._lock:
            coordinates = tuple(columns.get(key) for key in COORDINATES)
            base = numbered(_text("a tensor's name", name), self._taps, coordinates)

        def tapped(keys: Path, part: Any) -> Any:
            if keys and not is_tensor(part):
                return part
            first = keys == (0,) and isinstance(value, list | tuple)
            row = self.record(base if first else name_at(base, keys), part, **columns)
            replacement = self.replayed(row, part)
            return self.gradients.of_step(row, part, replacement) if row and self.gradients else replacement

        return with_parts(value, tapped)

    def record(self, name: str, value: Any, **given: Any) -> Row | None:
        """Record one tensor, with the options of `add`. Return None in a forked process."""
        if self.is_in_child():
            return None
        self._await_traced()
        columns = {key: _checked(key, item) for key, item in given.items() if item is not None}
        key = _text("a tensor's name", name), *(columns.get(key) for key in COORDINATES)
        _check_not_transformed(name, value)
        tensor = tensor_of(whole(value))
        columns["problem"] = tensor.problem if isinstance(tensor, Undecodable) else None
        with self._lock:
            if key in self._keys:
                hint = "give each its own name, or its own step"
                raise TensorQLError(f"a tensor named '{name}' was already added", hints=[hint])
            if len(self.rows) >= MAX_TENSORS:
                raise TensorQLError(f"a snapshot can hold at most {MAX_TENSORS:,} tensors")
            row = Row(name, tensor.dtype, tensor.shape, columns, (len(self.rows),))
            self._keep(row, tensor)
            self.rows.append(row)
            self._keys.add(key)
        return row

    def replayed(self, row: Row | None, value: T) -> T:
        """Return what the run goes on with, now that `value` has been recorded as `row`."""
        if row is None or self.replay is None:
            return value
        replacement = self.replay.replacement(row.name, row.columns, value)
        if replacement is None:
            return value
        row.columns["replayed"] = self.replay.mark
        return replacement

    def _await_traced(self) -> None:
        if self._traced:
            self._traced.wait()

    def _catalog(self) -> Catalog:
        rows = self.rows
        keys = sorted(set().union(*(row.columns for row in rows)))
        optional = {key: [row.columns.get(key) for row in rows] for key in keys}
        if "inputs" in optional:
            optional["inputs"] = [
                None if names is None else json.dumps(names) for names in optional["inputs"]
            ]
        seq = np.argsort(sorted(range(len(rows)), key=lambda at: rows[at].place))
        names = [row.name for row in rows]
        dtypes = [row.dtype for row in rows]
        return Catalog.build(names, dtypes, [row.shape for row in rows], seq=seq, **optional)


def attention_settings(hidden: float, scale: float) -> dict[str, object]:
    """Describe the mask and the scale in words that do not depend on how they were given."""
    return {MASKED_SHARE: f"{hidden:.2%}", "the scale": f"{scale:.5g}"}


def warn(message: str) -> None:
    """Warn at the user's `with` statement, however many context managers lie between."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe())
    )
    ours = takewhile(("tensorql", "contextlib").__contains__, packages)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def _check_not_transformed(name: str, value: Any) -> None:
    if is_torch_tensor(value) and sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(value):
        raise TensorQLError(
            f"cannot record '{name}' inside torch.vmap or a torch.func transform, which hide its values",
            hints=["call the model on the batch itself; for gradients, use backward() and grads=True"],
        )


def _checked(key: str, given: Any) -> Any:
    if key in ("step", "rank", "graph", "slot"):
        if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < 1 << 63:
            raise TensorQLError(f"{key} must be a whole number from 0 up, not {given!r}")
        return int(given)
    if key in ("op", "node"):
        return _text(key, given)
    if key == "precision":
        return precision_named(given).name
    if key == "inputs":
        names = given if isinstance(given, list | tuple | set) else [given]
        return [_text("each of inputs", name) for name in names]
    if key != "kind":
        raise TensorQLError(
            f"unknown option '{key}'",
            hints=["use step, rank, graph, kind, op, node, slot, inputs or precision"],
        )
    if given not in KINDS:
        raise TensorQLError(f"unknown kind {given!r}", hints=[f"use one of {', '.join(KINDS)}"])
    return given


def _text(what: str, given: object) -> Any:
    if not isinstance(given, str):
        raise TensorQLError(f"{what} must be text, not a {type(given).__name__}")
    return given
