"""A tensor whose type is narrower than its baseline's would loosen the default tolerance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorql.core.catalog import NULL
from tensorql.core.dtypes import DType
from tensorql.core.snapshot import Snapshot
from tensorql.formats.safetensors.writer import SafetensorsWriter
from tensorql.language import ast
from tensorql.planner.filter import select_rows
from tensorql.relational.join import pair
from tensorql.relational.unseen import names_in

_BY_DEFAULT_TOLERANCE = {"status", "n_mismatch", "mismatch_pct"}


def states_tolerance(expect: ast.Node, options: Mapping[str, Any]) -> bool:
    """Tell whether a check says itself how far the values may be off."""
    return "atol" in options or "rtol" in options or names_in(expect).isdisjoint(_BY_DEFAULT_TOLERANCE)


def narrowed(baseline: Snapshot, actual: Snapshot, where: ast.Node | None, compact: bool) -> list[str]:
    """Name each selected tensor that has lost precision or range, with its two types."""
    join = pair(baseline, actual)
    found = []
    for row in select_rows(join, where, []).tolist():
        if NULL in (join.ref_rows[row], join.act_rows[row]):
            continue
        recorded = baseline.catalog.dtype(join.ref_rows[row])
        obtained = actual.catalog.dtype(join.act_rows[row])
        # A full baseline widens the types that safetensors lacks. Their default tolerance is zero anyway.
        is_recordable = compact or SafetensorsWriter.holds(obtained, actual.catalog.shape[join.act_rows[row]])
        if is_recordable and _is_narrower(obtained, recorded):
            found.append(f"{join.catalog.name[row]} ({recorded} → {obtained})")
    return found


def _is_narrower(obtained: DType, recorded: DType) -> bool:
    if recorded.kind == "complex" and obtained.kind != "complex":
        return True
    if recorded.inexact:
        return (
            obtained.mantissa_bits < recorded.mantissa_bits or obtained.min_exponent > recorded.min_exponent
        )
    return _exact_bits(obtained) < _exact_bits(recorded)


def _exact_bits(dtype: DType) -> int:
    return 1 if dtype.kind == "bool" else dtype.bits
