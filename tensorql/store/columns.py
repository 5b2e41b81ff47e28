"""This turns a catalog into plain arrays, and back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorql.core.catalog import INTEGER_COLUMNS, TEXT_COLUMNS, Catalog, objects
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.parts import FileDigest, PlainValue, UnreadPart
from tensorql.core.secrets import without_secrets
from tensorql.core.snapshot import Snapshot

_LABELS = "labels"
_VALUES = "plain_values"
_CONTENTS = "file_contents"
_UNREAD = "unread"
_UNREAD_FACTS = "unread_facts"
_SOURCE_KIND = "source_kind"
_PARSERS: dict[str, Callable[[str], PlainValue]] = {"float": float, "complex": complex}


def encode_catalog(
    catalog: Catalog, offset: Array, first_block: Array, notes: Mapping[str, list[Any]]
) -> dict[str, Array]:
    """Integers stay as they are; a column that repeats itself holds positions in its list in `labels`."""
    columns = {"name": _as_json(catalog.name.tolist()), "offset": offset, "first_block": first_block}
    repeating = {"dtype": catalog.by_dtype(lambda dtype: dtype.name), "shape": catalog.shape}
    for key, column in catalog.optional.items():
        (columns if key in INTEGER_COLUMNS else repeating)[key] = column
    labels = {}
    for key, column in repeating.items():
        values = column.tolist()
        labels[key] = list(dict.fromkeys(values))
        position = {label: at for at, label in enumerate(labels[key])}
        code_type = np.min_scalar_type(len(position))
        columns[key] = np.fromiter(map(position.__getitem__, values), code_type, len(values))
    return {**columns, _LABELS: _as_json(labels | dict(notes))}


def encode_notes(snapshot: Snapshot) -> dict[str, list[Any]]:
    """Return plain values and unread parts as more lists for `labels`. They must outlive the source."""
    parts = {place: UnreadPart.of(reason) for place, reason in snapshot.unread.items()}
    files = {name: value for name, value in snapshot.plain_values.items() if isinstance(value, FileDigest)}
    notes: dict[str, list[Any]] = {
        _VALUES: _encoded(snapshot.plain_values),
        _CONTENTS: [[name, _encoded(file.content())] for name, file in files.items()],
        _UNREAD: [[place, without_secrets(reason)] for place, reason in parts.items()],
        _UNREAD_FACTS: [[place, part.digest(), _redacted_damage(part)] for place, part in parts.items()],
        _SOURCE_KIND: [snapshot.source_kind] if snapshot.source_kind else [],
    }
    return {key: listed for key, listed in notes.items() if listed}


def decode_notes(columns: Mapping[str, Array]) -> dict[str, Any]:
    """Return what `encode_notes` wrote, as fields of a snapshot."""
    labels = json.loads(columns[_LABELS].tobytes())
    values = _decoded(labels.get(_VALUES, ()))
    for name, content in labels.get(_CONTENTS, ()):
        values[name] = FileDigest(str(values[name]), partial(_decoded, content))
    unread = dict(labels.get(_UNREAD, ()))
    for place, digest, damage in labels.get(_UNREAD_FACTS, ()):
        unread[place] = _stored_part(unread[place], digest, damage)
    cleaned = Snapshot.of([], []).with_values(values)
    source_kind = next(iter(labels.get(_SOURCE_KIND, ())), None)
    return {"plain_values": cleaned.plain_values, "unread": unread, "source_kind": source_kind}


def _encoded(values: Mapping[str, PlainValue]) -> list[list[Any]]:
    """Floats are text, since JSON has no NaN."""
    entries: list[list[Any]] = []
    for name, value in values.items():
        if isinstance(value, float):
            entries.append([name, "float", str(value)])
        elif isinstance(value, complex):
            entries.append([name, "complex", str(value)])
        else:
            entries.append([name, None, value])
    return entries


def _decoded(listed: Iterable[list[Any]]) -> dict[str, PlainValue]:
    return {name: _PARSERS[kind](value) if kind else value for name, kind, value in listed}


def _redacted_damage(part: UnreadPart) -> str | None:
    damage = part.damage()
    return damage and without_secrets(damage)


def _stored_part(reason: str, digest: str | None, damage: str | None) -> UnreadPart:
    return UnreadPart(reason, lambda: digest, lambda: damage)


def decode_catalog(columns: Mapping[str, Array]) -> Catalog:
    """Columns that this version does not know are ignored."""
    labels = json.loads(columns[_LABELS].tobytes())
    names = json.loads(columns["name"].tobytes())
    dtypes = [dtype_named(name) for name in labels["dtype"]]
    shapes = [tuple(shape) for shape in labels["shape"]]
    # One row for each label, so that codes and sizes are worked out and checked once.
    by_dtype = Catalog.build([""] * len(dtypes), dtypes, [()] * len(dtypes)).take(columns["dtype"])
    by_shape = Catalog.build([""] * len(shapes), dtypes[:1] * len(shapes), shapes).take(columns["shape"])
    optional = {key: columns[key].astype(np.int64) for key in INTEGER_COLUMNS if key in columns}
    optional |= {key: objects(labels[key])[columns[key]] for key in TEXT_COLUMNS if key in columns}
    if any(len(column) != len(names) for key, column in columns.items() if key not in ("name", _LABELS)):
        raise ValueError("the catalog's columns differ in length")
    return Catalog(objects(names), by_dtype.dtype_code, by_shape.shape, by_shape.numel, optional)


def _as_json(value: Sequence[Any] | Mapping[str, Any]) -> Array:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)
