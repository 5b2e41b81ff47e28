"""Which step of the port is which step of the reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session

RunPort = Callable[[Snapshot | None], Snapshot]
"""Runs the port and gives its whole trace: freely, or replayed against a snapshot that has its names."""


@dataclass(frozen=True)
class Alignment:
    replay: Snapshot
    """The reference's tensors under the port's names and in its layouts."""
    as_reference: Callable[[Snapshot], Snapshot]
    """Puts any trace of the port under the reference's names and layouts. Unpaired rows stay, and `node`,
    `op` and `replayed` are kept. It must take a trace in which only the outputs have values."""
    view: str | None = None
    """The steps that do the same in a query, for `summary.view`."""


def align(state: Session, reference: Snapshot, outline: Snapshot, run_port: RunPort) -> Alignment:
    """`outline` is a free run of the port, with every name, type and shape, but values for outputs only.

    `run_port` costs a run and the space for its trace, so it is for when names do not settle the matter.
    """
    return Alignment(reference, lambda trace: trace)
