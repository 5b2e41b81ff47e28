"""With `grads`, the pairs of the forward pass are carried over to its gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorql.capture.names import GRAD_INPUT, Path, gradient_name, parts_of
from tensorql.core.catalog import NULL, Catalog
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.diagnose.fix.align import alignment as alignment_of_weights
from tensorql.diagnose.fix.terms import viewed
from tensorql.diagnose.pipeline import Context
from tensorql.formats.live import tensor_of
from tensorql.formats.live_torch import is_torch_tensor
from tensorql.locate.alignment import Alignment
from tensorql.locate.end_to_end import results_of
from tensorql.locate.perturbation import is_continuous
from tensorql.locate.results import ResultPairs, pair_gradients
from tensorql.locate.runs import Run, Runner
from tensorql.locate.selection import Selection
from tensorql.locate.step_pairs import StepPair
from tensorql.locate.tape import Plan
from tensorql.planner.options import Options
from tensorql.runtimes.runtime import Arguments, Runtime

if TYPE_CHECKING:
    from tensorql.runtimes.torch.backward import Backward


def track_gradients(runner: Runner, reference: Runtime | Snapshot, port: Runtime) -> None:
    """From here on both sides keep their graphs, as they do in training."""
    for role, side in (("reference", reference), ("port", port)):
        if not isinstance(side, Runtime) or not side.track_gradients():
            hint = "give torch modules, or functions of torch tensors"
            raise TensorQLError(
                f"grads=True needs a backward pass, and the {role} has none to run", hints=[hint]
            )
        from tensorql.runtimes.torch.backward import Backward  # It loads torch.

        runner.backwards[side] = Backward(side, _differentiable(runner.arguments))


def _differentiable(arguments: Arguments) -> set[Path]:
    """Return the keys of those that require a gradient, or else of all floats but masks and positions."""
    tensors = {keys: part for keys, part in parts_of(arguments) if hasattr(part, "shape")}
    required = {keys for keys, part in tensors.items() if is_torch_tensor(part) and part.requires_grad}
    return required or {keys for keys, part in tensors.items() if is_continuous(tensor_of(part))}


def with_backward_passes(
    runner: Runner,
    sides: Sequence[Runtime],
    run: Run,
    alignment: Alignment,
    results: ResultPairs,
    selection: Selection,
) -> tuple[Run, Run, Alignment]:
    """Return each side's free run with its backward pass, and all pairs. `results` gains the gradients."""
    reference, port = sides
    ours, theirs = (runner.backwards[side] for side in sides)
    ours.seeded = _seeded(run, results)
    theirs.seeded = [results.port_names[name] for name in ours.seeded]
    _convert_parameters(runner, ours, theirs)
    record = partial(runner.record, reference, "recording the reference's gradients")
    run = record(Plan(expected=frozenset(alignment.port_names)))
    reached = set(run.trace.catalog.name)
    if reached.isdisjoint(map(gradient_name, ours.seeded)):
        message = "grads=True finds no gradient: no result of the reference depends on a parameter or a float"
        raise TensorQLError(message, hints=["return the scores or the loss, and do not use torch.no_grad"])
    possible = list(_gradient_pairs(alignment, ours.markable))
    # A gradient that one side cuts off is 0 there, so each side is told which ones the other has.
    expected = {
        *alignment.port_names.values(),
        *(pair.port for pair in possible if pair.reference in reached),
    }
    port_run = runner.record(port, "recording the port's gradients", Plan(expected=frozenset(expected)))
    of_port = set(port_run.trace.catalog.name)
    pairs = [pair for pair in possible if pair.port in of_port]
    if not reached.issuperset(pair.reference for pair in pairs):
        run = record(Plan(expected=frozenset({*alignment.port_names, *(pair.reference for pair in pairs)})))
    before = set(results.port_names)
    parameters = [side.parameters() for side in sides]
    pair_gradients(results, (run.results, port_run.results), parameters, selection.excludes)
    pairs += [StepPair(name, partner) for name, partner in results.port_names.items() if name not in before]
    return run, port_run, Alignment(run.trace.catalog, port_run.trace.catalog, (*alignment.pairs, *pairs))


def _seeded(run: Run, results: ResultPairs) -> list[str]:
    """Name the loss if there is one, and otherwise every result that is made of floats."""
    leaves = [leaf for leaf in run.results if results.is_required(leaf.name)]
    tensors = results_of(run.trace, [leaf.name for leaf in leaves])
    floats = [leaf for leaf in leaves if leaf.name in tensors and tensors[leaf.name].dtype.inexact]
    losses = [leaf for leaf in floats if leaf.keys[-1:] == ("loss",)]
    losses = losses or [leaf for leaf in floats[:1] if tensors[leaf.name].numel == 1]
    return [leaf.name for leaf in losses or floats]


def _convert_parameters(runner: Runner, ours: Backward, theirs: Backward) -> None:
    """Whatever puts the port's weights in the reference's layout does the same for their gradients."""
    shapes = [{(name, each.shape) for name, each in side.parameters.items()} for side in (ours, theirs)]
    if shapes[0] <= shapes[1] or shapes[1] <= shapes[0]:
        return
    reference = _snapshot_of(ours.parameters)
    port = _snapshot_of(theirs.parameters)
    if steps := alignment_of_weights(reference, port, runner.session.scanner(), Options(), Context()).steps:
        theirs.converted = partial(viewed, steps=steps, ref=reference)


def _snapshot_of(tensors: Mapping[str, Any]) -> Snapshot:
    return Snapshot.of(list(tensors), list(map(tensor_of, tensors.values())))


def _gradient_pairs(alignment: Alignment, names: set[str]) -> Iterator[StepPair]:
    ours = _classes_of_modules(alignment.reference)
    theirs = _classes_of_modules(alignment.port)
    calls: dict[str, StepPair] = {}
    for pair in alignment.pairs:
        if (name := gradient_name(pair.reference)) in names:
            yield replace(pair, reference=name, port=gradient_name(pair.port), repeats=(), of=pair.reference)
        # Two modules that give the same step take the same arguments only if they are of one kind.
        are_modules = pair.reference in ours and pair.port in theirs
        if are_modules and (pair.reference == pair.port or ours[pair.reference] == theirs[pair.port]):
            calls[pair.reference.partition(":")[0]] = pair
    for name in sorted(names):
        call, _, rest = name.partition(":")
        if rest.partition(":")[0] == GRAD_INPUT and (of_call := calls.get(call)):
            yield StepPair(name, f"{of_call.port.partition(':')[0]}:{rest}", of=of_call.reference)


def _classes_of_modules(catalog: Catalog) -> dict[str, str]:
    """Give each step that a module returns the name of its class."""
    is_returned = (catalog.column("kind") == "output") & (catalog.column("slot") != NULL)
    return dict(zip(catalog.name[is_returned], catalog.column("op")[is_returned]))
