"""Names for the things that a module takes and returns."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorql.formats.live import is_tensor

LEGACY_CACHE_FIELD = "past_key_values"
_MAX_DEPTH = 8

Path = tuple[object, ...]


def parts_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything but None inside tuples, lists, dicts and dataclasses, each with the keys that lead to it."""
    inside = None if len(path) >= _MAX_DEPTH or is_tensor(value) else _members(value)
    if inside is None:
        yield from [] if value is None else [(path, value)]
        return
    for key, member in inside:
        yield from parts_of(member, (*path, key))


def name_at(base: str, path: Path) -> str:
    """Joined with colons, since dots would collide with child modules."""
    return ":".join([base, *map(str, path)])


def arguments_of(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[object, Any]:
    """By name, in the order of the signature, whether they were passed by position or by keyword."""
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
    """The keys and values of one of transformers' caches; None for any other object."""
    if hasattr(cache, "self_attention_cache"):
        crossed = cache_tensors(cache.cross_attention_cache, f"{prefix}.cross")
        return [*(cache_tensors(cache.self_attention_cache, prefix) or ()), *(crossed or ())]
    if type(cache).__name__.endswith("Cache") and hasattr(cache, "layers"):
        pairs = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers]
    elif hasattr(cache, "key_cache") and hasattr(cache, "value_cache"):
        pairs = list(zip(cache.key_cache, cache.value_cache))
    else:
        return None
    sides = ((layer, side, t) for layer, pair in enumerate(pairs) for side, t in zip(("key", "value"), pair))
    return [(f"{prefix}.{layer}.{side}", tensor) for layer, side, tensor in sides if is_tensor(tensor)]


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
