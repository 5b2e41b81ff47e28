"""The real calls decide. Once every step is sound, two things are left to show.

1. Each side returns the same untouched as it does while it is recorded.
2. The results of the two sides are no further apart than the steps' noise adds up to.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import field, replace
from functools import cache

import numpy as np

from tensorql.answer.cells import rounded
from tensorql.capture.recorder import Row
from tensorql.core.boxes import long_sizes
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.locate.runs import Run, shaking
from tensorql.locate.sides import Sides
from tensorql.locate.steps import FloatStep, Judged
from tensorql.locate.tape import Plan, rows_where, tensors_by_key
from tensorql.trace.parts import ErrorProfile, Scale, difference, row_blocks
from tensorql.trace.precision import EXACT, GROSS_ERROR, Precision, precision_named, precision_of

_MOST_EXCESS = 4
"""Whole runs round less alike than single steps do."""
_MOST_SHAKES = 3
_ADDING_UP = "adding up the steps' noise"
_SOUND_STEPS = "no single step is at fault, yet end to end"
Results = Mapping[str, Tensor]


@dataclass(frozen=True)
class Departure:
    """A `Departure` is a result that the untouched call gives otherwise than the recorded one."""

    name: str
    recorded: Tensor
    untouched: Tensor
    side: str
    excess: float
    rel_l2: float | None


@dataclass
class EndToEnd:
    departures: list[Departure] = field(default_factory=list)
    doubt: str | None = None
    ties: list[str] = field(default_factory=list)


def results_of(trace: Snapshot, names: Sequence[str]) -> dict[str, Tensor]:
    """Return these tensors of a trace, from the first step that has each."""
    wanted = set(names)
    found: dict[str, Tensor] = {}
    for (name, _), tensor in tensors_by_key(trace).items():
        if name in wanted:
            found.setdefault(name, tensor)
    return found


class RealCalls:
    def __init__(self, sides: Sides, reference_call: Run | None, port_call: Run) -> None:
        self._sides = sides
        untouched = sides.alignment.as_reference(port_call.trace)
        names = [*sides.results.port_names, *untouched.catalog.name]
        self._ours = results_of(sides.reference_run.trace, names)
        self._theirs = results_of(sides.port_trace, names)
        self._our_real = results_of(reference_call.trace, names) if reference_call else self._ours
        self._their_real = results_of(untouched, names)
        self._error = cache(_error)
        self._port_names = set(_reference_names(sides))
        self._paired = [
            name for name in sides.results.port_names if _can_compare(self._ours, self._theirs, name)
        ]

    def rel_l2(self) -> float | None:
        """Return the largest error of a result that is made of floats, or NaN if one is broken."""
        ours = {**self._ours, **self._our_real}
        theirs = {**self._theirs, **self._their_real}
        names = [name for name in self._sides.results.port_names if self._sides.results.is_required(name)]
        names = [name for name in names if name not in self._sides.results.gradients]
        floats = [
            name for name in names if _can_compare(ours, theirs, name) and _are_floats(ours, theirs, name)
        ]
        errors = [self._error(ours[name], theirs[name]) for name in floats]
        if any(error.is_broken for error in errors):
            return np.nan
        return max((error.rel_l2 for error in errors), default=None)

    def are_equal(self) -> bool:
        pairs = [
            (self._our_real.get(name), self._their_real.get(name, self._theirs[name]))
            for name in self._paired
        ]
        return all(ours is not None and _are_equal(ours, theirs) for ours, theirs in pairs)

    def check(self, judged: Judged) -> EndToEnd:
        found = EndToEnd()
        self._check_recording(judged, found)
        if not found.departures and not found.doubt:
            found.doubt = self._emptiness() or self._nonfinite()
        if not found.departures and not found.doubt:
            self._check_build_up(judged, found)
        return found

    def _emptiness(self) -> str | None:
        if not any(self._ours[name].numel for name in self._ours if self._sides.results.is_required(name)):
            return "no element of any result was compared; give arguments for which the models return some"
        return None

    def _nonfinite(self) -> str | None:
        """A NaN that both sides return is born in neither, and still proves nothing. -inf may be a mask."""
        for name, tensor in self._their_real.items():
            is_judged = self._sides.results.is_required(name) and tensor.dtype.inexact
            if is_judged and not all((block < np.inf).all() for block in row_blocks(tensor)):
                return f"both sides give NaN or inf in {name}, whose status is nonfinite"
        return None

    def _check_recording(self, judged: Judged, found: EndToEnd) -> None:
        names = [name for name in self._theirs if name in self._port_names and self._has_departed(name)]
        errors = {}
        for name in names:
            if error := self._departure_error(name):
                errors[name] = error
            else:
                self._note_departure(found, name, np.inf, None)
        coarsest = max((precision_of(tensor.dtype) for tensor in self._ours.values()), default=EXACT)
        coarsest = max(coarsest, self._sides.declared)
        sides = self._sides

        def shaken(seed: int) -> tuple[Snapshot, Results]:
            plan = Plan(_choices(sides.port_trace), errors.__contains__, lambda row: _floor(row, coarsest))
            plan = replace(plan, seed=seed, shake_of_saved=self._floor_of_saved(judged))
            return sides.run_port(
                "shaking the port's steps", plan, shaking(coarsest.floor, seed)
            ), self._theirs

        for name, (excess, typical) in _beyond_noise(
            errors, self._theirs, shaken, sides.results.gradients
        ).items():
            if typical <= _MOST_EXCESS and _makes_choices(sides.port_trace) and excess < np.inf:
                found.doubt = (
                    f"untouched, the port gives some rows of {name} otherwise than while it is recorded; "
                    "that may be a tie in a choice that only recording shows, and other inputs would tell"
                )
            else:
                self._note_departure(found, name, excess, errors[name].rel_l2)

    def _floor_of_saved(self, judged: Judged) -> float:
        gradients = self._sides.alignment.gradients
        floors = [
            step.floor for step in judged.steps if isinstance(step, FloatStep) and step.name in gradients
        ]
        return float(np.median(floors)) if floors else 0.0

    def _has_departed(self, name: str) -> bool:
        if name not in self._their_real or not _are_equal(self._theirs[name], self._their_real[name]):
            return True
        return name in self._paired and not _are_equal(self._ours[name], self._our_real.get(name))

    def _departure_error(self, name: str) -> ErrorProfile | None:
        """Return how the port departs, less what the reference does alike, or None if that has no size."""
        tensors = [self._their_real.get(name)]
        if name in self._paired:
            tensors += [self._our_real.get(name), self._ours[name]]
        recorded = self._theirs[name]
        if not all(tensor and _is_like(tensor, recorded) and tensor.dtype.inexact for tensor in tensors):
            return None

        def errors(theirs: Array, their_real: Array, *of_reference: Array) -> list[Array]:
            departure = difference(their_real, theirs)
            return [departure - difference(*of_reference) if of_reference else departure]

        return Scale(recorded).profiles([tensor for tensor in tensors if tensor], errors)[0]

    def _note_departure(self, found: EndToEnd, name: str, excess: float, rel_l2: float | None) -> None:
        is_port = not _are_equal(self._theirs[name], self._their_real.get(name))
        recorded, real = (self._theirs, self._their_real) if is_port else (self._ours, self._our_real)
        side = "port" if is_port else "reference"
        if name not in real:
            found.doubt = f"the {side} gives {name} only while it is recorded"
        elif not real[name].dtype.inexact and _is_like(real[name], recorded[name]):
            found.doubt = (
                f"untouched, the {side} gives other integers in {name} than while it is recorded; "
                "rounding can change those, so return the scores that they come from"
            )
        else:
            found.departures.append(Departure(name, recorded[name], real[name], side, excess, rel_l2))

    def _check_build_up(self, judged: Judged, found: EndToEnd) -> None:
        sides = self._sides
        # Each step is sound, so only noise can have led to another choice.
        chosen = tensors_by_key(_choices(sides.port_trace))
        for key, ours in tensors_by_key(_choices(sides.reference_run.trace)).items():
            if ":choice" in key[0] and key in chosen and not _are_equal(ours, chosen[key]):
                found.ties.append(key[0])
        errors = {}
        for name in sides.results.port_names:
            if name in self._paired and _are_floats(self._ours, self._theirs, name):
                errors[name] = self._error(self._ours[name], self._theirs[name])
            elif sides.results.is_required(name) and not _are_equal(self._ours[name], self._theirs[name]):
                found.ties.append(name)
        floats = [step for step in judged.steps if isinstance(step, FloatStep)]
        sizes: dict[str, float] = {}
        for step in floats:
            sizes[step.name] = max(sizes.get(step.name, 0), min(step.error.rel_l2, GROSS_ERROR))
        of_arguments = max(sizes.values(), default=0) if len(sizes) <= len(errors) else 0

        # Where huge values cancel, one row is far noisier than its step as a whole.
        by_row = {step.key: np.maximum(step.error.rows, step.error.rel_l2) for step in floats}
        by_row = {key: errors.clip(max=GROSS_ERROR) for key, errors in by_row.items()}

        def shake(row: Row) -> float | Array:
            size = by_row.get((row.name, row.columns["step"]), sizes.get(row.name, 0))
            # A shake below the step's own rounding would be rounded away, where a rare flip of a bit is not.
            return np.maximum(size, precision_of(row.dtype).floor) if row.name in sizes else 0

        # A side that borrows weights must be the one to run, so that their effect is counted too.
        runnable = sides.weights.borrowers or [sides.reference or sides.port]

        def shaken(seed: int) -> tuple[Snapshot, Results]:
            plan = Plan(
                None, errors.__contains__, shake, seed=seed, shake_of_saved=self._floor_of_saved(judged)
            )
            change = shaking(of_arguments, seed)
            if runnable[seed % len(runnable)] is sides.port:
                plan = replace(plan, feed=_choices(sides.reference_run.trace))
                return sides.run_port(_ADDING_UP, plan, change), self._theirs
            plan = replace(plan, feed=_choices(sides.port_trace))
            return sides.run_reference(_ADDING_UP, plan, change), self._ours

        own = {step.name: step.error for step in floats}
        # This is what the steps' errors come to if none is magnified. Within it, no run is needed.
        unmagnified = sum(size**2 for size in sizes.values()) ** 0.5
        for name in [name for name, error in errors.items() if unmagnified and not error.is_broken]:
            if errors[name].excess(max(unmagnified, precision_of(self._theirs[name].dtype).allowance)) <= 1:
                del errors[name]
        for name in _beyond_noise(errors, self._ours, shaken, sides.results.gradients, own):
            size = (
                "has NaN or inf"
                if errors[name].is_broken
                else f"is off by rel_l2 {rounded(errors[name].rel_l2)}"
            )
            reason = (
                "which is more than their noise adds up to; a run of both sides in a wider type would tell"
            )
            if undefined := next((step for step in floats if step.differs_where_undefined()), None):
                reason = (
                    f"and {undefined.name} differs at positions that both masks hide; "
                    "a batch without padding, or a function that drops those positions, would tell"
                )
            found.doubt = f"{_SOUND_STEPS} {name} {size}, {reason}"
            return


def _error(ours: Tensor, theirs: Tensor) -> ErrorProfile:
    return Scale(ours, theirs.dtype).profile(theirs)


def _reference_names(sides: Sides) -> list[str]:
    """Name the port's results as its traces have them. Those that the reference lacks are not compared."""
    ours = {theirs: name for name, theirs in sides.results.port_names.items()}
    names = [leaf.name for leaf in sides.port_run.results]
    if sides.reference is None:  # A recorded run need not hold what its call returned.
        return [ours.get(name, f"port:{name}") for name in names]
    return [ours[name] for name in names if name in ours]


