"""Where the error of a trace is born: each row's error against what its inputs and rounding explain."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorql.aggregations.results import AggregateResults
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, NONFINITE, SHAPE, UNCHECKED
from tensorql.planner.comparison import Comparison
from tensorql.relational.join import Join
from tensorql.trace.lineage import Lineage, replayed_rows

UNREAD = EQUAL + 1
"""The status of a row whose values the statement did not read."""

FAULT_EXCESS = 3
"""Above this, rounding does not explain an error. Sound steps stay below 2 of a measured floor."""
_FAULT_EXCESS_OF_ESTIMATE = 6
"""Types alone may put the floor too low, so between the two the answer is unknown."""
_NARROW = 1e-4
"""Types with a larger epsilon are for storage: kernels sum in float32, and round once."""
_LEAST_FLOOR, _ESTIMATED_FLOOR = (0.25, 1), (0.5, 32)
"""In epsilons, of a narrow type and of a wide one. One rounding to nearest has a rel_l2 of 0.21."""
_OF_OTHER_KERNELS = 4
"""In epsilons of a wide type, what another library's sums and approximations may add to a measured floor."""
_OF_SEVERAL_INPUTS = 2
"""Attention and residual sums round more than a step with one input does, since their terms cancel."""
_MOST_BUILD_UP, MOST_ROUNDING = 256, 0.25
"""An error above this many estimated floors, or above this rel_l2, is never put down to rounding."""
_CANCELLED = 1e-5
"""A tensor this much smaller than its inputs may be nothing but their rounding."""

_EPSILONS = np.array([dtype.epsilon for dtype in DTYPES])


class Blame(IntEnum):
    """A row passes on the highest among itself and its inputs."""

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
    """One entry for each row of a join."""

    status: Array
    error: Array
    """rel_l2; infinite for a NaN, another shape, or a reference of zeros."""
    size: Array
    """The larger root mean square of the two sides."""
    floor: Array
    """The error of a known-good run, or NaN."""

    @staticmethod
    def of(whole: Comparison, scans: Iterable[tuple[Array, AggregateResults]]) -> Evidence:
        """From results with one row for each tensor, each with its rows of the join."""
        status = np.where(whole.comparable, UNREAD, whole.statuses)
        error, size, floor = np.full((3, len(status)), np.nan)
        for rows, results in scans:
            status[rows], error[rows] = results.status, _errors(results)
            norms = (np.ldexp(np.sqrt(results[f"sum_{s}{s}"]), results.power(s)) for s in "ra")
            size[rows] = np.maximum(*norms) / np.sqrt(results["n_compared"].clip(min=1))
            if good := results.baseline:
                floor[rows] = np.where(
                    (good.status > NONFINITE) & (_errors(good) < np.inf), good.rel_l2, np.nan
                )
        error[status == SHAPE] = np.inf
        return Evidence(status, error, size, for_other_kernels(floor, epsilons_of(whole.join)))


@dataclass(frozen=True)
class Origins:
    """One entry for each row of a join."""

    blame: Array
    excess: Array
    source: Array
    """For a `HIDDEN` row, the row that hides it; else NULL."""
    inherited_from: Array
    """For a row whose inputs' errors explain its own, the row where those began; else NULL."""
    evidence: Evidence
    replayed: bool

    @property
    def born(self) -> Array:
        """1, 0, or NaN for unknown."""
        return np.where(self.blame <= Blame.ONE_SIDED, 0.0, np.where(self.blame == Blame.BORN, 1.0, np.nan))


class _Inflow(NamedTuple):
    """What reaches a row from upstream."""

    blame: Blame = Blame.CLEAN
    source: int = NULL
    """The row that has that blame; among clean rows, the one with the largest error."""
    error: float = 0.0
    """The largest on the way. A tensor with outliers has a small rel_l2, and the next norm restores it."""
    epsilon: float = 0.0
    size: float = math.inf

    def merged(self, other: _Inflow) -> _Inflow:
        is_worse = other.blame > self.blame if self.blame else other.blame or other.error > self.error
        worse = other if is_worse else self
        errors, epsilons = (self.error, other.error), (self.epsilon, other.epsilon)
        return _Inflow(worse.blame, worse.source, max(errors), max(epsilons), min(self.size, other.size))


class _Step(NamedTuple):
    status: int
    error: float
    size: float
    floor: float
    epsilon: float
    """Of the coarser side's type; 0 for integers."""
    same_numel: bool


def epsilons_of(join: Join) -> Array:
    return np.maximum(*(_EPSILONS[join.dtype_codes(side)] for side in join.sides))  # type: ignore[no-any-return]


def least_floor(epsilon: float) -> float:
    """A measured floor can be 0 by luck, where another implementation would round."""
    return epsilon * _LEAST_FLOOR[epsilon < _NARROW]


def for_other_kernels(floors: Array, epsilons: Array) -> Array:
    """Floors that were measured with one implementation, as they hold for any."""
    return np.maximum(floors, np.where(epsilons < _NARROW, _OF_OTHER_KERNELS * epsilons, 0))


def estimated_floor(epsilon: float) -> float:
    return epsilon * _ESTIMATED_FLOOR[epsilon < _NARROW]


def most_rounding(epsilon: float) -> float:
    """The largest error that a whole run may build up, going by its type alone."""
    return min(_MOST_BUILD_UP * estimated_floor(epsilon), MOST_ROUNDING)


