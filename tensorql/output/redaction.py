"""Every answer crosses this boundary before it is printed, reported or returned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from itertools import chain
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.core.secrets import without_credentials, without_secrets

_NUMBERS = {type(None), bool, int, float, complex}


def redacted(answer: Answer) -> Answer:
    """Return the answer with no secret in its text, including the parts that are made only when asked for."""
    table = {
        without_secrets(heading): _clean(column, _redaction_of(heading))
        for heading, column in answer.table.items()
    }
    cleaned: Answer = _clean(replace(answer, table={}), without_secrets)
    cleaned.table = table
    return cleaned


def _redaction_of(heading: str) -> Callable[[str], str]:
    """A tensor's name stays as it is, unless it holds a credential."""
    return without_credentials if heading == "name" else without_secrets


def _clean(value: Any, redact: Callable[[str], str]) -> Any:
    """Every kind of field is covered, so that a new one cannot be forgotten."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return value if _is_clean(value, redact) else type(value)(_clean(item, redact) for item in value)
    if isinstance(value, dict):
        return {_clean(key, redact): _clean(item, redact) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{key: _clean(item, redact) for key, item in vars(value).items()})
    if callable(value) and not isinstance(value, type):
        return lambda *arguments: _clean(value(*arguments), redact)
    return value


def _is_clean(items: list[Any] | tuple[Any, ...], redact: Callable[[str], str]) -> bool:
    """Judge a long column at once."""
    kinds = set(map(type, items)) - _NUMBERS
    if not kinds:
        return True
    if kinds == {list}:
        lists = [item for item in items if type(item) is list]
        return _is_clean(list(chain.from_iterable(lists)), redact)
    if kinds != {str}:
        return False
    text = "\n".join([item for item in set(items) if type(item) is str])
    return redact(text) == text
