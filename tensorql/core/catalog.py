"""A catalog says what a snapshot holds, as columns: everything that can be known without reading values."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import DTYPES, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass

MAX_TENSORS = 10_000_000
MAX_NDIM = 32
MAX_NUMEL = 1 << 50

NULL = -1
"""This stands for no value in an integer column. Text columns use None."""

Coordinate = int | str
COORDINATES = ("run", "step", "rank", "graph")
"""`run` is text, and the others are integers. `codes_of` gives any of them as integers."""
INTEGER_COLUMNS = ("seq", "step", "rank", "graph", "slot")
TEXT_COLUMNS = ("run", "kind", "op", "node", "storage", "problem", "inputs", "replayed", "precision")
"""`storage` is the file's own type where it is not `dtype`; `problem` says why values cannot be read.
`inputs` is a JSON list of names; `replayed` marks the snapshot whose value the run went on with;
`precision` names the arithmetic of a step, where that is coarser than its `dtype`."""

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_DIGITS = re.compile(r"([0-9]+)")
_LENGTH_MARKS = {length: f"0{chr(48 + length)}" for length in range(100)}


def objects(items: Sequence[Any]) -> Array:
    """Return a 1-D object array, also when the items are tuples."""
    return np.fromiter(items, dtype=object, count=len(items))


def codes_of(coordinate: Array) -> Array:
    """Return integers that sort as a coordinate does, with NULL for no value.

    Runs keep the order they come in.
    """
    if coordinate.dtype != object:
        return coordinate
    runs = coordinate.tolist()
    place = {run: at for at, run in enumerate(dict.fromkeys(runs))} | {None: NULL}
    return np.fromiter(map(place.__getitem__, runs), np.int64, len(runs))


def with_nulls(column: Array) -> list[Any]:
    """Return an optional column's values, with None for no value."""
    return [None if value == NULL else value for value in column.tolist()]


def pins_text(coordinates: Mapping[str, Coordinate]) -> str:
    """Return coordinates as they are written between a snapshot's brackets."""
    spelled = (
        "'" + value.replace("'", "''") + "'" if isinstance(value, str) else value
        for value in coordinates.values()
    )
    return ", ".join(f"{key}={value}" for key, value in zip(coordinates, spelled))


def natural_keys(names: Sequence[str]) -> list[str]:
    """Return sort keys under which `2` comes before `10`."""
    joined = "\0".join(names)  # One pass over all names is several times faster.
    if joined.count("\0") >= len(names):
        joined = "\0".join(name.replace("\0", "\1") for name in names)
    parts = _DIGITS.split(joined)
    numbers = [digits.lstrip("0") for digits in parts[1::2]]
    parts[1::2] = [_LENGTH_MARKS.get(len(number), "0\uffff") + number for number in numbers]
    return "".join(parts).split("\0")[: len(names)]


def natural_sorted(names: Iterable[str]) -> list[str]:
    listed = sorted(names)  # Settles ties, such as `01` and `1`.
    return [listed[at] for at in sorted(range(len(listed)), key=natural_keys(listed).__getitem__)]


