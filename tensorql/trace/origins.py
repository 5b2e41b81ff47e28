"""One rule says where the error of a trace is born, for `locate`, `diff` and `why`.

Each row's error is held against its noise, and against the errors of the rows that feed it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.records import dataclass
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, NONFINITE, SHAPE, UNCHECKED
from tensorql.planner.comparison import Comparison
from tensorql.relational.join import Join
from tensorql.trace.dumps import Dumps, Pairs
from tensorql.trace.gradients import Witnesses, parameter_modules
from tensorql.trace.lineage import Lineage, replayed_rows
from tensorql.trace.precision import FAULT_EXCESS, GROSS_ERROR, Precision, precision_named

UNREAD = EQUAL + 1
"""This is the status of a row whose values the statement did not read."""

_DOUBT_OF_AN_ESTIMATE = 2
"""Types alone may put the noise too low, so up to this many times the limit the answer is unknown."""
_OF_SEVERAL_INPUTS = 2
"""Attention and residual sums round more than a step with one input does, since their terms cancel."""
_MOST_BUILD_UP = 85
"""A whole run builds up no more than this many allowances of one step."""
_CANCELLED = 1e-5
"""A tensor this much smaller than its inputs may be nothing but their rounding."""
_EPSILONS = np.array([dtype.epsilon for dtype in DTYPES])


class Blame(IntEnum):
    """A row passes on the highest blame among itself and its inputs."""

    CLEAN = 0
    ONE_SIDED = 1
    UNSURE = 2
    """Its error may be rounding or a fault."""
    UNSEEN = 3
    """Its values were not read, or cannot be."""
    BORN = 4
    HIDDEN = 5
    """It is downstream of an `UNSURE`, `UNSEEN` or `BORN` row, which may explain its error."""


@dataclass(frozen=True)
class Evidence:
    """`Evidence` has one entry for each row of a join."""

    status: Array
    error: Array
    """An error is a rel_l2. It is infinite for a NaN, another shape, or a reference of zeros."""
    size: Array
    """A size is the larger root mean square of the two sides."""
    noise: Array
    """`noise` was measured, on the port or on a known-good run. It is NaN where it was not."""
    epsilon: Array
    """An epsilon is that of the coarser side's arithmetic, or 0 for integers."""
    is_declared: bool = False
    """`is_declared` says that the user has stated the precision, so that no coarser one is suspected."""
    is_of_every_step: bool = False
    """`is_of_every_step` says that a backward pass has rows for its steps, beside its parameters."""

    @staticmethod
    def of(whole: Comparison, scans: Iterable[tuple[Array, AggregateResults]]) -> Evidence:
        """Gather results that have one row for each tensor. Each comes with its rows of the join."""
        status = np.where(whole.comparable, UNREAD, whole.statuses)
        error, size, noise = np.full((3, len(status)), np.nan)
        for rows, results in scans:
            status[rows] = results.status
            error[rows] = _errors(results)
            norms = [np.ldexp(np.sqrt(results[f"sum_{side}{side}"]), results.power(side)) for side in "ra"]
            size[rows] = np.maximum(*norms) / np.sqrt(results["n_compared"].clip(min=1))
            if good := results.baseline:
                is_known = (good.status > NONFINITE) & (_errors(good) < np.inf)
                noise[rows] = np.where(is_known, good.rel_l2, np.nan)
        error[status == SHAPE] = np.inf
        epsilon = _epsilons_of(whole.join)
        if declared := whole.options.precision:
            epsilon = np.where(epsilon > 0, np.maximum(epsilon, precision_named(declared).epsilon), 0)
        return Evidence(status, error, size, noise, epsilon, declared is not None)


def _errors(results: AggregateResults) -> Array:
    return np.where((results.status == NONFINITE) | results.meaningless, np.inf, results.rel_l2)


def _epsilons_of(join: Join) -> Array:
    epsilons = np.zeros(len(join))
    for side in join.sides:
        epsilons = np.maximum(epsilons, _EPSILONS[join.dtype_codes(side)])
        catalog = join.side(side)[0].catalog
        if "precision" in catalog.optional:
            names = join.of_side(side, catalog.column("precision"), None).tolist()
            epsilons = np.maximum(epsilons, [precision_named(name).epsilon if name else 0 for name in names])
    return epsilons


