"""The `dequantize` step finds the quantised layers of a snapshot, and puts their weights in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from tensorql.core.dtypes import UNKNOWN, Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.labels import unlabelled
from tensorql.core.parts import PlainValue, UnreadPart
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Undecodable
from tensorql.quantization.activations import SCALE_KIND, ZERO_POINT_KIND, kinds_by_name, with_kinds
from tensorql.quantization.config import CONFIG_FILES, configs_by_folder, places_like
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.layer import Decoded, Layer
from tensorql.quantization.schemes.torchao import TORCHAO, describes_tensors
from tensorql.quantization.search import layers_of
from tensorql.quantization.side_tensors import refuse_others, side_tensors


def looks_quantized(snapshot: Snapshot) -> bool:
    """Tell whether `dequantize` would find a layer. This reads no values, and raises nothing."""
    return next(layers_of(snapshot), None) is not None


def advice_for(ref: Snapshot, act: Snapshot) -> str | None:
    """Return the warning for a comparison of which only one side looks quantised."""
    ref_layer = next(layers_of(ref), None)
    act_layer = next(layers_of(act), None)
    layer = ref_layer or act_layer
    if layer is None or (ref_layer and act_layer):
        return None
    side = "reference" if ref_layer else "actual"
    placeholder = "REF" if ref_layer else "ACT"
    method = f" with {layer.config.method}" if layer.config.method else ""
    return f"the {side} looks quantised{method}; to compare its weights, use ({placeholder} | dequantize)"


def dequantize(snapshot: Snapshot) -> Snapshot:
    layers = list(layers_of(snapshot))
    if not layers:
        return _without_layers(snapshot)
    if not all(layer.config.place for layer in layers):
        _check_no_config_is_damaged(snapshot)
    weights, storages = zip(*_all_decoded(layers))
    rows = [layer.row for layer in layers]
    names = snapshot.catalog.name.copy()
    storage = snapshot.catalog.column("storage").copy()
    names[rows] = [layer.name for layer in layers]
    storage[rows] = storages
    kept, warnings = _kept(snapshot, layers)
    kept[rows] = True
    result = snapshot.with_tensors(dict(zip(rows, weights))).with_columns(storage=storage)
    result = with_kinds(result, _activation_kinds(snapshot, rows))
    result = replace(result, catalog=replace(result.catalog, name=names, pinned=snapshot.catalog.pinned))
    result = replace(result.take(np.flatnonzero(kept)), plain_values=_other_values(snapshot, layers))
    if (clash := result.catalog.collision()) is not None:
        label = result.catalog.label(clash[0])
        raise TensorQLError(f"'{label}' is there both quantised and not", hints=["skip one of them first"])
    return result.warning(*warnings).derived_from([snapshot], "dequantize")


def _check_no_config_is_damaged(snapshot: Snapshot) -> None:
    """The config of another form of the model is unread too, but is sound."""
    for place, reason in snapshot.unread.items():
        is_config = unlabelled(place)[0].rpartition("/")[2] in CONFIG_FILES
        if is_config and not (isinstance(reason, UnreadPart) and reason.damage() is None):
            raise TensorQLError(f"cannot dequantise, since '{place}' is damaged: {reason}")


def _without_layers(snapshot: Snapshot) -> Snapshot:
    """A model may quantise nothing but its attention cache."""
    if "storage" in snapshot.catalog.optional:
        return snapshot
    is_configured = any(config.place for config in configs_by_folder(snapshot.plain_values).values())
    if is_configured and (kinds := kinds_by_name(snapshot)):
        return with_kinds(snapshot, kinds).derived_from([snapshot], "dequantize")
    return snapshot.warning("dequantize finds no quantised layer")


def _all_decoded(layers: Sequence[Layer]) -> Iterator[Decoded]:
    for _, group in groupby(layers, lambda layer: id(layer.rows)):
        of_checkpoint = list(group)
        yield from map(_decoded, of_checkpoint, side_tensors(of_checkpoint))


def _fully_understood(layer: Layer, beside: Sequence[str]) -> Decoded:
    """What is unknown is looked for first, since it may be why the known parts do not fit."""
    scheme = layer.scheme
    if scheme.settings is None:
        return scheme.decode(layer)
    if not layer.config.place and f"{layer.folder}config.transformers_version" in layer.values:
        raise UnknownLayout("its config.json has no quantization_config, so its codes would load as weights")
    configured = replace(layer, config=scheme.settings.relevant(layer.config))
    if scheme.in_force is not None:
        configured.config = scheme.in_force(configured)
    scheme.settings.check(configured.config)
    refuse_others(layer, beside, layer.declared_parts)
    decoded = scheme.decode(configured)
    refuse_others(layer, beside, [name for name in beside if layer.rows[name] in layer.used])
    return decoded


def _decoded(layer: Layer, beside: Sequence[str]) -> Decoded:
    try:
        return _fully_understood(layer, beside)
    except UnknownLayout as reason:
        return Undecodable(UNKNOWN, (), str(reason)), layer.config.method or "unknown"
    except TensorQLError as error:
        message = f"cannot dequantise '{layer.name}' as {layer.scheme.name}: {error.message}"
        raise TensorQLError(message, hints=error.hints) from None


def _kept(snapshot: Snapshot, layers: Sequence[Layer]) -> tuple[Array, list[str]]:
    """Flag the rows that are no part of a layer, and return what there is to say about the layers."""
    kept = np.ones(len(snapshot.catalog), bool)
    notes = defaultdict(list)
    for layer in layers:
        kept[list(layer.used)] = False
        kept[[layer.rows[name] for name in layer.declared_parts if name in layer.rows]] = False
        for warning in layer.warnings:
            notes[warning].append(layer.name)
    return kept, [f"{note} {some_of(names)}" for note, names in notes.items()]


def _activation_kinds(snapshot: Snapshot, weight_rows: Sequence[int]) -> dict[int, str]:
    """A checkpoint tells these tensors by their names, and a graph by the nodes that take them."""
    catalog = snapshot.catalog
    kinds = kinds_by_name(snapshot)
    for row, (name, op) in enumerate(zip(catalog.name, catalog.optional.get("op", ()))):
        if op in ("QuantizeLinear", "DequantizeLinear"):
            if (slot := catalog.optional["slot"][row]) > 0:
                kinds[row] = SCALE_KIND if slot == 1 else ZERO_POINT_KIND
        elif op and op.startswith(("QLinear", "QGemm")) and name.endswith(("_scale", "_zero_point")):
            kinds[row] = SCALE_KIND if name.endswith("_scale") else ZERO_POINT_KIND
    for row in weight_rows:
        kinds.pop(row, None)
    return kinds


def _other_values(snapshot: Snapshot, layers: Sequence[Layer]) -> dict[str, PlainValue]:
    """Return the plain values without the settings that were used, which an unquantised model lacks."""
    used = {layer.config.place for layer in layers if layer.config.place}
    places = {copy for place in used for copy in places_like(place)}
    has_torchao = any(layer.scheme is TORCHAO for layer in layers)
    kept = {}
    for name, value in snapshot.plain_values.items():
        sections = (name[:at] for at, letter in enumerate(name) if letter == ".")
        was_used = not places.isdisjoint(sections) or (has_torchao and describes_tensors(name, value))
        if not was_used:
            kept[name] = value
    return kept
