"""These checks say what every runtime must do. Any test runner can call them.

Each of `CHECKS` takes a `Sample`, and raises `AssertionError` if the runtime falls short.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from tensorql.capture.recorder import WEIGHTS
from tensorql.connection import connect
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.locate.api import locate
from tensorql.locate.end_to_end import results_of
from tensorql.locate.runs import Run, Runner
from tensorql.locate.tape import Plan, Tape
from tensorql.plugin.samples import require, values
from tensorql.runtimes.randomness import RandomState
from tensorql.runtimes.registry import runtime_of
from tensorql.runtimes.results import is_result
from tensorql.runtimes.runtime import Arguments, Request, Runtime
from tensorql.trace.graph import TraceGraph, input_names
from tensorql.trace.parts import Scale
from tensorql.trace.precision import GROSS_ERROR
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import cast

__all__ = ["CHECKS", "Sample"]

_ATTENTION = (":query", ":key", ":value", ":attention")


@dataclass(frozen=True)
class Sample:
    reference: Any
    """`reference` is a torch module."""
    port: Any
    """`port` is a sound port of it, as a user would give that to `locate`."""
    args: Sequence[Any]
    module: str
    """`module` is the path of a module of the reference that has weights, and is not the last."""


@contextmanager
def _opened(sample: Sample) -> Iterator[tuple[Runner, Runtime]]:
    arguments = Arguments(tuple(sample.args), {})
    random_state = RandomState()
    runtime = runtime_of(sample.port, Request(arguments))
    require(runtime, "no runtime takes the port; is its entry point installed?")
    assert runtime
    try:
        with connect(os.devnull) as db, closing(Tape()) as tape, closing(runtime):
            yield Runner(db._state, tape, arguments, random_state, lambda purpose, n_runs: None), runtime
    finally:
        random_state.restore()


def _distance(first: Run, second: Run) -> float:
    names = [leaf.name for leaf in first.results]
    require(names, "the runtime returns no tensor")
    require(names == [leaf.name for leaf in second.results], "two runs return results of other names")
    ours, theirs = (results_of(run.trace, names) for run in (first, second))
    return max(Scale(ours[name]).profile(theirs[name]).rel_l2 for name in names)


def _inner_floats(trace: Snapshot) -> list[int]:
    catalog = trace.catalog
    rows = catalog.default_order.tolist()
    return [row for row in rows if catalog.dtype(row).kind == "float" and not is_result(catalog.name[row])]


def a_run_repeats_and_recording_changes_no_result(sample: Sample) -> None:
    with _opened(sample) as (runner, runtime):
        first, second = (runner.record(runtime, "recording", Plan()) for _ in range(2))
        names = [run.trace.catalog.name.tolist() for run in (first, second)]
        require(names[0] == names[1], "two runs have steps of other names")
        require(_distance(first, second) == 0, "two recorded runs return other values")
        distance = _distance(first, runner.call(runtime, first))
        require(
            distance < GROSS_ERROR / 10, f"the untouched call is off by {distance:.2g} from the recorded one"
        )


def the_trace_follows_the_schema(sample: Sample) -> None:
    with _opened(sample) as (runner, runtime):
        run = runner.record(runtime, "recording", Plan())
        weights = runtime.weights()
    catalog = run.trace.catalog
    require(_inner_floats(run.trace), "the runtime records no step but its results")
    require(catalog.readable.all(), "some steps hold values that cannot be read")
    graph = TraceGraph(catalog)
    for row, name in enumerate(catalog.name):
        for source in input_names(catalog, row):
            is_earlier = graph.index.get(source, len(graph)) < graph.index[name]
            require(is_earlier, f"'{name}' is fed by '{source}', which is no earlier step")
        if name.endswith(_ATTENTION):
            query = graph.shapes[graph.index[name.rpartition(":")[0] + ":query"]]
            require(catalog.shape[row][:-2] == query[:-2], f"'{name}' lacks the batch and heads of its query")
    known = set(weights.catalog.name.tolist()) if weights else set()
    for (name, _), facts in run.facts.items():
        named = facts.get(WEIGHTS, ())
        require(not named or known.intersection(named), f"'{name}' uses {named}, which weights() lacks")


def the_run_goes_on_with_what_tap_returns(sample: Sample) -> None:
    with _opened(sample) as (runner, runtime):
        free = runner.record(runtime, "recording", Plan())
        trace = free.trace
        require(
            _distance(free, runner.record(runtime, "replaying", Plan(trace))) == 0, "its own values change it"
        )
        graph = TraceGraph(trace.catalog)
        feeding = graph.upstream([graph.index[leaf.name] for leaf in free.results], ())
        rows = [row for row in _inner_floats(trace) if graph.index[trace.catalog.name[row]] in feeding]
        for row in rows[:: max(1, len(rows) // 16)]:
            tensor = trace.tensor(row)
            negated = cast(combined("*", tensor, -1), tensor.dtype)
            feed = trace.with_tensors({row: negated}).take(np.array([row]))
            replayed = runner.record(runtime, "replaying", Plan(feed))
            is_followed = _distance(free, replayed) != 0 or not values(tensor).any()
            require(is_followed, f"other values for '{trace.catalog.name[row]}' change no result")
        require(_distance(free, runner.record(runtime, "recording", Plan())) == 0, "a replay leaves a trace")


def a_sound_port_passes(sample: Sample) -> None:
    result = locate(sample.reference, sample.port, sample.args)
    require(result.passed, f"the sound port fails:\n{result}")


def a_fault_is_named_at_its_module_alone(sample: Sample) -> None:
    reference = copy.deepcopy(sample.reference)
    reference.get_submodule(sample.module).register_forward_hook(lambda module, args, output: output * 1.5)
    result = locate(reference, sample.port, sample.args)
    require(result.summary["origins"] == [sample.module], f"a fault in '{sample.module}' gives:\n{result}")


CHECKS: tuple[Callable[[Sample], None], ...] = (
    a_run_repeats_and_recording_changes_no_result,
    the_trace_follows_the_schema,
    the_run_goes_on_with_what_tap_returns,
    a_sound_port_passes,
    a_fault_is_named_at_its_module_alone,
)
