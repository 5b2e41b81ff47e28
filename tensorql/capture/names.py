"""Name the things that a module takes and returns."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar, cast

from tensorql.formats.live import is_tensor
from tensorql.formats.live_torch import is_torch_tensor

ROOT = "output"
"""This is the root module's path, and so the name of what a run returns."""
GRAD_INPUT = "grad_input"
"""This follows a module's path in the name of the gradient that it hands to its argument."""
LEGACY_CACHE_FIELD = "past_key_values"
_MAX_DEPTH = 8

Path = tuple[object, ...]
T = TypeVar("T")


def parts_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield all but None inside tuples, lists, dicts and dataclasses, each with the keys that lead to it."""
    inside = None if len(path) >= _MAX_DEPTH or is_tensor(value) else _members(value)
    if inside is None:
        if value is not None:
            yield path, value
        return
    for key, member in inside:
        yield from parts_of(member, (*path, key))


def with_parts(value: T, change: Callable[[Path, Any], Any], path: Path = ()) -> T:
    """Change each of the `parts_of` a value. A container is copied only if something in it changes."""
    inside = None if len(path) >= _MAX_DEPTH or is_tensor(value) else _members(value)
    if inside is None:
        return value if value is None else cast(T, change(path, value))
    members = dict(inside)
    parts = {key: with_parts(member, change, (*path, key)) for key, member in members.items()}
    changed = {key: part for key, part in parts.items() if part is not members[key]}
    return cast(T, _rebuilt(value, parts, changed)) if changed else value


def _rebuilt(container: Any, parts: dict[object, Any], changed: dict[object, Any]) -> Any:
    if hasattr(container, "_make"):
        return container._make(parts.values())
    if isinstance(container, list | tuple):
        return type(container)(list(parts.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    rebuilt = copy.copy(container)
    for key, part in changed.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, str(key), part)  # The dataclass may be frozen.
    return rebuilt


def numbered(name: str, counts: Counter[Any], within: object = None) -> str:
    """Return `name` the first time, and then `name@1` and `name@2`."""
    counts[name, within] += 1
    return name if counts[name, within] == 1 else f"{name}@{counts[name, within] - 1}"


def is_output(name: str) -> bool:
    """Tell whether this is the name of something that the run as a whole returned."""
    return name.partition(":")[0].partition("@")[0] == ROOT


def name_at(base: str, path: Path) -> str:
    """The parts are joined with colons, since dots would collide with child modules."""
    return ":".join([base, *map(str, path)])


def gradient_name(name: str) -> str:
    return name_at(name, ("grad",))


def arguments_of(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[object, Any]:
    """Return them by name, in the order of the signature, whether passed by position or by keyword."""
    try:
        signature = inspect.signature(module.forward)
        bound = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say what is wrong.
        return dict([*enumerate(args), *kwargs.items()])
    named: dict[object, Any] = {}
    for name, value in bound.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def cache_tensors(cache: Any, prefix: str = "cache") -> list[tuple[str, Any]] | None:
    """Return the keys, values and other states in a cache of transformers, or None for any other."""
    if hasattr(cache, "self_attention_cache"):
        crossed = cache_tensors(cache.cross_attention_cache, f"{prefix}.cross")
        return [*(cache_tensors(cache.self_attention_cache, prefix) or ()), *(crossed or ())]
    if type(cache).__name__.endswith("Cache") and hasattr(cache, "layers"):
        layers = [_states(layer) for layer in cache.layers]
    elif hasattr(cache, "key_cache") and hasattr(cache, "value_cache"):
        layers = [{"key": key, "value": value} for key, value in zip(cache.key_cache, cache.value_cache)]
    elif type(cache).__name__.endswith("Cache") and hasattr(cache, "conv_states"):
        layers = []
    else:
        return None
    own = {name: state for name, state in _states(cache).items() if name not in ("key_cache", "value_cache")}
    parts = [*parts_of(layers), *parts_of(own)]
    return [(".".join([prefix, *map(str, keys)]), part) for keys, part in parts if is_torch_tensor(part)]


def _states(holder: Any) -> dict[str, Any]:
    """Return its attributes, less the counters of tokens, which differ between kinds of cache."""
    renamed = {"keys": "key", "values": "value"}
    return {
        renamed.get(name, name): state
        for name, state in getattr(holder, "__dict__", {}).items()
        if getattr(state, "ndim", None) != 0 and not name.startswith("cumulative_length")
    }


def legacy_cache_name(path: Path) -> str | None:
    """Older models return their cache as a tuple of (key, value) for each layer."""
    if len(path) == 3 and path[0] == LEGACY_CACHE_FIELD and path[2] in (0, 1):
        return f"cache.{path[1]}.{'value' if path[2] else 'key'}"
    return None


def _members(value: Any) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None
