"""A graph of a torch model's run has a node for each value that a function computes."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorql.capture.recorder import Row

_LEAVE_TORCH = frozenset(
    {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__float__", "__int__"}
)
_ENTER_TORCH = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_ASSIGNING = re.compile(r"__(i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|setitem)__|.*[^_]_")
_TAKE_TYPE_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_DESCRIBING = frozenset(
    {torch.Tensor.size, torch.Tensor.dim}
    | {getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
)
"""These read no values, and a model calls them all the time."""


class FunctionHook(TorchFunctionMode):  # type: ignore[misc]
    """This passes each torch function's arguments through `before`, and its result through `after`."""

    def __init__(self, before: Callable[..., tuple[Any, Any]], after: Callable[..., Any]) -> None:
        super().__init__()
        self._before = before
        self._after = after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            args, kwargs = self._before(func, args, kwargs or {})
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._after(function_name(func), args, kwargs, result)


def function_name(function: Any) -> str:
    return getattr(function, "__name__", "function")


@dataclass(eq=False, slots=True)
class StorageValue:
    """A `StorageValue` is what a storage holds between two writes. Views of one storage share it."""

    parents: Sequence[StorageValue]
    place: tuple[float, ...] | None
    """`place` is where it belongs among the rows, or None once that can no longer change."""
    row: Row | None = None
    view: object = None
    """`view` is the view that was recorded."""
    above: frozenset[str] = frozenset()
    """`above` names the nearest recorded ancestors, once `Dataflow.settle` has run."""
    used: bool = False
    stale: bool = False
    """Replay put another tensor in the place of a `stale` one, so whatever still uses it escapes that."""


