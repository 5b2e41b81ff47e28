"""Rows that have one name in two torch runs, and yet need not be the same step."""

from __future__ import annotations

from collections.abc import Hashable

from tensorql.core.catalog import NULL, Catalog
from tensorql.core.snapshot import Snapshot
from tensorql.locate.runs import rows_where


def shared_steps(reference: Snapshot, port: Snapshot) -> Snapshot:
    """`reference` without such rows. The output of their module still shows any fault in them."""
    ours, theirs = _functions(reference.catalog), _functions(port.catalog)
    port_shapes = dict(zip(port.catalog.name.tolist(), zip(port.catalog.shape, port.catalog.numel)))
    catalog, kept = reference.catalog, []
    for row, (name, shape, numel) in enumerate(zip(catalog.name, catalog.shape, catalog.numel)):
        call = _call_of(catalog, row)
        # Functions are numbered as they come, so one more `mul` shifts the names of all that follow.
        renumbered = call in ours and call in theirs and ours[call] != theirs[call]
        other_shape, other_numel = port_shapes.get(name, (shape, numel))
        reshaped = name.endswith(":input") and other_shape != shape and other_numel == numel
        kept.append(not renumbered and not reshaped)
    return rows_where(reference, kept)


def _functions(catalog: Catalog) -> dict[Hashable, list[str]]:
    """The functions that each call of a module ran in the first step that has it."""
    found: dict[Hashable, list[str]] = {}
    first_step: dict[Hashable, int] = {}
    steps = catalog.column("step")
    for row in catalog.default_order.tolist():
        if (call := _call_of(catalog, row)) and first_step.setdefault(call, steps[row]) == steps[row]:
            found.setdefault(call, []).append(catalog.name[row])
    return found


def _call_of(catalog: Catalog, row: int) -> str | None:
    """None unless the row is a function's."""
    call, _, rest = catalog.name[row].partition(":")
    is_function = "op" in catalog.optional and rest.partition("@")[0] == catalog.optional["op"][row]
    return (
        call
        if is_function and ("slot" not in catalog.optional or catalog.optional["slot"][row] == NULL)
        else None
    )