def _beyond_noise(
    errors: Mapping[str, ErrorProfile],
    references: Results,
    shaken: Callable[[int], tuple[Snapshot, Results]],
    gradients: Container[str],
    own: Mapping[str, ErrorProfile] | None = None,
) -> dict[str, tuple[float, float]]:
    """Return the excess of each error that no shaken run explains, in its worst part and its median row.

    `shaken` gives a run for each seed, with the results of the same side when it is not shaken.
    `gradients` are judged whole, since a derivative jumps where rounding moves a value across a kink.
    """
    noises = {name: [own[name]] if own and name in own else [] for name in errors}

    def beyond() -> dict[str, tuple[float, float]]:
        found = {}
        for name, error in errors.items():
            floor = precision_of(references[name].dtype).floor
            excess = np.inf if error.is_broken else error.excess(floor, *noises[name])
            if name in gradients and not error.is_broken:
                excess = error.rel_l2 / max(floor, 0, *(noise.rel_l2 for noise in noises[name]))
            if excess > _MOST_EXCESS:
                found[name] = excess, error.typical_excess(floor, *noises[name])
        return found

    for seed in range(_MOST_SHAKES):
        if not (names := list(beyond())):
            break
        trace, still = shaken(seed)
        for name, tensor in results_of(trace, names).items():
            if _is_like(tensor, still[name]):
                noises[name].append(Scale(references[name]).change(tensor, still[name]))
    return beyond()


def _choices(trace: Snapshot) -> Snapshot:
    """Return a run's integers, by which another run can follow its choices."""
    return rows_where(trace, trace.catalog.by_dtype(lambda dtype: not dtype.inexact))


def _makes_choices(trace: Snapshot) -> bool:
    return bool((_choices(trace).catalog.column("kind") != "input").any())


def _floor(row: Row, least: Precision) -> float:
    named = row.columns.get("precision")
    return max(least, precision_named(named) if named else precision_of(row.dtype)).floor


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return long_sizes(tensor.shape) == long_sizes(other.shape)


def _can_compare(ours: Results, theirs: Results, name: str) -> bool:
    return name in ours and name in theirs and _is_like(ours[name], theirs[name])


def _are_floats(ours: Results, theirs: Results, name: str) -> bool:
    return bool(
        ours[name].numel and ours[name].dtype.inexact and ours[name].dtype.kind == theirs[name].dtype.kind
    )


def _are_equal(tensor: Tensor, other: Tensor | None) -> bool:
    if other is None or not _is_like(tensor, other):
        return False
    blocks = zip(row_blocks(tensor), row_blocks(other))
    return tensor is other or all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in blocks)