class Dataflow:
    def __init__(self, n_rows: Callable[[], int], constants: Iterable[Any]) -> None:
        self._n_rows = n_rows
        self._values = WeakIdKeyDictionary()
        self._slices = WeakIdKeyDictionary()
        """A recorded part of a storage has its own value, for as long as the storage's stays the same."""
        self._substitutes = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()
        for tensor in constants:
            self._constants[storage_of(tensor)] = None
        self._unsettled: list[StorageValue] = []
        self._escaped = StorageValue((), None)
        """This stands for all that has left torch. A tensor of unknown source may come from it."""

    def value_of(self, tensor: Any) -> StorageValue | None:
        whole: StorageValue | None = self._values.get(storage_of(tensor))
        own, of_whole = self._slices.get(tensor, (whole, whole))
        return own if of_whole is whole else whole

    def substitute(self, tensor: Any, replacement: Any) -> None:
        """Have `replacement` stand in for an argument that its caller goes on using, such as a residual."""
        if replacement is not tensor:
            self._substitutes[tensor] = replacement, self.value_of(tensor)

    def current(self, argument: Any) -> Any:
        """Return what stands in for a tensor, unless that has been written to since."""
        if not isinstance(argument, torch.Tensor) or argument not in self._substitutes:
            return argument
        replacement, value = self._substitutes[argument]
        return replacement if self.value_of(argument) is value else argument

    def is_constant(self, tensor: Any) -> bool:
        """A buffer that this run has written to, such as a cache, is no constant."""
        return storage_of(tensor) in self._constants and self.value_of(tensor) is None

    def is_recorded(self, tensor: Any) -> bool:
        """Only a module's input or output counts, since the other side may lack a function's row."""
        value = self.value_of(tensor)
        if value is None or value.row is None or value.view != _view(tensor):
            return False
        return "slot" in value.row.columns or value.row.columns["kind"] == "input"

    def called(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Any]:
        """Note a function's call, and give the tensors that it wrote."""
        results = list(tensors_in([result]))
        if name not in _LEAVE_TORCH and name != "__setitem__" and not results:
            return []
        arguments = list(tensors_in(args[:1] if name in _TAKE_TYPE_ONLY else [*args, *kwargs.values()]))
        if name in _LEAVE_TORCH:
            self._escaped = self._new([self._escaped, *self._read(arguments)])
            return []
        if changes_in_place(name, kwargs):
            written = results or arguments[:1]
        else:
            shared = {id(storage_of(tensor)) for tensor in arguments}
            written = [tensor for tensor in results if id(storage_of(tensor)) not in shared]
            if not written and arguments[0] in self._slices:
                for view in results:
                    self._slices[view] = self._slices[arguments[0]]
        if written:
            parents = self._read(arguments) or ([self._escaped] if name in _ENTER_TORCH else [])
            for tensor in written:
                self._values[storage_of(tensor)] = self._new(parents)
        return written

    def recorded(self, row: Row, tensor: Any, replacement: Any, *, is_source: bool = False) -> None:
        """`tensor` was recorded as `row`, and the run goes on with `replacement`, which may be `tensor`."""
        value = self.value_of(tensor)
        whole = _fills_storage(tensor) and storage_of(tensor) not in self._constants
        if value is not None and value.row is None and value.place is not None and whole and not is_source:
            row.place = value.place
            if value.used:
                row.columns.pop("replayed", None)
        else:
            value = self._new([] if is_source else self._sources([tensor]))
        value.row = row
        value.view = _view(tensor)
        if whole:
            self._values[storage_of(tensor)] = value
        else:
            self._slices[tensor] = value, self._values.get(storage_of(tensor))
        if replacement is not tensor:
            value.stale = True
            self._values[storage_of(replacement)] = StorageValue((), None, row, _view(replacement))

    def entered(self, row: Row, tensor: Any, replacement: Any) -> Any:
        """`tensor` was recorded as `row` on its way into one function. Return what that function takes.

        Whatever else uses the tensor is not fed by this row.
        """
        value = self._new(self._read([tensor]))
        value.row = row
        alias = replacement.view_as(replacement)
        self._slices[alias] = value, self._values.get(storage_of(alias))
        return alias

    def aliased(self, tensor: Any, alias: Any) -> Any:
        """Return `alias`, which is `tensor` under another name."""
        if alias is not tensor and tensor in self._slices:
            self._slices[alias] = self._slices[tensor]
        return alias

    def forget(self, rows: Collection[Row]) -> None:
        for value in self._unsettled:
            if value.row in rows:
                value.row = None

    def observed(self, row: Row, tensor: Any) -> None:
        """`tensor` was recorded as `row` after the forward pass, so it feeds nothing in this one."""
        self._new(self._sources([tensor])).row = row

    def is_writable(self, tensor: Any) -> bool:
        """Tell whether this run has just computed it, and no two of its elements share memory."""
        value = self.value_of(tensor)
        repeats = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))
        return value is not None and value.row is None and value.place is not None and not repeats

    def overwrite(self, tensor: Any, source: Any) -> None:
        if storage_of(tensor) is storage_of(source):
            return
        # Autograd must see the write only if the module has really made one.
        is_untouched = tensor.requires_grad and not source._version
        (tensor.data if is_untouched else tensor).copy_(source)
        self._values[storage_of(tensor)] = self.value_of(source)

    def settle(self) -> None:
        """Give the new rows their `inputs`. It comes last, since a value may be recorded after its use."""
        for value in self._unsettled:
            names = [frozenset([parent.row.name]) if parent.row else parent.above for parent in value.parents]
            value.above = names[0] if len(names) == 1 else frozenset().union(*names)
            value.parents = ()
            value.place = None
            if value.row:
                value.row.columns["inputs"] = sorted(value.above)
        self._unsettled.clear()

    def _new(self, parents: Sequence[StorageValue]) -> StorageValue:
        value = StorageValue(parents, (self._n_rows() - 0.5, len(self._unsettled)))
        self._unsettled.append(value)
        return value

    def _sources(self, tensors: Iterable[Any]) -> list[StorageValue]:
        found = ((self.value_of(tensor), storage_of(tensor) in self._constants) for tensor in tensors)
        return [value or self._escaped for value, is_constant in found if value or not is_constant]

    def _read(self, tensors: Iterable[Any]) -> list[StorageValue]:
        values = self._sources(tensors)
        for value in values:
            value.used = True
            if value.stale and value.row:
                value.row.columns.pop("replayed", None)
        return values


def changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    assigns = _ASSIGNING.fullmatch(name) and name != "requires_grad_"
    return bool(assigns or kwargs.get("inplace") or kwargs.get("out") is not None)


def may_write(function: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether a function may write to one of its arguments."""
    schemas = getattr(function, "_schemas", {"": getattr(function, "_schema", None)}).values()
    is_mutable = any(getattr(schema, "is_mutable", False) for schema in schemas)
    renormalises = kwargs.get("max_norm") is not None
    return is_mutable or renormalises or changes_in_place(function_name(function), kwargs)


def tensors_in(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


def storage_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # Sparse tensors, lazy parameters and wrappers have none.
        return tensor


def _fills_storage(tensor: Any) -> bool:
    return _view(tensor) is None or bool(tensor.nbytes >= storage_of(tensor).nbytes())


def _view(tensor: Any) -> object:
    if tensor.is_nested or storage_of(tensor) is tensor:
        return None
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
