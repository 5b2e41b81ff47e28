"""Two recorded runs that hold the same tokens in other shapes are read as one pass on those tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorql.answer.summary import Aligned
from tensorql.core.dtypes import dtype_named
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Undecodable
from tensorql.core.units import counted
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import LogicalTokens
from tensorql.trace.precision import FAULT_EXCESS, precision_of
from tensorql.trace.tokens.alignment import TokenAlignment, aligned_by_token

_UNPAIRED = "input:unpaired_tokens"


def align_by_token(statement: ast.Statement, binder: Binder) -> bool:
    """Have the binder read the statement's snapshots as aligned ones, or return False."""
    ref, act = (binder.snapshot(node) for node in statement.snapshots)
    if (tokens := aligned_by_token(ref.snapshot, act.snapshot)) is None:
        return False
    ours, theirs = _joined(tokens)
    place_of = partial(_place_of, tokens, (ours, theirs))
    binder.stand_ins[id(statement.snapshots[0])] = LogicalTokens(ours, ref, place_of)
    binder.stand_ins[id(statement.snapshots[1])] = LogicalTokens(theirs, act, place_of)
    if statement.against:
        good = binder.snapshot(statement.against)
        if of_good := aligned_by_token(ref.snapshot, good.snapshot):
            binder.stand_ins[id(statement.against)] = LogicalTokens(_joined(of_good)[1], good, place_of)
    binder.summary.aligned = Aligned(None, by_token=_described(tokens))
    if tokens.of_layout:
        names = some_of(sorted(tokens.of_layout))
        binder.warnings.append(f"not compared, since they depend on where the tokens lie: {names}")
    if unfit := [name for name in ours.catalog.name if name in tokens.unfit]:
        binder.warnings.append(f"missing, since the actual's do not line up by token: {some_of(unfit)}")
    return True


def _joined(tokens: TokenAlignment) -> list[Snapshot]:
    found = []
    for side, left_out in enumerate((tokens.of_layout, tokens.of_layout | tokens.unfit)):
        joined, _ = tokens.layout(side).join(tokens.traces[side])
        found.append(joined.take(np.flatnonzero([name not in left_out for name in joined.catalog.name])))
    if n_unpaired := tokens.passes[0].n_real - len(tokens.pairs.positions):
        # What the actual lacks of the reference must fail a gate, as a tensor that it lacks does.
        stand_in = Undecodable(dtype_named("int64"), (n_unpaired,), "only the reference has these tokens")
        row = Snapshot.of([_UNPAIRED], [stand_in], seq=[0], step=0, kind="input")
        found[0] = Snapshot.concat([row, found[0].with_columns(seq=found[0].catalog.seq + 1)])
    return found


def _described(tokens: TokenAlignment) -> str:
    pairs = tokens.pairs
    text = f"{counted(len(pairs.positions), 'token')} in {counted(int(pairs.sequences[-1]) + 1, 'sequence')}"
    for role, passes in zip(("reference", "actual"), tokens.passes):
        if n_more := passes.n_real - len(pairs.positions):
            text += f"; {counted(n_more, 'more token')} of the {role} not compared"
    return text


def _place_of(tokens: TokenAlignment, sides: Sequence[Snapshot], name: str) -> str | None:
    rows = [np.flatnonzero(side.catalog.name == name) for side in sides]
    if not all(map(len, rows)):
        return None
    ours, theirs = (side.tensor(int(own[0])) for side, own in zip(sides, rows))
    noise = FAULT_EXCESS * max(precision_of(ours.dtype), precision_of(theirs.dtype)).allowance
    if not len(wrong := tokens.wrong_pairs(name, ours, theirs, noise)):
        return None
    misplacement = tokens.misplacement(name, "actual")
    return "; ".join(filter(None, (f"the error lies {tokens.place_of(wrong)}", misplacement)))
