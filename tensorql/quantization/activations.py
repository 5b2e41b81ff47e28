"""A model quantises its activations and its attention cache with scales and zero points of their own."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable, decoded_blocks

SCALE_KIND = "activation_scale"
ZERO_POINT_KIND = "activation_zero_point"
"""These tensors have these values in the `kind` column."""

_QUANTIZED = r"(?:\w*_)?(?:input|activation|act_quant)|output|prob|prob_output|q|k|v|kv"
_SCALE = re.compile(rf"(?:{_QUANTIZED})_(?:global_)?scale|qscale_act|kv_cache_scaling_factor")
_ZERO_POINT = re.compile(rf"(?:{_QUANTIZED})_zero_point")
_CACHE_OFFSETS = ("k_proj.k_bias", "v_proj.v_bias")  # ModelOpt's. Elsewhere a v_bias is a parameter.


def kind_by_name(name: str) -> str | None:
    """The tensor must be of a quantised model. In any other, such a name may be a parameter's."""
    leaf = name.rpartition(".")[2]
    if _SCALE.fullmatch(leaf):
        return SCALE_KIND
    if _ZERO_POINT.fullmatch(leaf) or name.endswith(_CACHE_OFFSETS):
        return ZERO_POINT_KIND
    return None


def kinds_by_name(snapshot: Snapshot) -> dict[int, str]:
    """Return the rows that are named like such a tensor, each with its kind."""
    names = snapshot.catalog.name.tolist()
    return {row: kind for row, name in enumerate(names) if (kind := kind_by_name(name))}


def with_kinds(snapshot: Snapshot, kinds: Mapping[int, str]) -> Snapshot:
    column = snapshot.catalog.column("kind").copy()
    column[list(kinds)] = list(kinds.values())
    return snapshot.with_columns(kind=column)


def flaw_of(tensor: Tensor, kind: str) -> str | None:
    """Say what no model can run with, in words that follow the tensor's name."""
    if isinstance(tensor, Undecodable) or tensor.dtype.kind not in ("int", "float"):
        return "cannot be read as real numbers"
    if not tensor.numel:
        return "is empty"
    for values in decoded_blocks(tensor):
        if not np.isfinite(values).all():
            return "is not finite"
        if kind == SCALE_KIND and not (values > 0).all():
            return "is not positive"
    return None
