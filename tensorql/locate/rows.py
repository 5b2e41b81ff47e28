"""A finding is a row of `locate`: an origin, with its cause and what differs in its definition."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from tensorql.answer.answer import Table
from tensorql.connection import connect
from tensorql.core.boxes import long_sizes
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.reshape import reshaped

COLUMNS = (
    "name", "step", "op", "status", "rel_l2", "excess", "cause", "detail", "change", "port_name", "port_node",
    "phase", "position",
)  # fmt: skip


@dataclass(frozen=True)
class Finding:
    name: str
    step: int = 0
    op: str | None = None
    status: str = "differs"
    rel_l2: float | None = None
    excess: float | None = None
    cause: str = "unknown"
    detail: str | None = None
    change: str | None = None
    port_name: str | None = None
    port_node: str | None = None
    row: int = sys.maxsize
    """`row` is its place in execution order."""
    resembles: str | None = None
    phase: str = "forward"
    position: int | None = None
    positions: str | None = None
    """Where the sides are aligned by token, these give the first that is wrong, and all of them in words."""


def table_of(findings: Sequence[Finding]) -> Table:
    named = [replace(finding, port_name=finding.port_name or finding.name) for finding in findings]
    named = [replace(each, detail=_detail(each)) for each in named]
    return {column: [getattr(finding, column) for finding in named] for column in COLUMNS}


def _detail(finding: Finding) -> str | None:
    return (
        "; ".join(filter(None, (finding.detail, finding.positions and f"the error lies {finding.positions}")))
        or None
    )


def cause_of(ours: Tensor, theirs: Tensor) -> tuple[str, str | None]:
    """`why` sees this pair alone, so that it explains the step's own error."""
    if long_sizes(ours.shape) == long_sizes(theirs.shape):
        theirs = reshaped(theirs, ours.shape)
    with connect(os.devnull) as db:
        rows = db.query("why $ref $act with atol = 0", ref={"step": ours}, act={"step": theirs}).rows
    return (rows[0]["cause"], rows[0]["detail"]) if rows else ("unknown", None)
