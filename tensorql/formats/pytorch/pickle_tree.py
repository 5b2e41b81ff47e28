"""This walks the objects of an inert pickle, under the keys that `state_dict()` would give them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorql.formats.pytorch.pickles import DICT, PERSISTENT, Inert

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_BOOKKEEPING = ("_non_persistent_buffers_set", "_is_full_backward_hook", "_flat_weights_names")
_GRAPH_MODULE = "torch.fx.graph_module.reduce_graph_module"
_COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"

LISTED = "listed sequence"
"""A call of this name holds the tensor that was made of a list of floats. A global's name has a dot."""
DERIVED = Inert("derived")
"""`DERIVED` stands for a module's attribute that is worked out from its parameters."""


class Entry(NamedTuple):
    key: object
    """A `key` of None adds nothing to the name."""
    value: Any
    reference: bool = False
    """`reference` marks what the state dict leaves out.

    Its tensors are mostly others, under a second name.
    """


def is_tensor(value: Any) -> bool:
    if not isinstance(value, Inert) or not value.arguments:
        return False
    if value.name == PERSISTENT:
        return isinstance(value.arguments[0], tuple) and value.arguments[0][:1] == ("storage",)
    if value.name == LISTED:
        return True
    module, _, function = value.name.rpartition(".")
    if module.startswith("numpy."):
        return function in ("_reconstruct", "_frombuffer")
    return module.startswith("torch.") and function.startswith(("_rebuild_", "_load_from_bytes"))


def attributes_of(tensor: Inert) -> Any:
    """Return what was set on a tensor or a parameter, such as Megatron's `main_grad`, or None."""
    carriers = ("_rebuild_parameter_with_state", "_rebuild_from_type", "_rebuild_from_type_v2")
    if len(tensor.arguments) != 4 or tensor.name.rpartition(".")[2] not in carriers:
        return None
    function = tensor.arguments[0]  # A wrapper's state is the inside of the tensor itself.
    is_wrapper = getattr(function, "name", "").endswith(("_wrapper_subclass", "._rebuild_njt"))
    return None if is_wrapper else tensor.arguments[3]


def entries(value: Any) -> Iterator[Entry]:
    if isinstance(value, list | tuple):
        yield from (Entry(*pair) for pair in enumerate(value))
    if not isinstance(value, Inert):
        return
    match value.name, value.arguments:
        case "collections.OrderedDict", (list(pairs),):  # As Python 2 wrote it.
            yield from (Entry(key_text(pair[0]), pair[1]) for pair in pairs)
        case name, (fields, *_) if name == _GRAPH_MODULE:
            yield Entry(None, fields)
        case "collections.defaultdict", _:
            pass  # Its argument makes the missing values.
        case name, (module, *_) if name == _COMPILED_MODULE:
            if "_modules" not in _keys(value.state):
                yield Entry("_orig_mod", module)
        case _, arguments:
            yield from entries(arguments)
    yield from _fields(value) if value.name == DICT else _items(value)
    # A state dict's only attribute, `_metadata`, says which version of each class wrote it.
    versions = value.name == "collections.OrderedDict" and _keys(value.state) == {"_metadata"}
    if value.state is not None and not versions:
        yield Entry(None, value.state)


def _derived_attributes(fields: dict[str, Any]) -> set[str]:
    """Return a module's attributes that `weight_norm`, `spectral_norm` or pruning make anew for each call."""
    parameters = _keys(fields["_parameters"])
    return {name for name in fields if {f"{name}_v", f"{name}_orig"} & parameters}


def _keys(value: Any) -> set[str]:
    return {key for key, _ in value.items if isinstance(key, str)} if isinstance(value, Inert) else set()


def _items(value: Inert) -> Iterator[Entry]:
    """Keys that are tensors, and other objects that would share a name, go by their position."""
    shared = Counter(key_text(key) for key, _ in value.items if isinstance(key, Inert))
    for position, (key, child) in enumerate(value.items):
        if is_tensor(key):
            yield Entry(f"{position}.key", key, reference=True)
        ambiguous = isinstance(key, Inert) and (is_tensor(key) or shared[key_text(key)] > 1)
        yield Entry(position if ambiguous else key_text(key), child)


def _fields(value: Inert) -> Iterator[Entry]:
    """Yield the entries of a dict, which may be the attributes of a module, an optimiser or a scheduler."""
    fields = value.fields()
    is_module = all(part in fields for part in _MODULE_PARTS)
    groups = _parameter_groups(fields)
    derived = _derived_attributes(fields) if is_module else ()
    for key, child, reference in _items(value):
        if key in _MODULE_PARTS:
            yield Entry(None, child)
        elif is_module:
            if key in derived and is_tensor(child):
                yield Entry(key, DERIVED)
            elif key not in _MODULE_BOOKKEEPING:
                yield Entry(key, child, reference=True)
        elif groups is not None and key == "param_groups":
            for number, group in enumerate(groups):
                for name, setting, _ in _items(group):
                    yield Entry(f"{key}.{number}.{name}", setting, reference=name == "params")
        elif groups is not None and key == "state" and isinstance(child, Inert):
            parameters = [parameter for group in groups for parameter in group.fields()["params"]]
            index = {id(parameter): at for at, parameter in enumerate(parameters)}
            for at, (owner, state) in enumerate(child.items, len(parameters)):
                yield Entry(
                    f"{key}.{index.get(id(owner), at) if is_tensor(owner) else key_text(owner)}", state
                )
        else:
            scheduled = key == "optimizer" and "last_epoch" in fields and _is_object(child)
            yield Entry(key, child, reference or scheduled)


def _is_object(value: Any) -> bool:
    return isinstance(value, Inert) and value.state is not None


def _parameter_groups(fields: dict[str, Any]) -> list[Inert] | None:
    """Return the parameter groups of an optimiser that was pickled whole."""
    groups = fields.get("param_groups")
    if "defaults" not in fields or not isinstance(groups, list):
        return None
    sound = all(isinstance(one, Inert) and isinstance(one.fields().get("params"), list) for one in groups)
    return groups if sound else None


def key_text(key: Any, depth: int = 0) -> str:
    if isinstance(key, tuple) and not depth:
        return ".".join(key_text(part, 1) for part in key[:32])
    if isinstance(key, Inert) and len(key.arguments) == 1 and depth < 2:
        return key_text(key.arguments[0], 2)  # A member of an enumeration.
    if isinstance(key, Inert | list | tuple):
        return key.name if isinstance(key, Inert) else "?"
    return str(key) if not depth else str(key)[:1000]


def leading_to_tensors(root: Any) -> tuple[set[int], int]:
    """Return the objects that hold a tensor at any depth, and how many objects there are in all."""
    parents: defaultdict[int, list[int]] = defaultdict(list, {id(root): []})
    pending = [root]
    reached = []
    while pending:
        value = pending.pop()
        if is_tensor(value):
            reached.append(id(value))
            continue
        for child in _contents(value):
            if isinstance(child, Inert | list | tuple):
                if id(child) not in parents:
                    pending.append(child)
                parents[id(child)].append(id(value))
    leading = set(reached)
    while reached:
        new = set(parents[reached.pop()]) - leading
        leading |= new
        reached.extend(new)
    return leading, len(parents)


def _contents(value: Any) -> Any:
    if isinstance(value, Inert):
        return [value.arguments, value.state, *(part for pair in value.items for part in pair)]
    return value if isinstance(value, list | tuple) else ()
