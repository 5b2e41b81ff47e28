"""How error passes from row to row of a recorded run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.statuses import DIFFERS, EQUAL, NONFINITE
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.trace.origins import Blame, Evidence, epsilons_of, find_origins

_NOT_COMPUTED = ("param", "buffer", "constant")


@dataclass
class Propagation:
    inherited_from: dict[int, str] = field(default_factory=dict)
    """For rows whose inputs' errors explain their own, the row at which those began."""
    origins: set[int] = field(default_factory=set)
    """The rows where error is born."""
    inputs: set[int] = field(default_factory=set)
    """The model's inputs."""


def propagation(
    verifier: Verifier, errors: Mapping[int, float], epsilons: Mapping[int, float]
) -> Propagation:
    """`errors` has the `rel_l2` that each row passes on, and `epsilons` the precision of its pair."""
    join, found = verifier.join, Propagation()
    found.inputs = {row for row in errors if join.catalog.name[row].startswith("input:")}
    if not join.ref.catalog.ordered:
        return found
    kinds, begun = join.catalog.column("kind"), set()
    evidence, all_epsilons = Evidence.of(verifier.comparison, []), epsilons_of(join)
    for row in sorted(errors):
        run, error = verifier.place(row), errors[row]
        evidence.status[row] = NONFINITE if error == np.inf else DIFFERS if error else EQUAL
        evidence.error[row], all_epsilons[row] = error, epsilons.get(row, all_epsilons[row])
        # A dump marks every operator's arguments as inputs; only those before any output are the model's.
        if kinds[row] not in ("input", *_NOT_COMPUTED):
            begun.add(run)
        elif kinds[row] == "input" and run not in begun:
            found.inputs.add(row)
    origins = find_origins(join, evidence, all_epsilons)
    for row in (row for row in errors if kinds[row] not in _NOT_COMPUTED):
        if origins.blame[row] == Blame.BORN:
            found.origins.add(row)
        elif origins.inherited_from[row] != NULL:
            found.inherited_from[row] = join.catalog.name[origins.inherited_from[row]]
    return found