@dataclass(frozen=True)
class Origins:
    """`Origins` has one entry for each row of a join."""

    blame: Array
    excess: Array
    source: Array
    """`source` gives the row that hides a `HIDDEN` one, and is otherwise NULL."""
    inherited_from: Array
    """Where the errors of a row's inputs explain its own, this is the row at which those began."""
    evidence: Evidence
    replayed: bool
    unplaced: Mapping[int, str] = field(default_factory=dict)
    """`unplaced` has the gradients that an unrecorded step has made wrong, and says where that lies."""

    @property
    def born(self) -> Array:
        """Return 1, 0, or NaN for unknown."""
        is_born = np.where(self.blame == Blame.BORN, 1.0, np.nan)
        return np.where(self.blame <= Blame.ONE_SIDED, 0.0, is_born)


def most_rounding(precision: Precision) -> float:
    """Return the largest error that a whole run may build up, going by its arithmetic alone."""
    return min(_MOST_BUILD_UP * precision.allowance, GROSS_ERROR)


@dataclass(frozen=True)
class _Inflow:
    """An `_Inflow` is what reaches a row from upstream."""

    blame: Blame = Blame.CLEAN
    source: int = NULL
    """`source` is the row that has that blame. Among clean rows, it is the one with the largest error."""
    error: float = 0.0
    """This is the largest on the way: a tensor with outliers has a small rel_l2, and a norm restores it."""
    epsilon: float = 0.0
    size: float = math.inf

    def merged(self, other: _Inflow) -> _Inflow:
        if self.blame or other.blame:
            worse = other if other.blame > self.blame else self
        else:
            worse = other if other.error > self.error else self
        error = max(self.error, other.error)
        epsilon = max(self.epsilon, other.epsilon)
        return _Inflow(worse.blame, worse.source, error, epsilon, min(self.size, other.size))


class _Step(NamedTuple):
    status: int
    error: float
    size: float
    noise: float
    epsilon: float
    has_same_numel: bool


def find_origins(join: Join, evidence: Evidence, pairs: Pairs | None = None) -> Origins:
    """A row's answer depends on the rows before it alone."""
    if (evidence.error > 0).any():
        return _Walk(join, evidence, pairs).origins()
    # Long equal traces are common, and need no walk.
    tests = [np.isin(evidence.status, (MISSING, EXTRA)), np.isin(evidence.status, (UNCHECKED, UNREAD))]
    blames = np.select(tests, [Blame.ONE_SIDED, Blame.UNSEEN], Blame.CLEAN)
    none = np.full(len(join), NULL)
    return Origins(blames, np.where(blames, np.nan, 0), none, none, evidence, bool(replayed_rows(join).any()))


