"""Finds the quantised layers of a snapshot, and puts their weights in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorql.core.dtypes import UNKNOWN, Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.labels import unlabelled
from tensorql.core.snapshot import PlainValue, Snapshot
from tensorql.core.tensor import Undecodable
from tensorql.quantization.scaled import UnknownLayout
from tensorql.views.dequantize.config import CONFIG_FILES
from tensorql.views.dequantize.layer import Decoded, Layer
from tensorql.views.dequantize.search import layers_of

_ACTIVATION_PARTS = (
    *(f"{what}_{part}" for what in ("input", "output", "k", "v") for part in ("scale", "zero_point")),
    "input_global_scale",
    "activation_scale",
    "kv_scale",
)


def looks_quantized(snapshot: Snapshot) -> bool:
    """Whether `dequantize` would find a layer. Reads no values, and raises nothing."""
    return next(layers_of(snapshot), None) is not None


def advice_for(ref: Snapshot, act: Snapshot) -> str | None:
    """The warning for a comparison of which only one side looks quantised."""
    ref_layer, act_layer = (next(layers_of(side), None) for side in (ref, act))
    if (layer := ref_layer or act_layer) is None or (ref_layer and act_layer):
        return None
    side, placeholder = ("reference", "REF") if ref_layer else ("actual", "ACT")
    method = f" with {layer.config.method}" if layer.config.method else ""
    return f"the {side} looks quantised{method}; to compare its weights, use ({placeholder} | dequantize)"


def dequantize(snapshot: Snapshot) -> Snapshot:
    layers = list(layers_of(snapshot))
    if not layers:
        decoded_already = "storage" in snapshot.catalog.optional
        return snapshot if decoded_already else snapshot.warning("dequantize finds no quantised layer")
    for place, reason in snapshot.unread.items():
        if unlabelled(place)[0].rpartition("/")[2] in CONFIG_FILES and not all(
            o.config.place for o in layers
        ):
            raise TensorQLError(f"cannot dequantise, since '{place}' is damaged: {reason}")
    weights, storages = zip(*map(_decoded, layers))
    rows = [layer.row for layer in layers]
    names, storage = snapshot.catalog.name.copy(), snapshot.catalog.column("storage").copy()
    names[rows], storage[rows] = [layer.name for layer in layers], storages
    kept, warnings = _kept(snapshot, layers)
    kept[rows] = True
    result = snapshot.with_tensors(dict(zip(rows, weights))).with_columns(storage=storage)
    result = replace(result, catalog=replace(result.catalog, name=names, pinned=snapshot.catalog.pinned))
    result = replace(result.take(np.flatnonzero(kept)), plain_values=_other_values(snapshot, layers))
    if (clash := result.catalog.collision()) is not None:
        label = result.catalog.label(clash[0])
        raise TensorQLError(f"'{label}' is there both quantised and not", hints=["skip one of them first"])
    return result.warning(*warnings).derived_from([snapshot], "dequantize")


def _decoded(layer: Layer) -> Decoded:
    try:
        return layer.scheme.decode(layer)
    except UnknownLayout as reason:
        return Undecodable(UNKNOWN, (), str(reason)), layer.config.method or "unknown"
    except TensorQLError as error:
        message = f"cannot dequantise '{layer.name}' as {layer.scheme.name}: {error.message}"
        raise TensorQLError(message, hints=error.hints) from None


def _kept(snapshot: Snapshot, layers: Sequence[Layer]) -> tuple[Array, list[str]]:
    """Which rows are no part of a layer, and what there is to say about the layers."""
    kept, notes = np.ones(len(snapshot.catalog), bool), defaultdict(list)
    for layer in layers:
        parts = map(layer.name_of, (*layer.scheme.signs, *layer.scheme.parts))
        kept[[*layer.used, *(layer.rows[name] for name in parts if name in layer.rows)]] = False
        for warning in layer.warnings:
            notes[warning].append(layer.name)
    for row in dict.fromkeys(_activation_parts(snapshot, layers)):
        if kept[row]:
            kept[row] = False
            notes["dequantize leaves out what quantises activations:"].append(snapshot.catalog.name[row])
    return kept, [f"{note} {some_of(names)}" for note, names in notes.items()]


def _activation_parts(snapshot: Snapshot, layers: Sequence[Layer]) -> Iterator[int]:
    for layer in layers:
        own = layer.name.rpartition(".")[0]
        for module in (own, own.rpartition(".")[0]):  # Attention holds the scales of its cache.
            names = (f"{module}.{part}".lstrip(".") for part in _ACTIVATION_PARTS)
            yield from (layer.rows[name] for name in names if name in layer.rows)
    catalog = snapshot.catalog
    for row, (name, op) in enumerate(zip(catalog.name, catalog.optional.get("op", ()))):
        if op in ("QuantizeLinear", "DequantizeLinear"):
            if catalog.optional["slot"][row] > 0:
                yield row
        elif op and op.startswith(("QLinear", "QGemm")) and name.endswith(("_scale", "_zero_point")):
            yield row


def _other_values(snapshot: Snapshot, layers: Sequence[Layer]) -> dict[str, PlainValue]:
    """Without the settings that were used, which the unquantised model does not have."""
    places = {layer.config.place for layer in layers if layer.config.place}
    places |= {f"{place}_config" for place in places}  # MLX writes its settings twice.
    return {
        name: value
        for name, value in snapshot.plain_values.items()
        if places.isdisjoint(name[:at] for at, letter in enumerate(name) if letter == ".")
    }
