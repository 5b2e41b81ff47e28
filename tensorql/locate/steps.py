"""Each step is judged on the same inputs on both sides, by the cheapest evidence that settles it.

1. An error within a few roundings of the step's type needs no more.
2. Nor does one within what shaking the step's inputs by one rounding does to it. That takes one run.
3. For the rest, the port's own noise is measured. That takes four.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.capture.names import parts_of
from tensorql.core.boxes import long_sizes
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL, NONFINITE
from tensorql.core.tensor import Tensor
from tensorql.formats.live import tensor_of
from tensorql.locate.declared import Declared, declared_precisions
from tensorql.locate.noise import Measurement, inputs_of, measure, nudged_steps
from tensorql.locate.perturbation import GENTLE_NUDGE, NUDGES, Nudge
from tensorql.locate.runs import shaking
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Key, Plan, tensors_by_key
from tensorql.planner.comparison import Comparison
from tensorql.trace.lineage import replayed_rows
from tensorql.trace.origins import most_rounding
from tensorql.trace.parts import ErrorProfile, Scale, magnitudes, row_blocks
from tensorql.trace.precision import FAULT_EXCESS, GROSS_ERROR
from tensorql.trace.ties import NEAREST_SCORES, is_tie

Outcome = Literal["noise", "tie", "imprecise", "fault", "unmeasured"]
"""A step is `unmeasured` if its error is beyond its floor, and nothing can be run that would tell why."""


@dataclass(eq=False)
class Step:
    """A `Step` is a paired tensor whose two sides are not equal."""

    key: Key
    row: int
    ours: Tensor
    theirs: Tensor
    declared: Declared
    outcome: Outcome = "noise"

    @property
    def name(self) -> str:
        return self.key[0]


@dataclass(eq=False)
class FloatStep(Step):
    undefined_rows: Array | None = None
    scale: Scale = field(init=False)
    error: ErrorProfile = field(init=False)
    response: ErrorProfile | None = None
    """`response` is what shaking the inputs by one floor does to the step."""
    measurement: Measurement | None = None

    def __post_init__(self) -> None:
        self.scale = Scale(self.ours, self.theirs.dtype, ignored=self.undefined_rows)
        self.error = self.scale.profile(self.theirs)
        if self.error.rel_l2 == np.inf:  # A reference of zeros has no scale of its own.
            least = max(float(magnitudes(block).mean()) for block in row_blocks(self.theirs))
            self.scale = Scale(self.ours, self.theirs.dtype, ignored=self.undefined_rows, least=least)
            self.error = self.scale.profile(self.theirs)

    @property
    def floor(self) -> float:
        return self.declared.types.floor

    @property
    def noises(self) -> list[ErrorProfile]:
        found = self.response, self.measurement and self.measurement.noise
        return [profile for profile in found if profile]

    @property
    def excess(self) -> float:
        """Return how many times the noise the error is, or what persists of it once that is known."""
        error = self.measurement.persistent if self.measurement else self.error
        return np.inf if self.error.is_broken else error.excess(self.floor, *self.noises)

    def differs_where_undefined(self) -> bool:
        if self.undefined_rows is None:
            return False
        whole = Scale(self.ours, self.theirs.dtype).profile(self.theirs)
        return whole.rel_l2 > FAULT_EXCESS * max(self.error.rel_l2, self.floor)

    def is_explained(self, error: ErrorProfile) -> bool:
        """Tell whether the declared arithmetic can give this much error in this step."""
        allowance = self.declared.arithmetic.allowance * self.declared.n_terms**0.5
        responses = [self.response.scaled(allowance / self.floor)] if self.response else []
        if self.measurement and (levels := self.declared.arithmetic.n_levels):
            # Integer codes share a scale with their neighbours, so they err as a nudge does: by the largest.
            responses.append(self.measurement.response.scaled(2 / levels / NUDGES[0].share))
        return not error.is_broken and error.excess(allowance, *responses) <= 1


@dataclass(frozen=True)
class Judged:
    values: Snapshot
    """`values` is the free run whose tensors both sides were fed."""
    comparison: Comparison
    results: AggregateResults
    steps: list[Step]

    @cached_property
    def fed(self) -> set[str]:
        """Name the steps after which the run went on with the given values."""
        join = self.comparison.join
        return set(join.catalog.name[replayed_rows(join)].tolist())

    def having(self, *outcomes: Outcome) -> list[Step]:
        return [step for step in self.steps if step.outcome in outcomes]


def judge_steps(sides: Sides, values: Snapshot) -> Judged:
    judged = compare_steps(sides, values)
    floats = [step for step in judged.steps if isinstance(step, FloatStep)]
    for step in floats:
        if step.error.is_broken:
            step.outcome = "fault"
    doubtful = [step for step in floats if step.outcome == "noise" and step.excess > FAULT_EXCESS]
    # A shake of float32's size explains nothing of a kernel that rounds to integers.
    shakeable = (
        step for step in doubtful if step.declared.types.is_narrow or not step.declared.arithmetic.n_levels
    )
    _measure_responses(sides, judged, list(shakeable))
    doubtful = [step for step in doubtful if step.excess > FAULT_EXCESS]
    _measure_noise(sides, judged, doubtful)
    for step in doubtful:
        step.outcome = _outcome(sides, step)
    for other in judged.steps:
        if not isinstance(other, FloatStep):
            other.outcome = _outcome_of_integers(sides, judged, other)
    return judged


def compare_steps(sides: Sides, values: Snapshot, unfed: Collection[str] = ()) -> Judged:
    """Return every step's error, with nothing judged yet."""
    comparison, results = sides.runner.compare(*sides.traces_on(values, unfed))
    join = comparison.join
    declared = declared_precisions(sides, join)
    numbers = join.catalog.column("step").tolist()
    steps: list[Step] = []
    for row in np.flatnonzero((results.status >= NONFINITE) & (results.status != EQUAL)).tolist():
        key = join.catalog.name[row], numbers[row]
        ours = join.ref.tensor(int(join.ref_rows[row]))
        theirs = join.act.tensor(int(join.act_rows[row]))
        is_float = ours.dtype.inexact and ours.dtype.kind == theirs.dtype.kind
        is_other_form = ours.dtype.inexact != theirs.dtype.inexact and not sides.results.is_required(key[0])
        if is_other_form:  # One side's mask holds truth values, and the other's numbers to add.
            continue
        if is_float:
            undefined = None if key[0] in sides.results.port_names else sides.undefined_rows(key, ours.shape)
            steps.append(FloatStep(key, row, ours, theirs, declared[row], undefined_rows=undefined))
        else:
            steps.append(Step(key, row, ours, theirs, declared[row]))
    return Judged(values, comparison, results, steps)


