"""Which step of the port is which step of the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session
from tensorql.locate.step_pairs import as_reference, for_replay, names_settle_it
from tensorql.locate.step_search import StepSearch
from tensorql.trace.graph import TraceGraph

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
    port_names: Mapping[str, str] = field(default_factory=dict)
    """By the reference's name, where they were paired by their values."""


def align(state: Session, reference: Snapshot, outline: Snapshot, run_port: RunPort) -> Alignment:
    """`outline` is a free run of the port, with every name, type and shape, but values for outputs only.

    `run_port` costs a run and the space for its trace, so it is for when names do not settle the matter.
    """
    ours, theirs = graphs = TraceGraph(reference.catalog), TraceGraph(outline.catalog)
    if not len(ours) or names_settle_it(*graphs):
        return Alignment(reference, lambda trace: trace)
    search = StepSearch(reference, outline.catalog, graphs, run_port)
    pairs = search.pairs()
    apart = {pair.reference for pair in pairs} if search.trusts_names else set(ours.names)
    renamed = partial(as_reference, reference.catalog, pairs, apart & set(theirs.names))
    port_names = {pair.reference: pair.port for pair in pairs}
    return Alignment(for_replay(reference, outline.catalog, pairs), renamed, port_names=port_names)
