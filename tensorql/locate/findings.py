"""Each kind of origin becomes a finding here: a step, a weight, a departure, or noise that is too large."""

from __future__ import annotations

import sys
from dataclasses import replace

import numpy as np

from tensorql.capture.names import ROOT
from tensorql.capture.recorder import MASKED_SHARE, OVERFLOW
from tensorql.core.statuses import NONFINITE, STATUSES
from tensorql.core.tensor import Tensor, decoded_blocks
from tensorql.locate.changes import attention_differences, change_of, differences_of_module, in_the_code_of
from tensorql.locate.end_to_end import Departure, results_of
from tensorql.locate.rows import Finding, cause_of
from tensorql.locate.sides import Sides
from tensorql.locate.steps import FloatStep, Judged, Step
from tensorql.locate.tape import Key, tensors_by_key
from tensorql.locate.weight_pairs import WeightPair
from tensorql.trace.graph import first_rows
from tensorql.trace.parts import Scale, place_of
from tensorql.trace.precision import FAULT_EXCESS, Precision, describe, precision_of, resembling

_OF_A_BACKWARD_PASS = (
    "compilation, gradient checkpointing, or the sharing of a gradient that a kernel overwrites; "
    "this is the first parameter that the error reaches"
)


def _placed(sides: Sides, judged: Judged, row: int) -> Finding:
    join = judged.comparison.join
    name = join.catalog.name[row]
    return Finding(
        name,
        int(join.catalog.column("step")[row]),
        join.catalog.column("op")[row],
        STATUSES[judged.results.status[row]],
        port_name=sides.alignment.port_names.get(name),
        port_node=join.act.catalog.column("node")[join.act_rows[row]],
        row=row,
    )


def of_step(sides: Sides, judged: Judged, row: int, step: Step | None) -> Finding:
    """`step` is None where the two sides have other shapes."""
    join = judged.comparison.join
    finding = _placed(sides, judged, row)
    ours = join.ref.tensor(int(join.ref_rows[row]))
    theirs = join.act.tensor(int(join.act_rows[row]))
    cause, detail = (
        _overflow(sides, finding, ours, theirs)
        or _swap(judged, sides, finding, theirs)
        or cause_of(ours, theirs)
    )
    if isinstance(step, FloatStep) and not step.error.is_broken:
        status = "differs" if finding.status == "nonfinite" else finding.status  # Masks of other fills match.
        finding = replace(finding, status=status, rel_l2=step.error.rel_l2, excess=step.excess)
        place = _place(step)
        if place and cause in ("unknown", "rounding", "precision", "noise"):
            cause, detail = "localized", place
        elif place and cause == "overflow":
            detail = f"{detail}; the error lies {place}"
    node = join.catalog.column("node")[row]
    return replace(finding, cause=cause, detail=detail, change=change_of(sides, finding, node))


def _place(step: FloatStep) -> str | None:
    error = step.measurement.persistent if step.measurement else step.error
    noise = max(step.floor, *(float(np.median(noise.rows)) for noise in step.noises), 0)
    limit = max(FAULT_EXCESS * noise, float(error.peaks.max()) / 30)
    return place_of(error, step.ours.shape, limit)


def _swap(judged: Judged, sides: Sides, finding: Finding, theirs: Tensor) -> tuple[str, str] | None:
    if not sides.results.is_required(finding.name) or not theirs.dtype.inexact or not theirs.numel:
        return None
    others = [name for name in sides.results.port_names if name != finding.name]
    for name, ours in results_of(judged.comparison.join.ref, others).items():
        if ours.shape == theirs.shape and ours.dtype.kind == theirs.dtype.kind:
            allowance = max(precision_of(ours.dtype), precision_of(theirs.dtype)).allowance
            if Scale(ours).profile(theirs).excess(allowance) <= 1:
                return "swapped", f"the port gives the reference's {name} in its place"
    return None


def _overflow(sides: Sides, finding: Finding, ours: Tensor, theirs: Tensor) -> tuple[str, str] | None:
    """Name what overflowed in float16 within the step, even if that left no infinity in its result."""
    key = finding.port_name or finding.name, finding.step
    if function := sides.port_run.facts.get(key, {}).get(OVERFLOW):
        return "overflow", f"{function} overflows float16"
    graph = sides.graphs[1]
    if finding.name not in graph.index:
        return None
    tensors = tensors_by_key(sides.port_trace)
    for inner in sides.unpaired_before(graph, finding.name):
        tensor = tensors.get((graph.names[inner], finding.step))
        if tensor and _has_overflowed(tensor):
            return "overflow", f"{graph.names[inner].removeprefix('port:')} overflows float16"
    if _has_overflowed(theirs) and not _has_infinity(ours):
        return "overflow", "its values are too large for float16"
    return None


def _has_overflowed(tensor: Tensor) -> bool:
    return tensor.dtype.name == "float16" and _has_infinity(tensor)


