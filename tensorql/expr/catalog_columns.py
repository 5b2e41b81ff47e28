"""The catalog columns are all that `where` may use, since they cost no data reads."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorql.core.catalog import INTEGER_COLUMNS, NULL, Catalog, objects
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.expr.vector import Vector


@dataclass(frozen=True)
class CatalogColumn:
    description: str
    read: Callable[[Catalog], Vector]
    of_all_names: bool = False
    """`of_all_names` says that a row's value depends on the other names in the catalog."""

    def at(self, catalog: Catalog, rows: Array) -> Vector:
        if self.of_all_names:
            return self.read(catalog).take(rows)
        return self.read(catalog.take(rows))


def _optional(key: str) -> Callable[[Catalog], Vector]:
    def read(catalog: Catalog) -> Vector:
        column = catalog.column(key)
        if key in INTEGER_COLUMNS:
            return Vector.of("number", column, column == NULL)
        return Vector.of("text", column, np.equal(column, np.array(None)))

    return read


def _layer(catalog: Catalog) -> Vector:
    from tensorql.names.layers import layer_numbers

    numbers = layer_numbers(catalog.name.tolist())
    layers = np.array([NULL if number is None else number for number in numbers], np.int64)
    return Vector.of("number", layers, layers == NULL)


def _pattern(catalog: Catalog) -> Vector:
    from tensorql.names.layers import name_patterns

    return Vector.of("text", objects(name_patterns(catalog.name.tolist())))


def _inputs(catalog: Catalog) -> Vector:
    return Vector.of_list([names and json.loads(names) for names in catalog.column("inputs")], "list")


CATALOG_COLUMNS = {
    "name": CatalogColumn("the tensor's name", lambda catalog: Vector.of("text", catalog.name)),
    "dtype": CatalogColumn(
        "element type as numpy spells it; comparisons also take f32, bf16, fp16",
        lambda catalog: replace(
            Vector.of("text", catalog.by_dtype(lambda dtype: dtype.name)), flavour="dtype"
        ),
    ),
    "shape": CatalogColumn(
        "sizes of the axes, as in [2, 3]", lambda catalog: Vector.of("list", catalog.shape)
    ),
    "ndim": CatalogColumn(
        "number of axes", lambda catalog: Vector.of("number", np.fromiter(map(len, catalog.shape), np.int64))
    ),
    "numel": CatalogColumn("number of elements", lambda catalog: Vector.of("number", catalog.numel)),
    "nbytes": CatalogColumn(
        "bytes that the elements take as dtype",
        lambda catalog: Vector.of(
            "number", -(-catalog.numel * catalog.by_dtype(lambda dtype: dtype.bits) // 8)
        ),
    ),
    "prefix": CatalogColumn(
        "prefix = 'x' means that the name starts with x",
        lambda catalog: replace(Vector.of("text", catalog.name), flavour="prefix"),
    ),
    "seq": CatalogColumn(
        "place in execution order, else in natural name order",
        lambda catalog: Vector.of("number", catalog.seq),
    ),
    "kind": CatalogColumn("such as param, buffer, input, output, grad or constant", _optional("kind")),
    "layer": CatalogColumn("the first number in the name that counts layers", _layer, of_all_names=True),
    "pattern": CatalogColumn("the name with * for each number that counts", _pattern, of_all_names=True),
    "run": CatalogColumn("coordinate: which of several snapshots, as text", _optional("run")),
    "step": CatalogColumn("coordinate: training step or forward call", _optional("step")),
    "rank": CatalogColumn("coordinate: process or device", _optional("rank")),
    "graph": CatalogColumn("coordinate: graph of a debugger dump", _optional("graph")),
    "op": CatalogColumn("operator or module type", _optional("op")),
    "node": CatalogColumn("graph node; for an ONNX weight, the node that consumes it", _optional("node")),
    "slot": CatalogColumn("position among the node's inputs or outputs", _optional("slot")),
    "storage": CatalogColumn("the file's own type where it is not dtype, such as Q4_0", _optional("storage")),
    "problem": CatalogColumn("why the values cannot be read", _optional("problem")),
    "inputs": CatalogColumn("the recorded tensors that feed this one, where the capture knows", _inputs),
}


def every_catalog_column() -> list[str]:
    """Return the columns of `select *`.

    `prefix` is only a test, and `inputs` can be as long as the catalog.
    """
    return [name for name in CATALOG_COLUMNS if name not in ("prefix", "inputs")]
