"""How error passes from row to row of a recorded run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tensorql.aggregations.diff_metrics import ORIGIN_GROWTH
from tensorql.diagnose.verifier import Verifier

_NOT_COMPUTED = ("param", "buffer", "constant")


@dataclass
class Propagation:
    inherited_from: dict[int, str] = field(default_factory=dict)
    """For rows whose error has not grown, the earlier row at which the error last did."""
    origins: dict[int, float] = field(default_factory=dict)
    """For the other rows that have error, the largest before them."""
    inputs: set[int] = field(default_factory=set)
    """The model's inputs."""


def propagation(verifier: Verifier, errors: Mapping[int, float]) -> Propagation:
    """`errors` has the `rel_l2` that each row passes on."""
    catalog, found = verifier.join.catalog, Propagation()
    found.inputs = {row for row in errors if catalog.name[row].startswith("input:")}
    kinds, begun, worst = catalog.column("kind"), set(), dict[Hashable, tuple[float, str]]()
    for row in sorted(errors) if verifier.join.ref.catalog.ordered else ():
        run, error = verifier.place(row), errors[row]
        if kinds[row] in _NOT_COMPUTED:
            continue
        # A dump marks every operator's arguments as inputs; only those before any output are the model's.
        if kinds[row] != "input":
            begun.add(run)
        elif run not in begun:
            found.inputs.add(row)
        level, origin = worst.get(run, (0.0, ""))
        if level and error <= ORIGIN_GROWTH * level:
            found.inherited_from[row] = origin
        elif error:
            found.origins[row] = level
        worst[run] = max(level, error), found.inherited_from.get(row, catalog.name[row])
    return found
