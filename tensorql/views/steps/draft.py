"""A draft is a snapshot that steps edit in place, so a step costs only as much as the tensors it matches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from tensorql.core.catalog import (
    COORDINATES,
    INTEGER_COLUMNS,
    MAX_TENSORS,
    NULL,
    codes_of,
    objects,
    pins_text,
)
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.language.values import quoted
from tensorql.names.hints import MAX_SUGGESTED_FROM, nearest_name_hints
from tensorql.names.patterns import NameIndex, Pattern
from tensorql.names.wildcards import Captures
from tensorql.views.operations.shared import shared


def _null(key: str) -> int | None:
    return NULL if key in INTEGER_COLUMNS else None


class ViewDraft:
    """A row keeps its number when others are removed. New rows follow those of `base`."""

    def __init__(self, base: Snapshot) -> None:
        catalog = base.catalog
        self._base = base
        self.names: list[str] = catalog.name.tolist()
        self.warnings: list[str] = []
        self._columns: dict[str, list[Any]] = {
            key: column.tolist() for key, column in catalog.optional.items() if key != "problem"
        }
        self._live = dict.fromkeys(range(len(catalog)))
        self._tensors: dict[int, Tensor] = {}
        self.gathered: set[int] = set()
        """`gathered` holds the rows that already hold the shards of every rank."""
        self._n_ranks: dict[str | None, int] = {}
        self.last_seq = int(catalog.column("seq").max(initial=NULL))
        self._index_all()

    def __len__(self) -> int:
        return len(self._live)

    def rows(self) -> list[int]:
        return list(self._live)

    def tensor(self, row: int) -> Tensor:
        return self._tensors[row] if row in self._tensors else shared(self._base.tensor_at(row))

    def value(self, row: int, key: str) -> Any:
        return self._columns[key][row] if key in self._columns else _null(key)

    def columns_at(self, row: int) -> dict[str, Any]:
        return {key: column[row] for key, column in self._columns.items()}

    def coordinates_at(self, row: int) -> dict[str, Any]:
        return {key: at for key in self.coordinates if (at := self._columns[key][row]) != _null(key)}

    def label(self, row: int, name: str | None = None) -> str:
        """Return a row's name, or another, with its coordinates."""
        pins = pins_text(self.coordinates_at(row))
        name = self.names[row] if name is None else name
        return f"{name} [{pins}]" if pins else name

    def n_ranks(self, row: int) -> int:
        """Return how many ranks the run of this row has. Those whose tensors were all skipped count too."""
        return self._n_ranks[self.value(row, "run")]

    def matches(self, verb: str, pattern: Pattern) -> dict[int, Captures]:
        """Return the rows that match, in order. There must be some, or a slip would leave a step undone."""
        names = self._named.matches(pattern)
        if not names:
            hints = nearest_name_hints(pattern.text, self._suggestible_names())
            raise TensorQLError(f"{verb} {quoted(pattern.text)} matches no tensor", hints=hints)
        return dict(sorted((row, captures) for name, captures in names for row in self._named.rows(name)))

    def find(self, name: str, coordinates: Mapping[str, Any], place: str = "") -> int:
        """Return the tensor of this name at these coordinates. One that lacks a coordinate serves any."""
        named = self._named.rows(name)
        if coordinates.keys() >= set(self.coordinates):
            keys = product([name], *((coordinates[key], _null(key)) for key in self.coordinates))
            rows = [self._row_at[key] for key in keys if key in self._row_at]
        else:
            shared = coordinates.keys() & self.coordinates
            rows = [
                row
                for row in named
                if all(self.value(row, key) in (coordinates[key], _null(key)) for key in shared)
            ]
        if len(rows) == 1:
            return rows[0]
        if rows:
            hint = "pin its coordinates first, as in: let base = run[step=0]"
            raise TensorQLError(f"{len(rows):,} tensors{place} are named '{name}'", hints=[hint])
        if named:
            raise TensorQLError(f"there is no tensor '{name}'{place} at {pins_text(coordinates)}")
        hints = did_you_mean(name, self._suggestible_names())
        raise TensorQLError(f"there is no tensor '{name}'{place}", hints=hints)

    def set_tensors(self, tensors: Mapping[int, Tensor]) -> None:
        self._tensors.update(tensors)

    def rename(self, names: Mapping[int, str]) -> None:
        """Rename all the rows at once, so that names can be exchanged."""
        old_names = {row: self.names[row] for row in names}
        for row in names:
            self._unindex(row)
        for row, name in names.items():
            if not name:
                raise TensorQLError(f"'{self.label(row)}' would be left with an empty name")
            self.names[row] = name
            if (other := self._row_at.get(self._key(row))) is not None:
                first, second = (self.label(at, old_names.get(at)) for at in sorted([row, other]))
                raise TensorQLError(
                    f"'{first}' and '{second}' would both be named '{name}'",
                    hints=["skip one of them first, or narrow the pattern"],
                )
            self._index(row)

    def remove(self, rows: Iterable[int]) -> None:
        """A removed row can still be asked for its name, columns and tensor."""
        for row in rows:
            self._unindex(row)
            del self._live[row]

    def add(self, name: str, tensor: Tensor, columns: Mapping[str, Any], hint: Callable[[int], str]) -> None:
        """`hint` advises on a collision with the given row."""
        if not name:
            raise TensorQLError("a new tensor would have an empty name")
        self.require_room(1)
        row = len(self.names)
        for key, value in columns.items():
            if key not in self._columns and value != _null(key):
                self._columns[key] = [_null(key)] * row
                self._index_all()
        for key, column in self._columns.items():
            column.append(columns.get(key, _null(key)))
        self.names.append(name)
        if (other := self._row_at.get(self._key(row))) is not None:
            raise TensorQLError(f"two tensors would be named '{self.label(row)}'", hints=[hint(other)])
        self._live[row] = None
        self._tensors[row] = tensor
        self._index(row)

    def require_room(self, count: int) -> None:
        if len(self) + count > MAX_TENSORS:
            raise TensorQLError(f"the view would have more than the limit of {MAX_TENSORS:,} tensors")

    def drop_rank(self) -> None:
        del self._columns["rank"]
        self._index_all()

    def snapshot(self) -> Snapshot:
        """Rows whose values were left alone keep their byte ranges."""
        base = self._base
        rows = np.array(self.rows(), np.int64)
        if "run" in self._columns:  # Runs are ordered by their first rows, which new rows must not change.
            rows = rows[np.argsort(codes_of(objects(self._columns["run"]))[rows], kind="stable")]
        changed = [row for row in self._live if row in self._tensors]
        places = np.arange(len(self.names))
        places[changed] = len(base.catalog) + np.arange(len(changed))
        if changed:
            made = Snapshot.of([self.names[row] for row in changed], [self._tensors[row] for row in changed])
            both = Snapshot.concat([base, made])
            base = replace(base, catalog=both.catalog, tensor=both.tensor, extents=both.extents)
        result = base.take(places[rows])
        optional = {key: column for key, column in result.catalog.optional.items() if key == "problem"}
        for key, column in self._columns.items():
            optional[key] = (np.array(column, np.int64) if key in INTEGER_COLUMNS else objects(column))[rows]
        names = objects(self.names)[rows]
        pinned = self._base.catalog.pinned
        catalog = replace(result.catalog, name=names, optional=optional, pinned=pinned)
        return replace(result, catalog=catalog).warning(*self.warnings)

    def _suggestible_names(self) -> list[str]:
        return [self.names[row] for row in self.rows()[:MAX_SUGGESTED_FROM]]

    def _key(self, row: int) -> tuple[Any, ...]:
        return self.names[row], *(self._columns[key][row] for key in self.coordinates)

    def _index_all(self) -> None:
        self.coordinates = tuple(key for key in COORDINATES if key in self._columns)
        keys = list(zip(self.names, *(self._columns[key] for key in self.coordinates)))
        self._row_at = {keys[row]: row for row in self._live}
        self._named = NameIndex((self.names[row], row) for row in self._live)
        if "rank" in self._columns:
            for row in self._live:
                self._count_rank(row)

    def _index(self, row: int) -> None:
        self._row_at[self._key(row)] = row
        self._named.add(self.names[row], row)
        self._count_rank(row)

    def _count_rank(self, row: int) -> None:
        run = self.value(row, "run")
        self._n_ranks[run] = max(self._n_ranks.get(run, 0), self.value(row, "rank") + 1)

    def _unindex(self, row: int) -> None:
        self._row_at.pop(self._key(row), None)
        self._named.remove(self.names[row], row)


@contextmanager
def making(label: Callable[[], str]) -> Iterator[None]:
    """Say in an error which tensor was being made."""
    try:
        yield
    except TensorQLError as error:
        raise TensorQLError(f"for '{label()}': {error.message}", error.span, error.hints) from None


def latest_seq(draft: ViewDraft, rows: Sequence[int]) -> int:
    """Return where a tensor that is made from these rows comes in execution order."""
    return max((draft.value(row, "seq") for row in rows), default=draft.last_seq)
