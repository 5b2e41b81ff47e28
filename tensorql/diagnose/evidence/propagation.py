"""Error passes from row to row of a recorded run, by the rule that `diff` and `locate` use too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

import numpy as np

from tensorql.answer.summary import TraceVerdict
from tensorql.core.catalog import NULL
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, EQUAL, NONFINITE
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.names.roles import is_model_input
from tensorql.trace.dumps import Pairs
from tensorql.trace.origins import UNREAD, Blame, Evidence, find_origins
from tensorql.trace.verdict import verdict_of

_NOT_COMPUTED = ("param", "buffer", "constant")


@dataclass
class Propagation:
    inherited_from: dict[int, str] = field(default_factory=dict)
    """Where the errors of a row's inputs explain its own, this names the row at which those began."""
    origins: set[int] = field(default_factory=set)
    inputs: set[int] = field(default_factory=set)
    """`inputs` holds the rows of the model's inputs."""
    verdict: TraceVerdict | None = None
    """`verdict` is that on the rows as `why` has paired them."""


def propagation(verifier: Verifier, errors: Mapping[int, float], pairs: Pairs) -> Propagation:
    """`errors` has the `rel_l2` that each linked row passes on, and `pairs` gives its two tensors."""
    join = verifier.join
    found = Propagation(inputs={row for row in errors if is_model_input(join.catalog.name[row])})
    if not join.ref.catalog.ordered:
        return found
    kinds = join.catalog.column("kind")
    evidence = Evidence.of(verifier.comparison, [])
    begun = set()
    for row, error in sorted(errors.items()):
        evidence.status[row] = _status_of(error)
        evidence.error[row] = error
        evidence.epsilon[row] = max(evidence.epsilon[row], *(tensor.dtype.epsilon for tensor in pairs(row)))
        # A dump marks every operator's arguments as inputs; only those before any output are the model's.
        if kinds[row] not in ("input", *_NOT_COMPUTED):
            begun.add(verifier.place(row))
        elif kinds[row] == "input" and verifier.place(row) not in begun:
            found.inputs.add(row)
    origins = find_origins(join, evidence, pairs)
    for row in (row for row in errors if kinds[row] not in _NOT_COMPUTED):
        if origins.blame[row] == Blame.BORN:
            found.origins.add(row)
        elif origins.inherited_from[row] != NULL:
            found.inherited_from[row] = join.catalog.name[origins.inherited_from[row]]
    if not (evidence.status == UNREAD).any():
        found.verdict = verdict_of(join, origins, np.arange(len(join)))
    return found


def _status_of(error: float) -> int:
    if error == np.inf:
        return NONFINITE
    return DIFFERS if error else EQUAL
