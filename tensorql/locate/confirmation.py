"""Only what is confirmed is blamed.

Two steps of one name may differ by a convention that a later step undoes, as a query does that one side has
scaled already. So the suspects are left as each side computes them, to see what their differences come to.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorql.capture.recorder import RANDOM_STREAM
from tensorql.locate.sides import Sides
from tensorql.locate.steps import FloatStep, Judged, Step, compare_steps
from tensorql.locate.tape import Key
from tensorql.trace.precision import FAULT_EXCESS, GROSS_ERROR

_MOST_STEPS = 2
"""A convention is followed through this many sound steps. Beyond that, their noise would add up."""


def unconfirmed(sides: Sides, judged: Judged) -> set[str]:
    """Name the suspects whose difference has no effect on the steps that they feed."""
    suspects = {step.name: step for step in judged.having("fault", "imprecise", "unmeasured")}
    inner = [
        name for name, step in suspects.items() if name not in sides.results.port_names and _is_finite(step)
    ]
    followers = _followers(sides)
    cleared: set[str] = set()
    if any(_is_gross(suspects[name]) or followers[name] & suspects.keys() for name in inner):
        cleared = _without_effect(sides, judged, suspects, inner, followers)
    # A real fault just before a convention hides that it cancels. So try again without the first of each row.
    for _ in range(_MOST_STEPS):
        fed_by_suspects = {step for name in inner if name not in cleared for step in followers[name]}
        inner = [name for name in inner if name in fed_by_suspects - cleared]
        if not any(followers[name] & suspects.keys() for name in inner):
            break
        cleared |= _without_effect(sides, judged, suspects, inner, followers)
    return cleared


def _without_effect(
    sides: Sides,
    judged: Judged,
    suspects: Mapping[str, Step],
    inner: list[str],
    followers: Mapping[str, set[str]],
) -> set[str]:
    """Leave the `inner` suspects as each side computes them, and name those whose difference cancels."""
    gross = [name for name in inner if _is_gross(suspects[name])]
    # Values cannot show that two steps are the same if they are far apart. Only a sound step after them can.
    guessed = {
        name for name in gross if name in sides.alignment.guessed and followers[name] <= suspects.keys()
    }
    unfed = {*inner, *(step for name in gross for step in _between(name, suspects, followers, _MOST_STEPS))}
    unfed -= sides.results.port_names.keys()
    before = {step.key: step for step in judged.steps}
    again = compare_steps(sides, judged.values, unfed)
    wrong = {step.name for step in again.steps if _is_wrong(step, before.get(step.key))}
    cancelled = {name for name in suspects if name not in wrong}
    cleared: set[str] = set()
    for name in (name for name in reversed(sides.graphs[0].names + sides.graphs[1].names) if name in unfed):
        has_no_effect = followers[name] & wrong <= cleared
        # A slight error may only have faded, as one in a small branch does in the sum that follows.
        # So may any error in a module's share of a gradient, beside the larger shares of others.
        is_undone = (name in gross and name not in sides.alignment.gradients) or bool(
            followers[name] & (cancelled | cleared)
        )
        if name in wrong and has_no_effect and is_undone:
            cleared.add(name)
    return cleared | guessed


def _between(
    name: str, suspects: Collection[str], followers: Mapping[str, set[str]], n_steps: int
) -> set[str]:
    """Name the steps that lead from one suspect to another, close behind it, which may undo its convention.

    Such a step is sound on either form, as an activation is on rows in any order.
    """
    found: set[str] = set()
    for follower in followers[name] - set(suspects) if n_steps else ():
        further = _between(follower, suspects, followers, n_steps - 1)
        if further or followers[follower] & set(suspects):
            found |= {follower, *further}
    return found


def _is_finite(step: Step) -> bool:
    return not (isinstance(step, FloatStep) and step.error.is_broken)


def _is_gross(step: Step) -> bool:
    return not isinstance(step, FloatStep) or step.error.rel_l2 > GROSS_ERROR


def _is_wrong(step: Step, before: Step | None) -> bool:
    if not isinstance(step, FloatStep):
        return before is None or before.outcome != "tie"
    if not isinstance(before, FloatStep):
        return step.excess > FAULT_EXCESS
    if before.outcome == "noise":
        return step.error.excess(step.floor, before.error, *before.noises) > FAULT_EXCESS
    has_shrunk = FAULT_EXCESS * step.error.rel_l2 < before.error.rel_l2
    return not (has_shrunk and before.is_explained(step.error))


def _followers(sides: Sides) -> dict[str, set[str]]:
    """Name the nearest paired steps that each one feeds. Where that is not known, any later one may be."""
    paired = set(sides.alignment.port_names)
    followers: dict[str, set[str]] = {name: set() for name in paired}
    for graph in [graph for graph in sides.graphs if graph.is_known] or sides.graphs:
        stops = {graph.index[name] for name in paired if name in graph.index}
        unknown = {step for step in stops if not graph.has_inputs[step]}
        for name in (name for name in paired if name in graph.index):
            step = graph.index[name]
            reached = graph.downstream([step], stops) | {other for other in unknown if other > step}
            followers[name].update(graph.names[other] for other in reached & stops)
    # What a step's convention comes to is settled within the forward pass.
    gradients = sides.alignment.gradients
    return {name: after if name in gradients else after - gradients for name, after in followers.items()}


def random_shift(sides: Sides) -> tuple[Key, set[Key]] | None:
    """Return the step at which the sides' random numbers part, and the steps from there that draw some."""
    port_facts = sides.port_run.facts
    previous = None
    shift = None
    drawing = set()
    for (name, number), facts in sides.reference_run.facts.items():
        theirs = port_facts.get((sides.alignment.port_names.get(name, ""), number), {})
        streams = facts.get(RANDOM_STREAM), theirs.get(RANDOM_STREAM)
        if None in streams:
            continue
        if previous is not None and streams != previous:
            if shift is None and streams[0] != streams[1]:
                shift = name, number
            if shift is not None:
                drawing.add((name, number))
        previous = streams
    return None if shift is None else (shift, drawing)