def _measure_responses(sides: Sides, judged: Judged, steps: list[FloatStep]) -> None:
    if not steps:
        return
    size = max(step.floor for step in steps)
    names = {step.name for step in steps}
    left_alone = sides.alignment.port_names.keys() - inputs_of(sides, names, judged.fed)
    plan = Plan(judged.values, names.__contains__, lambda row: 0 if row.name in left_alone else size)
    plan = replace(plan, shake_of_saved=size if names & sides.alignment.gradients else 0)
    shaken = tensors_by_key(sides.run_either("shaking the steps' inputs", plan, shaking(size)))
    for step in steps:
        if (tensor := shaken.get(step.key)) and _has_shape(tensor, step):
            still = step.ours if sides.reference else step.theirs
            step.response = step.scale.change(tensor, still).scaled(step.floor / size)


def _measure_noise(sides: Sides, judged: Judged, steps: list[FloatStep]) -> None:
    if sides.reference is None:
        return
    so_far: dict[Key, list[Tensor]] = {step.key: [] for step in steps}
    unsettled = steps
    for nudge in NUDGES:
        _add_nudge(sides, judged, unsettled, nudge, so_far)
        # A few values can persist by chance. That matters only where the step would otherwise pass.
        unsettled = [
            step for step in unsettled if step.excess > FAULT_EXCESS and step.is_explained(step.error)
        ]
    drowned = [step for step in steps if _is_drowned(step)]
    _add_nudge(sides, judged, drowned, GENTLE_NUDGE, {step.key: [] for step in drowned})


def _add_nudge(
    sides: Sides, judged: Judged, steps: list[FloatStep], nudge: Nudge, so_far: dict[Key, list[Tensor]]
) -> None:
    if not steps:
        return
    found = nudged_steps(sides, judged.values, judged.fed, [step.key for step in steps], nudge)
    for step in steps:
        if step.key in found and all(_has_shape(tensor, step) for tensor in found[step.key]):
            so_far[step.key] += found[step.key]
            step.measurement = measure(step.scale, step.theirs, so_far[step.key])


def _is_drowned(step: FloatStep) -> bool:
    """Noise that is far above the error itself came with the nudge, and says nothing of that error."""
    if step.measurement is None or step.excess > FAULT_EXCESS or step.is_explained(step.error):
        return False
    return step.measurement.noise.typical_excess(step.floor, step.error) > FAULT_EXCESS


def _has_shape(tensor: Tensor, step: Step) -> bool:
    return long_sizes(tensor.shape) == long_sizes(step.ours.shape)


def _outcome(sides: Sides, step: FloatStep) -> Outcome:
    if step.measurement is None:
        return "unmeasured"
    if step.excess <= FAULT_EXCESS:
        return "noise" if step.is_explained(step.error) else "imprecise"
    # A model that takes integers and shows no steps has noise that nothing here can reach.
    is_sealed = sides.results.is_required(step.name) and not any(noise.rel_l2 for noise in step.noises)
    is_slight = step.error.excess(most_rounding(step.declared.arithmetic)) <= 1
    return "unmeasured" if is_sealed and is_slight else "fault"


def _outcome_of_integers(sides: Sides, judged: Judged, step: Step) -> Outcome:
    tolerance = step.declared.arithmetic.allowance
    for scores in _floats_before(sides, judged, step):
        if (verdict := is_tie(scores, step.ours, step.theirs, tolerance)) is not None:
            return "tie" if verdict else "fault"
    # Rounding can change a few of the integers that are worked out from floats, but not most.
    is_rare = _n_unequal(step) < GROSS_ERROR * step.ours.numel
    return (
        "unmeasured"
        if is_rare and (step.declared.arithmetic.epsilon or not step.declared.is_known)
        else "fault"
    )


def _n_unequal(step: Step) -> int:
    blocks = zip(row_blocks(step.ours), row_blocks(step.theirs))
    return sum(
        int(np.count_nonzero(ours != theirs)) if ours.shape == theirs.shape else ours.size
        for ours, theirs in blocks
    )


def _floats_before(sides: Sides, judged: Judged, step: Step) -> Iterator[Tensor]:
    join = judged.comparison.join
    rows = [row for row in join.ref_rows[: step.row].tolist() if row >= 0 and join.ref.catalog.readable[row]]
    floats = [row for row in reversed(rows) if join.ref.catalog.dtype(row).kind == "float"]
    yield from map(join.ref.tensor, floats[:NEAREST_SCORES])
    yield from (tensor_of(part) for _, part in parts_of(sides.runner.arguments) if hasattr(part, "shape"))
