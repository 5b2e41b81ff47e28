"""Finds what `tensor('name')` means beside a given row: the tensor of that name at the same coordinates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorql.core.catalog import NULL, Catalog
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable

_MAX_SUGGESTED_FROM = 10_000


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


def name_hints(name: str, catalog: Catalog) -> list[str]:
    return did_you_mean(name, catalog.name[:_MAX_SUGGESTED_FROM].tolist())


@dataclass
class Lookup:
    """For one step. None names the snapshot that the step applies to."""

    own: Snapshot
    resolve: Callable[[str], Snapshot]
    _rows: dict[str | None, dict[str, list[int]]] = field(default_factory=dict)

    def snapshot(self, source: str | None) -> Snapshot:
        return self.own if source is None else self.resolve(source)

    def row(self, source: str | None, name: str, coordinates: Mapping[str, int]) -> int:
        catalog = self.snapshot(source).catalog
        if source not in self._rows:
            self._rows[source] = rows_by_name(catalog)
        named = rows = self._rows[source].get(name, [])
        for key in coordinates.keys() & catalog.coordinates:
            column = catalog.optional[key]
            rows = [row for row in rows if column[row] in (coordinates[key], NULL, None)]
        if len(rows) == 1:
            return rows[0]
        place = "" if source is None else f" in '{source}'"
        if rows:
            hint = "pin its coordinates first, as in: let base = run[step=0]"
            raise TensorQLError(f"{len(rows):,} tensors{place} are named '{name}'", hints=[hint])
        if named:
            pins = ", ".join(f"{key}={value}" for key, value in coordinates.items())
            raise TensorQLError(f"there is no tensor '{name}'{place} at {pins}")
        raise TensorQLError(f"there is no tensor '{name}'{place}", hints=name_hints(name, catalog))
