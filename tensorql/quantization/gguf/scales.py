"""A GGUF file keeps some tensors beside a quantised weight, which llama.cpp applies as it runs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.quantization.activations import kinds_by_name, with_kinds
from tensorql.quantization.scaled import scaled

_GLOBALLY_SCALED = ("NVFP4", "F8_E4M3")
"""Beside a weight of another type, `NAME.scale` is a parameter of the model, as in Gemma 4's router."""


def with_scales_applied(snapshot: Snapshot) -> Snapshot:
    """`NAME.scale` becomes part of `NAME.weight`, and the scales of activations get their kind."""
    catalog = snapshot.catalog
    if "storage" not in catalog.optional:
        return snapshot
    row_of = {name: row for row, name in enumerate(catalog.name.tolist())}
    weights: dict[int, Tensor] = {}
    kept = np.ones(len(catalog), bool)
    for row in np.flatnonzero(np.isin(catalog.optional["storage"], _GLOBALLY_SCALED)).tolist():
        scale_row = row_of.get(catalog.name[row].removesuffix(".weight") + ".scale")
        if scale_row is not None and catalog.readable[row]:
            weights[row] = _times(snapshot.tensor(row), snapshot.tensor(scale_row))
            kept[scale_row] = isinstance(weights[row], Undecodable)
    snapshot = with_kinds(snapshot, kinds_by_name(snapshot))
    if not weights:
        return snapshot
    return replace(snapshot.with_tensors(weights).take(np.flatnonzero(kept)), identity=snapshot.identity)


def _times(weight: Tensor, scale: Tensor) -> Tensor:
    """There is one scale, or one for each expert."""
    fits = scale.numel == 1 or scale.shape == weight.shape[:-2]
    if isinstance(scale, Undecodable) or scale.dtype.kind != "float" or not fits:
        found = f"{scale.dtype} {list(scale.shape)}"
        return Undecodable(weight.dtype, weight.shape, f"its scale is {found}, a layout that is not known")
    n_leading = 0 if scale.numel == 1 else len(scale.shape)
    block = (1,) * n_leading + tuple(max(size, 1) for size in weight.shape[n_leading:])
    return scaled(weight, block, scale)
