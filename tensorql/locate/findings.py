"""The rows of `locate`: each origin, with the cause of its own error and what differs in its definition."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorql.answer.answer import Table
from tensorql.connection import connect
from tensorql.core.catalog import NULL
from tensorql.core.statuses import NONFINITE, STATUSES
from tensorql.core.tensor import Tensor
from tensorql.relational.join import Join
from tensorql.runtimes.side import ModelSide
from tensorql.trace.origins import Blame, Origins
from tensorql.views.operations.reshape import reshaped


def origin_rows(join: Join, origins: Origins) -> list[int]:
    """A fault that is born again at each step is listed at its first."""
    first: dict[str, int] = {}
    for row in np.flatnonzero(origins.blame == Blame.BORN).tolist():
        first.setdefault(join.catalog.name[row], row)
    return list(first.values())


def describe(
    join: Join, origins: Origins, rows: list[int], reference: ModelSide | None, port: ModelSide
) -> Table:
    evidence, at = origins.evidence, np.array(rows, np.int64)
    compared = evidence.status[at] > NONFINITE
    causes = [_cause(join, row) for row in rows]
    return {
        **join.identifiers(at),
        "op": join.catalog.column("op")[at].tolist(),
        "status": [STATUSES[code] for code in evidence.status[at].tolist()],
        "rel_l2": np.where(compared, evidence.error[at], np.array(None)).tolist(),
        "excess": np.where(compared, origins.excess[at], np.array(None)).tolist(),
        "cause": [cause["cause"] for cause in causes],
        "detail": [cause["detail"] for cause in causes],
        "change": [_change(join, row, reference, port) for row in rows],
    }


def places_in_port(join: Join, rows: list[int], port_names: Mapping[str, str]) -> Table:
    return {
        "port_name": [port_names.get(name, name) for name in join.catalog.name[rows].tolist()],
        "port_node": join.act.catalog.column("node")[join.act_rows[rows]].tolist(),
    }


def _cause(join: Join, row: int) -> dict[str, Any]:
    """`why` sees this pair alone, so that it explains the step's own error."""
    ref: Tensor = join.ref.tensor(int(join.ref_rows[row]))
    act: Tensor = join.act.tensor(int(join.act_rows[row]))
    act, name = reshaped(act, ref.shape) if act.numel == ref.numel else act, join.catalog.name[row]
    with connect(os.devnull) as db:
        found = db.query("why $ref $act with atol = 0", ref={name: ref}, act={name: act}).rows
    return found[0] if found else {"cause": "unknown", "detail": None}


def _change(join: Join, row: int, reference: ModelSide | None, port: ModelSide) -> str | None:
    node = join.ref.catalog.column("node")[join.ref_rows[row]]
    port_node = join.act.catalog.column("node")[join.act_rows[row]] if join.act_rows[row] != NULL else None
    ours = reference.module(node) if reference and node else None
    theirs = port.module(port_node) if port_node else None
    found = []
    if ours is not None and theirs is not None:
        from tensorql.locate.module_differences import module_differences  # It loads torch.

        found = module_differences(ours, theirs)
    if not join.catalog.name[row].endswith(":input") or not node:
        return "; ".join(found) or None
    owner = f"in the code of {'the model' if node == 'output' else node} itself"
    return f"{owner}: {'; '.join(found)}" if found else owner
