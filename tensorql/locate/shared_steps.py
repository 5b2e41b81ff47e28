"""Some rows have one name in two torch runs, and yet need not be the same step."""

from __future__ import annotations

from tensorql.core.catalog import NULL, Catalog


def renumbered_steps(reference: Catalog, port: Catalog) -> set[str]:
    """Name such rows. The output of their module still shows any fault in them."""
    ours = _functions(reference)
    theirs = _functions(port)
    # Functions are numbered as they come, so one more `mul` shifts the names of all that follow.
    renumbered = [call for call in ours if call in theirs and ours[call] != theirs[call]]
    return {name for call in renumbered for name in (*ours[call], *theirs[call])}


def _functions(catalog: Catalog) -> dict[str, list[str]]:
    """List the functions that each call of a module ran, in the first step that has the call."""
    found: dict[str, list[str]] = {}
    first_step: dict[str, int] = {}
    steps = catalog.column("step")
    ops = catalog.column("op")
    slots = catalog.column("slot")
    for row in catalog.default_order.tolist():
        call, _, rest = catalog.name[row].partition(":")
        is_function = rest.partition("@")[0] == ops[row] and slots[row] == NULL
        if is_function and first_step.setdefault(call, steps[row]) == steps[row]:
            found.setdefault(call, []).append(catalog.name[row])
    return found
