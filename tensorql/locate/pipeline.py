"""The stages of `locate` lead from two runtimes to a conclusion."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tensorql.connection import Connection
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import MIB
from tensorql.locate.alignment import align
from tensorql.locate.anchors import names_weights
from tensorql.locate.by_token import align_tokens, in_one_pass, tokens_of
from tensorql.locate.end_to_end import RealCalls
from tensorql.locate.gradients import track_gradients, with_backward_passes
from tensorql.locate.results import pair_results, recorded_results
from tensorql.locate.rows import Finding
from tensorql.locate.runs import Run, Runner
from tensorql.locate.selection import Selection
from tensorql.locate.settings import settings_that_differ, weights_and_settings
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Plan
from tensorql.locate.verdict import Conclusion, conclude
from tensorql.locate.weight_pairs import pair_weights
from tensorql.locate.weights import prove_weights
from tensorql.runtimes.runtime import Runtime
from tensorql.trace.precision import Precision

_SMALL_RUN = 32 * MIB


def compare(
    runner: Runner,
    reference: Runtime | Snapshot,
    port: Runtime,
    declared: Precision,
    selection: Selection,
    db: Connection | None = None,
    grads: bool = False,
) -> Conclusion:
    """`db` is where the reference's run is to be kept."""
    if grads:
        track_gradients(runner, reference, port)
    # Each side is recorded before it is called untouched, since recording sees which parameters it writes to.
    port_run = runner.record(port, "recording the port", Plan())
    port_names = frozenset(port_run.trace.catalog.name)
    if isinstance(reference, Runtime):
        runtime = reference
        # An engine's names may mean other steps than the same names do in the reference.
        reference_run = _outline(runner, runtime, frozenset() if names_weights(port_run) else port_names)
    else:
        runtime = None
        reference_run = Run(reference, recorded_results(reference))
    is_engine = names_weights(reference_run) or names_weights(port_run)
    if not is_engine:
        port_run = _with_steps_of(runner, port, port_run, reference_run)
    port_results = port_run.results
    if runtime is None and {leaf.name for leaf in reference_run.results} <= port_names:
        port_results = reference_run.results
    compares_arguments = bool(runtime and runtime.can_change_arguments and port.can_change_arguments)
    needs_every_result = port.gives_every_result and (runtime is None or runtime.gives_every_result)
    results = pair_results(
        reference_run.results, port_results, selection.excludes, compares_arguments, needs_every_result
    )
    ours = weights_and_settings(runtime) if runtime else None
    theirs = weights_and_settings(port) if ours else None
    weight_pairs = (
        pair_weights(ours, theirs, runner.session.scanner(), is_engine) if ours and theirs else None
    )
    settings = settings_that_differ(ours, theirs) if ours and theirs else []
    anchoring = weight_pairs.pairs if weight_pairs and is_engine else []
    tokens = None if is_engine else tokens_of(reference_run, port_run)
    if tokens:
        alignment = align_tokens(tokens, results)
    else:
        alignment = align(runner, reference_run, port_run, port, results, anchoring)
    alignment = alignment.without(
        selection.left_out(reference_run.trace, runtime) - results.port_names.keys()
    )
    if grads:
        assert runtime is not None
        reference_run, port_run, alignment = with_backward_passes(
            runner, (runtime, port), reference_run, alignment, results, selection
        )
        tokens = tokens and tokens_of(reference_run, port_run)
    if tokens:
        runs = reference_run, port_run
        reference_run, port_run, alignment = in_one_pass(runner, (runtime, port), runs, tokens, alignment)
    reference_call = runner.call(runtime, reference_run) if runtime else None
    port_call = runner.call(port, port_run)
    if db is not None:
        db.ingest(reference_run.values, "locate_reference", replace=True)  # It borrows no weight yet.
    weights = prove_weights(weight_pairs, runtime, port, declared)
    weights.wrong = [pair for pair in weights.wrong if selection.chooses_module(pair.module, runtime)]
    sides = Sides(
        runner,
        runtime,
        port,
        reference_run,
        port_run,
        alignment,
        results,
        weights,
        declared,
        settings,
        tokens,
    )
    conclusion = conclude(sides, RealCalls(sides, reference_call, port_call))
    if conclusion.has_departed and port.compiled:
        from tensorql.locate.narrowing import narrowed  # It loads torch.

        judge = partial(_origins, runner, declared, grads)
        conclusion.faults = narrowed(port, conclusion.faults[0], judge) or conclusion.faults
    return conclusion


def _origins(
    runner: Runner, declared: Precision, grads: bool, reference: Runtime, port: Runtime
) -> list[Finding]:
    conclusion = compare(runner, reference, port, declared, Selection(None, None), grads=grads)
    return conclusion.faults or conclusion.imprecise


def _outline(runner: Runner, reference: Runtime, port_names: frozenset[str]) -> Run:
    """A sound port is judged without the reference's own values, so a large run does not keep them yet."""
    record = partial(runner.record, reference, "recording the reference")
    run = record(Plan(expected=port_names, room=_SMALL_RUN))
    return replace(run, again=lambda: record(Plan(expected=port_names)))


def _with_steps_of(runner: Runner, port: Runtime, port_run: Run, reference_run: Run) -> Run:
    """A module's argument is a step only where code computed it. A port that lacks the code needs it."""
    ours = frozenset(reference_run.trace.catalog.name)
    theirs = set(port_run.trace.catalog.name)
    lacking = [name.removesuffix(":input") for name in ours - theirs if name.endswith(":input")]
    if any(name in theirs and port.module(name.partition("@")[0]) is not None for name in lacking):
        return runner.record(port, "recording the port", Plan(expected=ours))
    return port_run
