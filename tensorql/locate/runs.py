"""Each run of a side starts from the same model, arguments and random numbers, and leaves them unchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.capture.names import with_parts
from tensorql.capture.replay import like
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.execution.session import Session
from tensorql.formats.live import tensor_of
from tensorql.language.ast import Clauses
from tensorql.locate.perturbation import shaken
from tensorql.locate.tape import NOT_KEPT, Key, Plan, Tape, TapeRecorder
from tensorql.locate.token_runs import TokenRuns
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.relational.join import pair
from tensorql.runtimes.randomness import RandomState
from tensorql.runtimes.results import Leaf, argument_leaves, fingerprint, leaves_of
from tensorql.runtimes.runtime import Arguments, Runtime

if TYPE_CHECKING:
    from tensorql.runtimes.torch.backward import Backward

RAISED_WHILE = "raised while"
"""This starts the note that an error of a model gets."""
Change = Callable[[Tensor], Array | None]
"""A `Change` gives other values for a float argument, or None to leave it alone."""


@dataclass(frozen=True)
class Run:
    trace: Snapshot
    results: list[Leaf] = field(default_factory=list)
    """`results` holds what the call returned, and then the arguments that it changed."""
    facts: dict[Key, dict[str, Any]] = field(default_factory=dict)
    again: Callable[[], Run] | None = None
    """`again` repeats the run, and keeps every value."""

    @cached_property
    def values(self) -> Snapshot:
        """Return the trace with all its values. That costs a run if they were not kept at first."""
        is_outline = NOT_KEPT in self.trace.catalog.column("problem").tolist()
        return self.again().trace if self.again and is_outline else self.trace


@dataclass
class Runner:
    session: Session
    tape: Tape
    arguments: Arguments
    random_state: RandomState
    announce: Callable[[str, int], None]
    """`announce` is told what the next run is for, and how many came before it."""
    n_runs: int = 0
    bytes_read: int = 0
    backwards: dict[Runtime, Backward] = field(default_factory=dict)
    """`backwards` has the sides whose runs go on into the backward pass."""
    token_runs: dict[Runtime, TokenRuns] = field(default_factory=dict)
    """`token_runs` has the sides that are aligned by token."""

    def call(self, side: Runtime, recorded: Run) -> Run:
        """Call a side untouched, and keep only its results. Those that were recorded alike are shared."""
        return self._run(side, "calling a model untouched", Plan(recorded.trace), None, is_recorded=False)

    def record(self, side: Runtime, purpose: str, plan: Plan, change: Change | None = None) -> Run:
        try:
            return self._run(side, purpose, plan, change, is_recorded=True)
        except RuntimeError:
            if not side.can_retry():
                raise
        return self._run(side, purpose, plan, change, is_recorded=True)

    def compare(self, ref: Snapshot, act: Snapshot) -> tuple[Comparison, AggregateResults]:
        """A NaN that the reference has too is not born in the port."""
        options = Options(equal_nan=True, shapes="squeeze")
        comparison = Comparison.bind(pair(ref, act), Clauses(), options, [])
        scanner = self.session.scanner()
        results = scanner.aggregate(comparison, [options.differences])
        self.bytes_read += scanner.bytes_read
        return comparison, results

    def _run(self, side: Runtime, purpose: str, plan: Plan, change: Change | None, is_recorded: bool) -> Run:
        self.announce(purpose, self.n_runs)
        self.n_runs += 1
        by_token = self.token_runs.get(side) if is_recorded else None
        recorder = (by_token.recorder if by_token else TapeRecorder)(self.tape, plan)
        arguments = side.own_copy(self.arguments if change is None else _changed(self.arguments, change))
        names = side.parameter_names()
        before = {leaf.name: fingerprint(part) for leaf, part in argument_leaves(arguments, names)}
        backward = self.backwards.get(side)
        with self._leaving_no_trace(side), ExitStack() as stack:
            if backward:
                size = plan.shake_of_saved
                of_saved = partial(_changed_part, shaking(size, plan.seed)) if size else None
                arguments = stack.enter_context(
                    backward.tracking(arguments, recorder if is_recorded else None, of_saved)
                )
            with noting(purpose):
                returned = side.record(recorder, arguments) if is_recorded else side.call(arguments)
            results = list(leaves_of(side.result_name, returned))
            for leaf, part in argument_leaves(arguments, names):
                if fingerprint(part) != before.get(leaf.name):
                    results.append((leaf, part))
            # A result may be a view of the model's state, so it is copied before that is put back.
            for leaf, part in results:
                if leaf.text is None and not recorder.has(leaf.name):
                    recorder.record(leaf.name, part, kind="output")
            leaves = [leaf for leaf, _ in results]
            if backward:
                with noting(f"{purpose}, in the backward pass"):
                    leaves += backward.gradients({leaf.name: part for leaf, part in results}, recorder)
        trace, facts = recorder.finish()
        if by_token:
            trace, facts = by_token.joined(self.tape, trace, facts)
        return Run(trace, leaves, facts)

    @contextmanager
    def _leaving_no_trace(self, side: Runtime) -> Iterator[None]:
        self.random_state.seed()
        try:
            yield
        finally:
            side.restore()


@contextmanager
def noting(purpose: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, TensorQLError):
            error.add_note(f"{RAISED_WHILE} {purpose}")
        raise


def shaking(size: float, seed: int = 0) -> Change:
    rng = np.random.default_rng(seed)
    return lambda tensor: shaken(tensor, size, rng)


def _changed(arguments: Arguments, change: Change) -> Arguments:
    return with_parts(arguments, lambda _, part: _changed_part(change, part))


def _changed_part(change: Change, part: Any) -> Any:
    array = change(tensor_of(part)) if np.ndim(getattr(part, "shape", 0)) else None
    return part if array is None else like(part, array)
