"""A finding is a row of `locate`: an origin, with its cause and what differs in its definition."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorql.answer.answer import Table
from tensorql.capture.names import ROOT
from tensorql.capture.recorder import MASKED_SHARE, OVERFLOW, SETTINGS, warn
from tensorql.connection import connect
from tensorql.core.boxes import long_sizes
from tensorql.core.statuses import NONFINITE, STATUSES
from tensorql.core.tensor import Tensor, decoded_blocks
from tensorql.locate.end_to_end import Departure, results_of
from tensorql.locate.sides import Sides
from tensorql.locate.steps import FloatStep, Judged, Step
from tensorql.locate.tape import Key, tensors_by_key
from tensorql.locate.weight_pairs import WeightPair
from tensorql.runtimes.results import is_result
from tensorql.trace.graph import first_rows
from tensorql.trace.parts import Scale, place_of
from tensorql.trace.precision import FAULT_EXCESS, Precision, describe, precision_of, resembling
from tensorql.views.operations.reshape import reshaped

COLUMNS = (
    "name", "step", "op", "status", "rel_l2", "excess", "cause", "detail", "change", "port_name", "port_node",
)  # fmt: skip
_ITSELF = " itself"
_OWN_CODE = ("input", "query", "key", "value", "attention", "scores", "choice")
"""A step that has one of these after its path is computed by its module's own code, between its children."""


@dataclass(frozen=True)
class Finding:
    name: str
    step: int = 0
    op: str | None = None
    status: str = "differs"
    rel_l2: float | None = None
    excess: float | None = None
    cause: str = "unknown"
    detail: str | None = None
    change: str | None = None
    port_name: str | None = None
    port_node: str | None = None
    row: int = sys.maxsize
    """`row` is its place in execution order."""
    resembles: str | None = None


def table_of(findings: Sequence[Finding]) -> Table:
    named = [replace(finding, port_name=finding.port_name or finding.name) for finding in findings]
    return {column: [getattr(finding, column) for finding in named] for column in COLUMNS}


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
        _overflow(sides, finding, ours, theirs) or _swap(judged, sides, finding, theirs) or _why(ours, theirs)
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
    return replace(finding, cause=cause, detail=detail, change=_change(sides, finding, node))


def _place(step: FloatStep) -> str | None:
    error = step.measurement.persistent if step.measurement else step.error
    noise = max(step.floor, *(float(np.median(noise.rows)) for noise in step.noises), 0)
    limit = max(FAULT_EXCESS * noise, float(error.peaks.max()) / 30)
    return place_of(error, step.ours.shape, limit)


def _why(ours: Tensor, theirs: Tensor) -> tuple[str, str | None]:
    """`why` sees this pair alone, so that it explains the step's own error."""
    if long_sizes(ours.shape) == long_sizes(theirs.shape):
        theirs = reshaped(theirs, ours.shape)
    with connect(os.devnull) as db:
        rows = db.query("why $ref $act with atol = 0", ref={"step": ours}, act={"step": theirs}).rows
    return (rows[0]["cause"], rows[0]["detail"]) if rows else ("unknown", None)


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
    paired = {graph.index[name] for name in sides.alignment.port_names if name in graph.index}
    tensors = tensors_by_key(sides.port_trace)
    for inner in sorted(graph.upstream([graph.index[finding.name]], paired) - paired):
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


def _change(sides: Sides, finding: Finding, node: str | None) -> str | None:
    found = [*_setting_differences(sides, finding), *_module_differences(sides, node, finding.port_node)]
    is_own_code = re.split("[:@]", finding.name.partition(":")[2])[0] in _OWN_CODE
    if not is_own_code or not node:
        return "; ".join(found) or _unseen_attention(sides, finding.name)
    owner = _owner(node)
    return f"{owner}: {'; '.join(found)}" if found else owner


def _unseen_attention(sides: Sides, name: str) -> str | None:
    """A step may be sound itself, and yet be the first to show a fault in attention that has no pair."""
    graph = sides.graphs[0]
    paired = {graph.index[each] for each in sides.alignment.port_names if each in graph.index}
    inner = graph.upstream([graph.index[name]], paired) - paired if name in graph.index else ()
    owners = [
        graph.names[step].removesuffix(":attention") for step in inner if ":attention" in graph.names[step]
    ]
    if len(owners) != 1:
        return None
    return f"here, or in the attention of {owners[0]} or its rotary step, which the port does not show"


def _setting_differences(sides: Sides, finding: Finding) -> Iterator[str]:
    ours = sides.reference_run.facts.get((finding.name, finding.step), {}).get(SETTINGS, {})
    theirs = sides.port_run.facts.get((finding.port_name or "", finding.step), {}).get(SETTINGS, {})
    for what in ours:
        if what in theirs and ours[what] != theirs[what]:
            yield f"{what} is {theirs[what]}, not {ours[what]}"


def _module_differences(sides: Sides, node: str | None, port_node: str | None) -> list[str]:
    ours = sides.reference.module(node) if sides.reference and node else None
    theirs = sides.port.module(port_node) if port_node else None
    wrong = [pair for pair in sides.weights.differing if (pair.module or ROOT) == node]
    if ours is None or theirs is None:
        return [_weight_difference(pair) for pair in wrong]
    from tensorql.locate.module_differences import module_differences  # It loads torch.

    return module_differences(ours, theirs, {pair.ours.name.rpartition(".")[2] for pair in wrong})


