"""A setting that is not understood may change what the codes mean, so it is never ignored."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sized

from tensorql.quantization.scaled import UnknownLayout


def is_set(value: object) -> bool:
    """Null, false and empty are how a library writes that a feature is off. Zero is a value."""
    if isinstance(value, Sized):
        return len(value) > 0
    return value is not None and value is not False


def refuse_unknown(settings: Mapping[str, object], known: Collection[str], holder: str) -> None:
    for key, value in settings.items():
        if key not in known and is_set(value):
            raise UnknownLayout(f"{holder} has {key}, which is not known and may change what the codes mean")