class _Walk:
    """A `_Walk` judges the rows in execution order."""

    def __init__(self, join: Join, evidence: Evidence, pairs: Pairs | None) -> None:
        self._join = join
        self._evidence = evidence
        self._lineage = Lineage.of(join)
        self._is_replayed = bool(self._lineage.replayed.any())
        self._dumps = Dumps(join, pairs)
        self._kinds = join.catalog.column("kind")
        self._clean_peers: set[Hashable] = set()
        self._by_name: dict[tuple[object, str], _Inflow] = {}
        self._so_far: dict[object, _Inflow] = {}
        self._forward: dict[object, _Inflow] = {}
        self._learnt: dict[object, _Inflow] = {}
        self._modules = {} if evidence.is_of_every_step else parameter_modules(join)
        self._siblings: dict[Hashable, list[int]] = {}
        for row, module in self._modules.items():
            self._siblings.setdefault(module, []).append(row)

    def origins(self) -> Origins:
        n_rows = len(self._join)
        blames = np.zeros(n_rows, int)
        excess = np.zeros(n_rows)
        sources = np.full(n_rows, NULL)
        inherited_from = np.full(n_rows, NULL)
        errors = np.zeros(n_rows)
        for row, step in enumerate(self._steps()):
            inflow = self._inflow(row)
            step = self._at_the_scale_of_its_module(row, step)
            errors[row] = step.error
            step, blame, excess[row] = self._judged(row, step, inflow)
            if blame != Blame.BORN and 0 < step.error <= FAULT_EXCESS * inflow.error:
                inherited_from[row] = inflow.source
            sibling = self._lineage.sibling[row]
            if blame == Blame.BORN and sibling != NULL and blames[sibling] >= Blame.BORN:
                # One call has one fault, however many of its outputs show it.
                blame = Blame.HIDDEN
                sources[row] = sibling if blames[sibling] == Blame.BORN else sources[sibling]
            elif blame == Blame.HIDDEN:
                sources[row] = inflow.source
            blames[row] = blame
            self._pass_on(row, step, blame, inflow)
        witnesses = Witnesses(self._join, self._lineage, self._modules, errors)
        unplaced = {}
        for row in (row for row in self._modules if blames[row] == Blame.BORN):
            noise = (
                errors[row] / excess[row]
                if excess[row] < np.inf
                else Precision(self._evidence.epsilon[row], "").allowance
            )
            if place := witnesses.unplaced(row, noise, self._dumps.is_multiple(row)):
                unplaced[row] = place
                blames[row] = Blame.UNSURE
        return Origins(blames, excess, sources, inherited_from, self._evidence, self._is_replayed, unplaced)

    def _at_the_scale_of_its_module(self, row: int, step: _Step) -> _Step:
        """The gradient of a bias that has no effect, such as that of attention's keys, is only rounding."""
        if row not in self._modules or not step.error > GROSS_ERROR or step.status <= NONFINITE:
            return step
        largest = max(max(self._dumps.sizes(each)) for each in self._siblings[self._modules[row]])
        least, most = sorted(self._dumps.sizes(row))
        is_rounding = least < Precision(step.epsilon, "").allowance * largest
        return step._replace(error=min(step.error, most / largest)) if is_rounding else step

    def _steps(self) -> Iterable[_Step]:
        join = self._join
        evidence = self._evidence
        ours, theirs = (join.of_side(side, join.side(side)[0].catalog.numel, NULL) for side in join.sides)
        columns = (
            evidence.status,
            evidence.error,
            evidence.size,
            evidence.noise,
            evidence.epsilon,
            ours == theirs,
        )
        return map(_Step._make, zip(*(column.tolist() for column in columns)))

    def _inflow(self, row: int) -> _Inflow:
        lane = self._lineage.lane[row]
        earlier = self._so_far.get(lane, _Inflow())
        if (inputs := self._lineage.inputs[row]) is None:
            return earlier
        # A gradient depends on the whole forward pass, and the next forward pass on every gradient.
        inflow = (self._forward if row in self._modules else self._learnt).get(lane, _Inflow())
        inflow = _Inflow() if self._is_of_an_update(row) else inflow
        for name in inputs:
            # A name that a view has changed could be any earlier row.
            inflow = inflow.merged(self._by_name.get((lane, name), earlier))
        return inflow

    def _judged(self, row: int, step: _Step, inflow: _Inflow) -> tuple[_Step, Blame, float]:
        """Return the step with its real precision, its blame and its excess."""
        inputs = self._lineage.inputs[row]
        has_several = self._is_replayed if inputs is None else len(inputs) > 1
        widening = _OF_SEVERAL_INPUTS if has_several else 1
        blame, excess = _judge(step, inflow, widening)
        is_estimated = math.isnan(step.noise) and step.epsilon > 0 and step.status > NONFINITE
        if is_estimated and blame > Blame.CLEAN and inflow.blame < Blame.UNSEEN:
            step = step._replace(epsilon=max(step.epsilon, self._dumps.real_precision(row).epsilon))
            blame, excess = _judge(step, inflow, widening)
            if blame == Blame.BORN and self._may_be_coarser_arithmetic(row, step, inflow):
                blame = Blame.HIDDEN if inflow.blame else Blame.UNSURE
        if blame == Blame.CLEAN and step.error < math.inf:
            self._clean_peers.add(self._dumps.peers(row))
        return step, blame, excess

    def _may_be_coarser_arithmetic(self, row: int, step: _Step, inflow: _Inflow) -> bool:
        """A dump does not say that its weights were quantised, or that its products were taken in TF32.

        That would show as noise, from the first step of a kind on.
        """
        if self._is_of_an_update(row):
            # Adam takes a whole step whatever a gradient's size, and so can magnify rounding without limit.
            return inflow.error > 0
        if row in self._modules and self._lineage.inputs[row] is not None:
            # A capture knows its arithmetic. But a gradient is a sum that cancels, and may keep few digits.
            is_coarse = Precision(step.epsilon, "").is_narrow and (
                step.error < GROSS_ERROR or self._lineage.inputs[row]
            )
            return bool(is_coarse and not self._dumps.is_multiple(row))
        if self._evidence.is_declared or self._dumps.peers(row) in self._clean_peers:
            return False
        return step.error < GROSS_ERROR / 2 and self._dumps.may_be_noise(row)

    def _is_of_an_update(self, row: int) -> bool:
        inputs = self._lineage.inputs[row] or ()
        return self._kinds[row] in ("param", "buffer") and any(name.endswith(":grad") for name in inputs)

    def _pass_on(self, row: int, step: _Step, blame: Blame, inflow: _Inflow) -> None:
        if self._lineage.replayed[row]:
            outflow = _Inflow(epsilon=step.epsilon)
        else:
            outflow = _outflow(row, step, blame, inflow)
        lane = self._lineage.lane[row]
        key = lane, self._join.catalog.name[row]
        # A cache carries a tensor's error into the later steps.
        self._by_name[key] = self._by_name.get(key, outflow).merged(outflow)
        self._so_far[lane] = replace(self._so_far.get(lane, _Inflow()).merged(outflow), size=outflow.size)
        if blame > Blame.ONE_SIDED and (row in self._modules or self._is_of_an_update(row)):
            unbounded = replace(outflow, error=math.inf, epsilon=0.0, size=math.inf)
            self._learnt[lane] = self._learnt.get(lane, _Inflow()).merged(unbounded)
        if self._modules and row not in self._modules:
            self._forward[lane] = replace(self._forward.get(lane, _Inflow()).merged(outflow), size=math.inf)


