"""A wrong gradient is blamed on the step whose backward pass has computed it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from tensorql.capture.recorder import GRADIENT, Gradient
from tensorql.core.errors import some_of
from tensorql.locate.changes import change_of
from tensorql.locate.rows import Finding
from tensorql.locate.runs import Run
from tensorql.locate.sides import Sides
from tensorql.trace.graph import first_rows


def blamed_on_steps(sides: Sides, findings: Iterable[Finding], at_fault: Iterable[str] = ()) -> list[Finding]:
    """A module that is wrong in the forward pass, as those of the steps `at_fault` are, is named once."""
    gradients = _gradients(sides.reference_run)
    findings = list(findings)
    if not gradients:
        return findings
    catalog = sides.reference_run.trace.catalog
    rows = first_rows(catalog)
    nodes = {name: catalog.column("node")[row] or name for name, row in rows.items()}
    frozen = [
        finding
        for finding in findings
        if finding.name in sides.results.gradients & sides.results.faults.keys()
    ]
    findings = [finding for finding in findings if finding not in frozen]
    forward = [finding for finding in findings if finding.name not in gradients]
    named = {nodes.get(name, name) for name in (*at_fault, *(finding.name for finding in forward))}
    backward: dict[str, Finding] = {}
    for finding in (finding for finding in findings if finding.name in gradients):
        steps = sorted(_steps_before(sides, finding.name), key=lambda name: rows.get(name, 0))
        # A sum over several steps tells nothing new once one of them is known to be wrong.
        if backward.keys().isdisjoint(steps) and named.isdisjoint(
            nodes.get(name) for name in (steps or [finding.name])
        ):
            is_sum = finding.name in sides.results.gradients and len({nodes.get(step) for step in steps}) > 1
            name = (
                (None if is_sum else _blamed(steps, nodes))
                or gradients[finding.name].step
                or nodes[finding.name]
            )
            op = catalog.column("op")[rows[name]] if name in rows else finding.op
            found = _described(sides, replace(finding, op=op), name, nodes.get(name, name))
            if len({nodes.get(step) for step in steps}) > 1:
                found = replace(found, change=f"any of the backward passes of {some_of(steps)} may be wrong")
            backward.setdefault(name, found)
    return [*forward, *backward.values(), *(replace(finding, phase="backward") for finding in frozen)]


def _gradients(run: Run) -> dict[str, Gradient]:
    return {name: facts[GRADIENT] for (name, _), facts in run.facts.items() if GRADIENT in facts}


def _steps_before(sides: Sides, name: str) -> set[str]:
    """Name the steps whose backward pass lies between a gradient and the paired ones that flow into it."""
    port_names = sides.alignment.port_names
    of_port = {theirs: ours for ours, theirs in port_names.items()}
    gradients = _gradients(sides.reference_run)
    # The port's own graph comes second, since a port that cuts a gradient off has no such steps.
    passed = _above(name, gradients, port_names)
    theirs = _above(port_names.get(name, name), _gradients(sides.port_run), of_port)
    paired = passed & port_names.keys() or {of_port[each] for each in theirs if each in of_port}
    steps = {step for each in paired if each in gradients and (step := gradients[each].step)}
    # A module's share is no step. Then the error is born in those that only the reference shows.
    return steps or {step for each in passed if each in gradients and (step := gradients[each].step)}


def _above(name: str, gradients: Mapping[str, Gradient], stops: Container[str]) -> set[str]:
    seen: set[str] = set()
    pending = [name]
    while pending:
        gradient = gradients.get(pending.pop())
        above = set(gradient.above if gradient else ()) - seen
        seen |= above
        pending += (each for each in above if each not in stops)
    return seen


def _blamed(steps: list[str], nodes: Mapping[str, str]) -> str | None:
    """Several steps, such as those that part a fused projection, name the module that holds them all."""
    if len(steps) == 1:
        return steps[0]
    levels = zip(*(nodes.get(step, step).split(".") for step in steps))
    module = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return module if module in nodes.values() else None


def _described(sides: Sides, finding: Finding, name: str, node: str) -> Finding:
    port_name = sides.alignment.port_names.get(name, name)
    of_port = sides.port_run.trace.catalog
    row = first_rows(of_port).get(port_name)
    placed = replace(
        finding,
        name=name,
        phase="backward",
        detail=f"in {finding.name}: {finding.detail}" if finding.detail else finding.detail,
        port_name=port_name,
        port_node=node if row is None else of_port.column("node")[row],
    )
    return replace(placed, change=change_of(sides, placed, node))
