"""Find the quantised layers of a snapshot from its names, types and plain values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from tensorql.core.catalog import Catalog, Coordinate
from tensorql.core.labels import unlabelled
from tensorql.core.parts import PlainValue
from tensorql.core.snapshot import Snapshot
from tensorql.quantization.config import QuantizationConfig, configs_by_folder, onnx_nodes
from tensorql.quantization.schemes.layer import Layer, Scheme
from tensorql.quantization.schemes.onnx import ONNX
from tensorql.quantization.schemes.registry import SCHEMES, UNKNOWN_SCHEME

_Place = frozenset[tuple[str, Coordinate]]


def layers_of(snapshot: Snapshot) -> Iterator[Layer]:
    catalog = snapshot.catalog
    coded = catalog.by_dtype(lambda dtype: dtype.may_be_codes)
    if not coded.any():
        return
    values_at = _plain_values_by_place(snapshot)
    for place, rows in _rows_by_place(catalog).items():
        coded_rows = [row for row in rows.values() if coded[row]]
        if not coded_rows:
            continue
        values: dict[str, PlainValue] = {}
        for own_place, own_values in values_at.items():
            if own_place <= place:
                values |= own_values
        yield from _Checkpoint(snapshot, rows, values).layers(coded_rows)


def _rows_by_place(catalog: Catalog) -> dict[_Place, dict[str, int]]:
    columns = [[(key, value) for value in catalog.optional[key].tolist()] for key in catalog.coordinates]
    rows_at: defaultdict[_Place, dict[str, int]] = defaultdict(dict)
    for row, (name, *place) in enumerate(zip(catalog.name.tolist(), *columns)):
        rows_at[frozenset(place)][name] = row
    return rows_at


def _plain_values_by_place(snapshot: Snapshot) -> dict[_Place, dict[str, PlainValue]]:
    values_at: defaultdict[_Place, dict[str, PlainValue]] = defaultdict(dict)
    for label, value in snapshot.plain_values.items():
        name, coordinates = unlabelled(label)
        values_at[frozenset(coordinates.items())][name] = value
    return values_at


class _Checkpoint:
    """A checkpoint is one member of a series, and has a config of its own."""

    def __init__(self, snapshot: Snapshot, rows: Mapping[str, int], values: Mapping[str, PlainValue]) -> None:
        self.snapshot = snapshot
        self.rows = rows
        self.values = values
        self.configs = configs_by_folder(values)
        self.nodes = onnx_nodes(values)

    def layers(self, coded_rows: Sequence[int]) -> Iterator[Layer]:
        found = set()
        described = [self.rows[name] for name in self.nodes if name in self.rows]  # These may be floats.
        for row in sorted({*coded_rows, *described}):
            if (layer := self._layer(row)) is not None and layer.name not in found:
                found.add(layer.name)
                yield layer

    def _layer(self, row: int) -> Layer | None:
        """Return the layer whose codes are in this row, if there is one."""
        name = self.snapshot.catalog.name[row]
        shape = self.snapshot.catalog.shape[row]
        if name in self.nodes:
            return next(self._readings(row, ONNX, *self.nodes[name]))[0]
        folder, config = next(item for item in self.configs.items() if name.startswith(item[0]))
        for scheme in _candidates(config.method):
            for layer, ending in self._readings(row, scheme, folder, config):
                if len(shape) < 2 and "quant_state" not in ending:
                    continue
                is_weight = bool(ending) or name.rpartition(".")[2] == "weight"
                signs = [sign for sign in scheme.signs if is_weight or "{weight}" in sign]
                if is_weight and self.snapshot.catalog.dtype(row).inexact:
                    signs += scheme.float8_signs
                if (config.method and is_weight) or any(map(layer.has, signs)):
                    return layer
        return None

    def _readings(
        self, row: int, scheme: Scheme, folder: str, config: QuantizationConfig
    ) -> Iterator[tuple[Layer, str]]:
        name = self.snapshot.catalog.name[row]
        for ending, replacement in scheme.endings.items():
            weight = name.removesuffix(ending) + replacement
            if name.endswith(ending) and weight:
                layer = Layer(weight, scheme, row, self.snapshot, self.rows, self.values, config, folder)
                yield layer, ending


@cache
def _candidates(method: str | None) -> Sequence[Scheme]:
    if method is None:
        return SCHEMES
    return [scheme for scheme in SCHEMES if method in scheme.methods] or [UNKNOWN_SCHEME]