@dataclass(frozen=True, eq=False)
class Catalog:
    name: Array
    dtype_code: Array
    """`dtype_code` holds positions in `DTYPES`, which are not stable between releases."""
    shape: Array
    numel: Array
    optional: Mapping[str, Array] = field(default_factory=dict)
    """`optional` holds those of `INTEGER_COLUMNS` and `TEXT_COLUMNS` that the source has.

    `seq` means execution order.
    """
    pinned: Mapping[str, Coordinate] = field(default_factory=dict)
    """`pinned` holds the coordinates that `[step=3]` fixed, and so removed from the columns."""

    @staticmethod
    def build(
        names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[Shape], **optional: Any
    ) -> Catalog:
        """Each optional column is a sequence, with None for no value, or one value for every row."""
        if len(names) > MAX_TENSORS:
            raise TensorQLError(f"{len(names):,} tensors are more than the limit of {MAX_TENSORS:,}")
        sizes = {shape: _checked_numel(shape) for shape in set(shapes)}
        codes = np.array([_CODES[dtype] for dtype in dtypes], np.uint8)
        numel = np.array([sizes[shape] for shape in shapes], np.int64)
        return Catalog(objects(names), codes, objects(shapes), numel).with_columns(**optional)

    @staticmethod
    def concat(catalogs: Sequence[Catalog]) -> Catalog:
        """Join the rows of one or more catalogs. Execution order survives only if all have it."""
        keys = {key for catalog in catalogs for key in catalog.optional}
        if not all(catalog.ordered or not len(catalog) for catalog in catalogs):
            keys.discard("seq")
        return Catalog(
            np.concatenate([catalog.name for catalog in catalogs]),
            np.concatenate([catalog.dtype_code for catalog in catalogs]),
            np.concatenate([catalog.shape for catalog in catalogs]),
            np.concatenate([catalog.numel for catalog in catalogs]),
            {key: np.concatenate([catalog.column(key) for catalog in catalogs]) for key in sorted(keys)},
        )

    def __len__(self) -> int:
        return len(self.name)

    def take(self, rows: Array) -> Catalog:
        optional = {key: column[rows] for key, column in self.optional.items()}
        columns = (self.name[rows], self.dtype_code[rows], self.shape[rows], self.numel[rows])
        return Catalog(*columns, optional, self.pinned)

    def with_columns(self, **columns: Any) -> Catalog:
        """Return a copy with these optional columns set. A column with no values is removed."""
        optional = dict(self.optional)
        for key, given in columns.items():
            optional.pop(key, None)
            if given is None:
                continue
            values = [given] * len(self) if isinstance(given, str | int) else given
            column = _integers(key, values) if key in INTEGER_COLUMNS else objects(values)
            if (column != (NULL if key in INTEGER_COLUMNS else None)).any():
                optional[key] = column
        return replace(self, optional=optional)

    def column(self, key: str) -> Array:
        """Return an optional column; all null if the source lacks it."""
        if key in self.optional:
            return self.optional[key]
        return np.full(len(self), NULL) if key in INTEGER_COLUMNS else np.full(len(self), None)

    def dtype(self, row: int) -> DType:
        return DTYPES[int(self.dtype_code[row])]

    def by_dtype(self, describe: Callable[[DType], Any]) -> Array:
        """Return `describe` of each row's dtype."""
        table: Array = np.array([describe(dtype) for dtype in DTYPES])
        return (table.astype(object) if table.dtype.kind == "U" else table).take(self.dtype_code)

    @cached_property
    def nbytes(self) -> Array:
        """Return the bytes of each tensor as it is read: one for each element of a sub-byte type."""
        return np.multiply(self.numel, self.by_dtype(lambda dtype: dtype.itemsize))

    @cached_property
    def readable(self) -> Array:
        return np.asarray(np.equal(self.column("problem"), np.array(None)))

    @property
    def ordered(self) -> bool:
        return "seq" in self.optional

    @property
    def coordinates(self) -> tuple[str, ...]:
        return tuple(key for key in COORDINATES if key in self.optional)

    def values_of(self, key: str) -> list[Coordinate]:
        """Return the values that a coordinate takes, in order."""
        if key not in self.optional:
            return []
        codes, first_rows = np.unique(codes_of(self.optional[key]), return_index=True)
        return self.optional[key][first_rows[codes != NULL]].tolist()  # type: ignore[no-any-return]

    def coordinates_at(self, row: int) -> dict[str, Coordinate]:
        found = {key: self.optional[key].item(row) for key in self.coordinates}
        return {key: value for key, value in found.items() if value not in (NULL, None)}

    @cached_property
    def seq(self) -> Array:
        """Return each position in execution order if the source records one, else in natural name order."""
        if self.ordered:
            return self.optional["seq"]
        names = self.name.tolist()
        position = {name: at for at, name in enumerate(natural_sorted(dict.fromkeys(names)))}
        return np.array([position[name] for name in names], np.int64)

    @cached_property
    def default_order(self) -> Array:
        """Return row numbers by run, step, rank, graph and seq."""
        return np.lexsort([self.seq, *(codes_of(self.optional[key]) for key in reversed(self.coordinates))])

    def keys(self, coordinates: Sequence[str] | None = None) -> list[Hashable]:
        """Return what identifies each tensor: its name, with its coordinates if there are any."""
        columns = [self.column(key) for key in (self.coordinates if coordinates is None else coordinates)]
        names: list[Hashable] = self.name.tolist()
        return list(zip(names, *(column.tolist() for column in columns))) if columns else names

    def label(self, row: int) -> str:
        """Return a tensor's name and coordinates, for a message."""
        pins = pins_text(self.coordinates_at(row))
        return f"{self.name[row]} [{pins}]" if pins else str(self.name[row])

    def collision(self) -> tuple[int, int] | None:
        """Return two rows with one name and the same coordinates, if there are any."""
        keys = self.keys()
        if len(set(keys)) == len(keys):
            return None
        first_row: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key in first_row:
                return first_row[key], row
            first_row[key] = row
        return None


def _integers(key: str, values: Any) -> Array:
    try:
        listed = values
        if not isinstance(values, np.ndarray):
            listed = [NULL if value is None else value for value in values]
        return np.asarray(listed, np.int64)
    except OverflowError:
        raise TensorQLError(f"a {key} is too large for a 64-bit integer") from None


def _checked_numel(shape: Shape) -> int:
    if len(shape) > MAX_NDIM:
        raise TensorQLError(f"a tensor has {len(shape):,} axes; the limit is {MAX_NDIM}")
    if not all(type(size) is int and size >= 0 for size in shape):
        raise TensorQLError(f"{list(shape)} is not a valid shape")
    if prod(max(size, 1) for size in shape) > MAX_NUMEL:
        raise TensorQLError("a tensor's shape gives more than the limit of 2^50 elements")
    return prod(shape)