def _has_infinity(tensor: Tensor) -> bool:
    """-inf may be a mask."""
    return any((block == np.inf).any() for block in decoded_blocks(tensor))


def of_wrong_weight(sides: Sides, judged: Judged, pair: WeightPair) -> Finding | None:
    """Return None if the module is of another class, which may keep its weight in another form."""
    node = pair.module or ROOT
    modules = sides.reference and sides.reference.module(node), sides.port.module(node)
    join = judged.comparison.join
    rows = np.flatnonzero((join.catalog.name == node) & (judged.results.status > NONFINITE)).tolist()
    if rows and modules[1] is not None and type(modules[0]).__name__ != type(modules[1]).__name__:
        return None
    error = Scale(pair.ours.tensor).profile(pair.of_port)
    cause, detail = cause_of(pair.ours.tensor, pair.of_port)
    return Finding(
        node if modules[0] is not None else pair.ours.name,
        op=None if modules[0] is None else type(modules[0]).__name__,
        status="nonfinite" if error.is_broken else "differs",
        rel_l2=None if error.is_broken else error.rel_l2,
        cause=cause,
        detail=f"in {pair.ours.name}: {detail}",
        change="; ".join(differences_of_module(sides, node, node)) or None,
        port_name=sides.alignment.port_names.get(node),
        row=rows[0] if rows else sys.maxsize,
    )


def of_departures(sides: Sides, departures: list[Departure]) -> list[Finding]:
    """Gradients depart where the results do, and after the first in the backward pass that does."""
    forward = [each for each in departures if each.name not in sides.results.gradients]
    if forward or not departures:
        return [_of_departure(each, "compilation, a fused path or graph optimisation") for each in forward]
    return [replace(_of_departure(departures[0], _OF_A_BACKWARD_PASS), phase="backward")]


def _of_departure(departure: Departure, suspects: str) -> Finding:
    cause, detail = cause_of(departure.recorded, departure.untouched)
    return Finding(
        departure.name.removeprefix("port:"),
        rel_l2=departure.rel_l2,
        excess=departure.excess if departure.excess < np.inf else None,
        cause=cause,
        detail=detail,
        change=f"every recorded step is sound, but untouched the {departure.side} gives other values: "
        f"the fault lies in what recording turns off, such as {suspects}",
    )


def of_lacking_mask(sides: Sides, judged: Judged, row: int) -> Finding | None:
    """Attention that hides other positions, since only one side hands it a mask, is sound itself."""
    finding = _placed(sides, judged, row)
    differences = [text for text in attention_differences(sides, finding) if text.startswith(MASKED_SHARE)]
    for graph, trace in zip(sides.graphs, (sides.reference_run.trace, sides.port_trace)):
        unpaired = sides.unpaired_before(graph, finding.name) if differences else []
        for step in (step for step in unpaired if ":input:" in graph.names[step]):
            node = trace.catalog.column("node")[first_rows(trace.catalog)[graph.names[step]]]
            name = graph.names[step].removeprefix("port:")
            is_ours = name == graph.names[step]
            other = sides.port if is_ours else sides.reference
            # Where the other side has no such module, the mask is unpaired whether or not it is passed.
            if other is None or other.module(name.partition(":")[0].partition("@")[0]) is None:
                continue
            passes = "does not pass it" if is_ours else "passes it, and the reference does not"
            change = f"{in_the_code_of(node)}: the port {passes}, so {differences[0]}"
            return Finding(
                name, status="missing" if is_ours else "extra", change=change, port_node=node, row=row
            )
    return None


def of_random_shift(judged: Judged, key: Key) -> Finding:
    catalog = judged.comparison.join.catalog
    row = catalog.keys(["step"]).index(key)
    change = "from here on the two sides draw other random numbers"
    return Finding(*key, op=catalog.column("op")[row], change=change, row=row)


def of_imprecise_step(sides: Sides, judged: Judged, step: FloatStep) -> Finding:
    name = describe(resembling(step.error.rel_l2))
    declared = step.declared.arithmetic
    is_everywhere = step.error.typical_excess(declared.allowance) > 1
    detail = f"its noise resembles {name}, though it is declared as {declared.name}"
    if resembling(step.error.rel_l2) <= declared:
        detail = f"it is noisier than {declared.name} explains"
    if not is_everywhere and (place := place_of(step.error, step.ours.shape, declared.allowance)):
        detail = f"it is noisier than {declared.name} {place}"
    return replace(
        _placed(sides, judged, step.row),
        rel_l2=step.error.rel_l2,
        excess=step.error.excess(declared.floor),
        cause="imprecise",
        detail=detail,
        resembles=name,
    )


def of_imprecise_weight(pair: WeightPair, precision: Precision) -> Finding:
    return Finding(
        pair.module or pair.ours.name,
        rel_l2=Scale(pair.ours.tensor).profile(pair.of_port).rel_l2,
        cause="imprecise",
        detail=f"{pair.ours.name} is rounded as to {precision.name}, though its type is {pair.of_port.dtype}",
        resembles=precision.name,
    )