def _judge(step: _Step, inflow: _Inflow, widening: float) -> tuple[Blame, float]:
    """Return the row's blame and its excess. `widening` multiplies noise that is only estimated."""
    if step.status in (MISSING, EXTRA):
        return Blame.ONE_SIDED, math.nan
    if step.status in (UNCHECKED, UNREAD):
        return Blame.UNSEEN, math.nan
    if step.error == 0:
        return Blame.CLEAN, 0.0
    is_measured = not math.isnan(step.noise)
    if is_measured:
        noise = max(step.noise, Precision(step.epsilon, "").floor)
        tolerated = FAULT_EXCESS * noise
        least_jump = FAULT_EXCESS
    else:
        precision = Precision(step.epsilon and max(step.epsilon, inflow.epsilon), "")
        noise = widening * precision.allowance / FAULT_EXCESS
        # Noise builds up from step to step, but an error that is in doubt stays so.
        built_up = 0 if inflow.blame else inflow.error
        tolerated = min(FAULT_EXCESS * max(noise, built_up), most_rounding(precision))
        least_jump = FAULT_EXCESS * _DOUBT_OF_AN_ESTIMATE
    excess = _ratio(step.error, max(noise, inflow.error))
    if step.error <= tolerated:
        return Blame.CLEAN, excess
    if inflow.blame >= Blame.UNSEEN:
        return Blame.HIDDEN, excess if inflow.blame == Blame.BORN else math.nan
    if excess > least_jump and (is_measured or not _may_be_sound(step, inflow)):
        return Blame.BORN, excess
    return Blame.HIDDEN if inflow.blame else Blame.UNSURE, excess


def _ratio(error: float, explained: float) -> float:
    if explained == math.inf:
        return 0.0
    return error / explained if explained else math.inf


def _may_be_sound(step: _Step, inflow: _Inflow) -> bool:
    """Tell the cases in which a sound step has a large relative error."""
    if step.status == SHAPE:
        return step.has_same_numel  # It may have another layout.
    if step.status == NONFINITE:
        return False
    if not step.epsilon:  # Rounding can change an argmax.
        return inflow.error > 0 or Precision(inflow.epsilon, "").is_narrow
    return _is_cancelled(step, inflow)


def _is_cancelled(step: _Step, inflow: _Inflow) -> bool:
    return step.error > GROSS_ERROR and step.size < _CANCELLED * inflow.size < math.inf


def _outflow(row: int, step: _Step, blame: Blame, inflow: _Inflow) -> _Inflow:
    if blame == Blame.ONE_SIDED or (blame == Blame.UNSURE and _is_cancelled(step, inflow)):
        return inflow
    size = step.size if step.epsilon and step.size > 0 else math.inf
    if step.status == EQUAL:
        return _Inflow(epsilon=step.epsilon, size=size)
    own_blame = Blame.CLEAN if blame == Blame.HIDDEN else blame
    error = 0.0 if math.isnan(step.error) else step.error
    if blame == Blame.UNSURE and not step.epsilon and step.status > NONFINITE:
        error = math.inf  # Another choice, such as a router's, may change what follows by any amount.
    own = _Inflow(own_blame, row, error, step.epsilon, size)
    return replace(inflow, epsilon=0.0, size=math.inf).merged(own)