def _weight_difference(pair: WeightPair) -> str:
    cause, _ = _why(pair.ours.tensor, pair.of_port)
    names = " or ".join(source.name for source in pair.sources)
    return f"{names} differs" + ("" if cause == "unknown" else f" ({cause})")


def with_settings(sides: Sides, findings: list[Finding]) -> list[Finding]:
    """A setting that a format demands is an origin even if these arguments never show its effect."""
    unseen = [setting.text for setting in sides.settings if setting.readers and not setting.is_required]
    if unseen and not findings:
        warn(f"these arguments show no effect of a setting that differs: {'; '.join(unseen)}")
    if not sides.settings or sides.port.module(ROOT) is not None:  # A torch module's attributes say more.
        return findings
    graph = sides.graphs[1]
    paired = {graph.index[name] for name in sides.alignment.port_names if name in graph.index}
    named = set()
    described = []
    for finding in findings:
        own = [graph.index[finding.name]] if finding.name in graph.index else []
        ops = (graph.ops[step] for step in {*own, *graph.upstream(own, paired) - paired})
        part = finding.name if is_result(finding.name) else "".join(finding.name.partition(":")[1:])
        words = " ".join(filter(None, [part, finding.op, *ops]))
        texts = [setting.text for setting in sides.settings if setting.is_read_by(words)]
        named.update(texts)
        rest = [] if not finding.change or finding.change.endswith(_ITSELF) else [finding.change]
        described.append(replace(finding, change="; ".join([*texts, *rest])) if texts else finding)
    unread = (setting for setting in sides.settings if setting.is_required and setting.text not in named)
    return [*described, *(Finding(each.name, cause="setting", detail=each.text) for each in unread)]


def of_wrong_weight(sides: Sides, judged: Judged, pair: WeightPair) -> Finding | None:
    """Return None if the module is of another class, which may keep its weight in another form."""
    node = pair.module or ROOT
    modules = sides.reference and sides.reference.module(node), sides.port.module(node)
    join = judged.comparison.join
    rows = np.flatnonzero((join.catalog.name == node) & (judged.results.status > NONFINITE)).tolist()
    if rows and modules[1] is not None and type(modules[0]).__name__ != type(modules[1]).__name__:
        return None
    error = Scale(pair.ours.tensor).profile(pair.of_port)
    cause, detail = _why(pair.ours.tensor, pair.of_port)
    return Finding(
        node if modules[0] is not None else pair.ours.name,
        op=None if modules[0] is None else type(modules[0]).__name__,
        status="nonfinite" if error.is_broken else "differs",
        rel_l2=None if error.is_broken else error.rel_l2,
        cause=cause,
        detail=f"in {pair.ours.name}: {detail}",
        change="; ".join(_module_differences(sides, node, node)) or None,
        port_name=sides.alignment.port_names.get(node),
        row=rows[0] if rows else sys.maxsize,
    )


def of_departure(departure: Departure) -> Finding:
    cause, detail = _why(departure.recorded, departure.untouched)
    return Finding(
        departure.name.removeprefix("port:"),
        rel_l2=departure.rel_l2,
        excess=departure.excess if departure.excess < np.inf else None,
        cause=cause,
        detail=detail,
        change=f"every recorded step is sound, but untouched the {departure.side} gives other values: "
        "the fault lies in what recording turns off, such as compilation, a fused path or graph optimisation",
    )


def of_lacking_mask(sides: Sides, judged: Judged, row: int) -> Finding | None:
    """Attention that hides other positions, since only one side hands it a mask, is sound itself."""
    finding = _placed(sides, judged, row)
    differences = [text for text in _setting_differences(sides, finding) if text.startswith(MASKED_SHARE)]
    for graph, trace in zip(sides.graphs, (sides.reference_run.trace, sides.port_trace)):
        if not differences or finding.name not in graph.index:
            continue
        paired = {graph.index[name] for name in sides.alignment.port_names if name in graph.index}
        unpaired = graph.upstream([graph.index[finding.name]], paired) - paired
        for step in sorted(step for step in unpaired if ":input:" in graph.names[step]):
            node = trace.catalog.column("node")[first_rows(trace.catalog)[graph.names[step]]]
            name = graph.names[step].removeprefix("port:")
            is_ours = name == graph.names[step]
            other = sides.port if is_ours else sides.reference
            # Where the other side has no such module, the mask is unpaired whether or not it is passed.
            if other is None or other.module(name.partition(":")[0].partition("@")[0]) is None:
                continue
            passes = "does not pass it" if is_ours else "passes it, and the reference does not"
            change = f"{_owner(node)}: the port {passes}, so {differences[0]}"
            return Finding(
                name, status="missing" if is_ours else "extra", change=change, port_node=node, row=row
            )
    return None


def _owner(node: str) -> str:
    return f"in the code of {'the model' if node == ROOT else node}{_ITSELF}"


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
