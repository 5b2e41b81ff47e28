"""The rows of a snapshot by name, and their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from tensorql.core.catalog import Catalog
from tensorql.core.errors import did_you_mean, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable

MAX_SUGGESTED_FROM = 10_000
_LEAST_SIMILARITY = 0.3
_LONGEST_COMPARED = 200


def tensor_at(snapshot: Snapshot, row: int) -> Tensor:
    """The handle of a row; `Undecodable` whenever the catalog says that it cannot be read."""
    catalog = snapshot.catalog
    if catalog.readable[row]:
        return snapshot.tensor(row)
    return Undecodable(catalog.dtype(row), catalog.shape[row], catalog.optional["problem"][row])


def coordinates_at(catalog: Catalog, row: int) -> dict[str, Any]:
    return catalog.coordinates_at(row)


def rows_by_name(catalog: Catalog) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(catalog.name.tolist()):
        rows.setdefault(name, []).append(row)
    return rows


def nearest_name_hints(pattern: str, names: Sequence[str]) -> list[str]:
    """A pattern with wildcards is no misspelling of any one name, so a mere likeness will do."""
    if hints := did_you_mean(pattern, names):
        return hints
    if nearest := get_close_matches(pattern[:_LONGEST_COMPARED], names, n=1, cutoff=_LEAST_SIMILARITY):
        return [f"the nearest name is '{nearest[0]}'"]
    return [f"the snapshot has {some_of(names) or 'none'}"]


def name_hints(name: str, catalog: Catalog) -> list[str]:
    return did_you_mean(name, catalog.name[:MAX_SUGGESTED_FROM].tolist())
