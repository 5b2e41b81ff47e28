"""What differs in a step's definition is put into words: its code, its weights or its settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from tensorql.capture.names import ROOT
from tensorql.capture.recorder import SETTINGS, warn
from tensorql.locate.anchors import names_weights, role_of
from tensorql.locate.rows import Finding, cause_of
from tensorql.locate.sides import Sides
from tensorql.locate.weight_pairs import WeightPair
from tensorql.runtimes.results import is_result
from tensorql.trace.parts import Scale

_ITSELF = " itself"
_OWN_CODE = ("input", "query", "key", "value", "attention", "scores", "choice")
"""A step that has one of these after its path is computed by its module's own code, between its children."""


def change_of(sides: Sides, finding: Finding, node: str | None) -> str | None:
    found = [*attention_differences(sides, finding), *differences_of_module(sides, node, finding.port_node)]
    found = found or _converted_weights(sides, finding.name)
    is_own_code = re.split("[:@]", finding.name.partition(":")[2])[0] in _OWN_CODE
    if not is_own_code or not node:
        return "; ".join(found) or _unseen_attention(sides, finding.name)
    owner = in_the_code_of(node)
    return f"{owner}: {'; '.join(found)}" if found else owner


def _converted_weights(sides: Sides, name: str) -> list[str]:
    """A weight that is stored in another way is taken for a convention, until its step or the next fails."""
    if not sides.weights.converted:
        return []
    graph = sides.graphs[0]
    before = sides.unpaired_before(graph, name)
    reordered = {pair.reference for pair in sides.alignment.pairs if pair.layout and pair.layout.columns}
    own = [graph.index[name]] if name in graph.index and name not in reordered else []
    parents = {graph.names[parent] for step in (*own, *before) for parent in graph.parents[step]}
    modules = {*(graph.names[step] for step in before), *(parents & reordered if own else ())}
    modules |= {name} if own else set()
    pairs = (pair for pair in sides.weights.converted if pair.module in modules)
    return [f"{pair.theirs.name} differs ({', '.join(pair.convention)})" for pair in pairs]


def _unseen_attention(sides: Sides, name: str) -> str | None:
    """A step may be sound itself, and yet be the first to show a fault in attention that has no pair."""
    graph = sides.graphs[0]
    inner = (graph.names[step] for step in sides.unpaired_before(graph, name))
    owners = [each.rpartition(":")[0] for each in inner if role_of(each) == "attention"]
    # A step that the port has under the same name was left out, and is no secret.
    if len(owners) != 1 or f"{owners[0]}:attention" in sides.port_run.trace.catalog.name:
        return None
    return f"here, or in the attention of {owners[0]} or its rotary step, which the port does not show"


def attention_differences(sides: Sides, finding: Finding) -> Iterator[str]:
    ours = sides.reference_run.facts.get((finding.name, finding.step), {}).get(SETTINGS, {})
    theirs = sides.port_run.facts.get((finding.port_name or "", finding.step), {}).get(SETTINGS, {})
    for what in ours:
        if what in theirs and ours[what] != theirs[what]:
            yield f"{what} is {theirs[what]}, not {ours[what]}"


def differences_of_module(sides: Sides, node: str | None, port_node: str | None) -> list[str]:
    ours = sides.reference.module(node) if sides.reference and node else None
    theirs = sides.port.module(port_node) if port_node else None
    wrong = [pair for pair in sides.weights.differing if (pair.module or ROOT) == node]
    if ours is None or theirs is None:
        lacking = [name for name in sides.weights.lacking if name.rpartition(".")[0] == node]
        is_engine = names_weights(sides.port_run)
        return [
            *map(_weight_difference, wrong),
            *(f"the port has no {name}" for name in lacking if is_engine),
        ]
    from tensorql.locate.module_differences import module_differences  # It loads torch.

    return module_differences(ours, theirs, {pair.ours.name.rpartition(".")[2] for pair in wrong})


def _weight_difference(pair: WeightPair) -> str:
    names = " or ".join(source.name for source in pair.sources)
    if pair.found_in:
        return f"{names} differs: its values are in {pair.found_in}"
    if Scale(pair.ours.tensor).profile(pair.of_port).is_broken:
        return f"{names} has NaN or inf"
    cause, _ = cause_of(pair.ours.tensor, pair.of_port)
    return f"{names} differs" + ("" if cause == "unknown" else f" ({cause})")


def with_settings(sides: Sides, findings: list[Finding]) -> list[Finding]:
    """A setting that a format demands is an origin even if these arguments never show its effect."""
    unseen = [setting.text for setting in sides.settings if setting.readers and not setting.is_required]
    if unseen and not findings:
        warn(f"these arguments show no effect of a setting that differs: {'; '.join(unseen)}")
    if not sides.settings or sides.port.module(ROOT) is not None:  # A torch module's attributes say more.
        return findings
    graph = sides.graphs[1]
    named = set()
    described = []
    for finding in findings:
        own = [graph.index[finding.name]] if finding.name in graph.index else []
        ops = (graph.ops[step] for step in (*own, *sides.unpaired_before(graph, finding.name)))
        part = finding.name if is_result(finding.name) else "".join(finding.name.partition(":")[1:])
        words = " ".join(filter(None, [part, finding.op, *ops]))
        texts = [setting.text for setting in sides.settings if setting.is_read_by(words)]
        named.update(texts)
        rest = [] if not finding.change or is_only_a_place(finding.change) else [finding.change]
        described.append(replace(finding, change="; ".join([*texts, *rest])) if texts else finding)
    unread = (setting for setting in sides.settings if setting.is_required and setting.text not in named)
    return [*described, *(Finding(each.name, cause="setting", detail=each.text) for each in unread)]


def is_only_a_place(change: str) -> bool:
    return change.endswith(_ITSELF)


def in_the_code_of(node: str) -> str:
    return f"in the code of {'the model' if node == ROOT else node}{_ITSELF}"