def find_origins(join: Join, evidence: Evidence, epsilons: Array | None = None) -> Origins:
    """A row's answer depends on the rows before it alone. `epsilons` stand in for those of the join."""
    n_rows, status = len(join), evidence.status
    if not (evidence.error > 0).any():  # Long equal traces are common, and need no walk.
        tests = [np.isin(status, (MISSING, EXTRA)), np.isin(status, (UNCHECKED, UNREAD))]
        found, none = np.select(tests, [Blame.ONE_SIDED, Blame.UNSEEN], Blame.CLEAN), np.full(n_rows, NULL)
        return Origins(
            found, np.where(found, np.nan, 0), none, none, evidence, bool(replayed_rows(join).any())
        )
    blames, excess, sources = [Blame.CLEAN] * n_rows, [0.0] * n_rows, [NULL] * n_rows
    lineage, inherited_from = Lineage.of(join), np.full(n_rows, NULL)
    replayed = bool(lineage.replayed.any())
    sizes = [join.of_side(side, join.side(side)[0].catalog.numel, NULL) for side in join.sides]
    columns = (
        *vars(evidence).values(),
        epsilons_of(join) if epsilons is None else epsilons,
        sizes[0] == sizes[1],
    )
    by_name: dict[tuple[object, str], _Inflow] = {}
    so_far: dict[object, _Inflow] = {}
    steps = map(_Step._make, zip(*(column.tolist() for column in columns)))
    for row, (step, name, lane, inputs) in enumerate(
        zip(steps, join.catalog.name, lineage.lane, lineage.inputs)
    ):
        earlier = inflow = so_far.get(lane, _Inflow())
        if inputs is not None:
            inflow = _Inflow()
            for feeding in inputs:  # A name that a view has changed could be any earlier row.
                inflow = inflow.merged(by_name.get((lane, feeding), earlier))
        several = replayed if inputs is None else len(inputs) > 1
        blame, excess[row] = _judge(step, inflow, _OF_SEVERAL_INPUTS if several else 1)
        if blame != Blame.BORN and 0 < step.error <= FAULT_EXCESS * inflow.error:
            inherited_from[row] = inflow.source
        source, sibling = inflow.source, lineage.sibling[row]
        if blame == Blame.BORN and sibling != NULL and blames[sibling] >= Blame.BORN:
            blame, source = Blame.HIDDEN, sibling if blames[sibling] == Blame.BORN else sources[sibling]
        blames[row], sources[row] = blame, source if blame == Blame.HIDDEN else NULL
        outflow = (
            _Inflow(epsilon=step.epsilon) if lineage.replayed[row] else _outflow(row, step, blame, inflow)
        )
        # A cache carries a tensor's error into the later steps.
        by_name[lane, name] = by_name.get((lane, name), outflow).merged(outflow)
        so_far[lane] = earlier.merged(outflow)._replace(size=outflow.size)
    return Origins(
        np.array(blames, int),
        np.array(excess),
        np.array(sources, int),
        inherited_from,
        evidence,
        replayed,
    )


def _judge(step: _Step, inflow: _Inflow, allowance: float) -> tuple[Blame, float]:
    """The row's blame, and its excess. `allowance` multiplies a floor that is only estimated."""
    if step.status in (MISSING, EXTRA):
        return Blame.ONE_SIDED, math.nan
    if step.status in (UNCHECKED, UNREAD):
        return Blame.UNSEEN, math.nan
    if step.error == 0:
        return Blame.CLEAN, 0.0
    measured, epsilon = not math.isnan(step.floor), step.epsilon and max(step.epsilon, inflow.epsilon)
    floor = max(step.floor, least_floor(epsilon)) if measured else allowance * estimated_floor(epsilon)
    explained = max(floor, inflow.error)
    excess = step.error / explained if 0 < explained < math.inf else 0.0 if explained else math.inf
    tolerated = FAULT_EXCESS * (floor if measured or inflow.blame else explained)
    if step.error <= (tolerated if measured else min(tolerated, most_rounding(epsilon))):
        return Blame.CLEAN, excess
    if inflow.blame >= Blame.UNSEEN:
        return Blame.HIDDEN, excess if inflow.blame == Blame.BORN else math.nan
    jumps = excess > (FAULT_EXCESS if measured else _FAULT_EXCESS_OF_ESTIMATE)
    if jumps and not _may_be_sound(step, inflow):
        return Blame.BORN, excess
    return Blame.HIDDEN if inflow.blame else Blame.UNSURE, excess


def _may_be_sound(step: _Step, inflow: _Inflow) -> bool:
    """Cases in which a sound step has a large relative error."""
    if step.status == SHAPE:
        return step.same_numel  # Another layout.
    if step.status == NONFINITE:
        return False
    if not step.epsilon:  # Rounding can change an argmax.
        return inflow.error > 0 or inflow.epsilon > _NARROW
    return math.isnan(step.floor) and _is_cancelled(step, inflow)


def _is_cancelled(step: _Step, inflow: _Inflow) -> bool:
    return step.error > MOST_ROUNDING and step.size < _CANCELLED * inflow.size < math.inf


def _outflow(row: int, step: _Step, blame: Blame, inflow: _Inflow) -> _Inflow:
    if blame == Blame.ONE_SIDED or (blame == Blame.UNSURE and _is_cancelled(step, inflow)):
        return inflow
    size = step.size if step.epsilon and step.size > 0 else math.inf
    if step.status == EQUAL:
        return _Inflow(epsilon=step.epsilon, size=size)
    own_blame = Blame.CLEAN if blame == Blame.HIDDEN else blame
    own = _Inflow(own_blame, row, 0.0 if math.isnan(step.error) else step.error, step.epsilon, size)
    return inflow._replace(epsilon=0.0, size=math.inf).merged(own)


def _errors(results: AggregateResults) -> Array:
    return np.where((results.status == NONFINITE) | results.meaningless, np.inf, results.rel_l2)
