"""Where the sides hold the same tokens in other shapes, their steps are paired by name and by token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorql.capture.names import gradient_name
from tensorql.locate.alignment import Alignment
from tensorql.locate.results import ResultPairs
from tensorql.locate.rows import Finding
from tensorql.locate.runs import Run, Runner
from tensorql.locate.sides import Sides
from tensorql.locate.step_pairs import StepPair
from tensorql.locate.steps import FloatStep, Step
from tensorql.locate.token_runs import TokenRuns
from tensorql.runtimes.runtime import Runtime
from tensorql.trace.tokens.alignment import TokenAlignment, aligned_by_token


def tokens_of(run: Run, port_run: Run) -> TokenAlignment | None:
    """A port that takes only a part of a sequence computes something else, and is not aligned."""
    tokens = aligned_by_token(run.trace, port_run.trace)
    if tokens is None or tokens.pairs.n_unpaired:
        return None
    return tokens if run.values is run.trace else aligned_by_token(run.values, port_run.trace)


def align_tokens(tokens: TokenAlignment, results: ResultPairs) -> Alignment:
    reserved = {*results.port_names, *results.port_names.values(), *results.unpaired[0], *results.unpaired[1]}
    pairs = [StepPair(name, name) for name in (*tokens.steps, *sorted(tokens.whole)) if name not in reserved]
    pairs += [StepPair(name, partner) for name, partner in results.port_names.items()]
    return Alignment(tokens.traces[0].catalog, tokens.traces[1].catalog, tuple(pairs))


def in_one_pass(
    runner: Runner,
    sides: Sequence[Runtime | None],
    runs: Sequence[Run],
    tokens: TokenAlignment,
    alignment: Alignment,
) -> tuple[Run, Run, Alignment]:
    """Return the free runs with their passes joined. Every later run of these sides is joined too."""
    of_port = {leaf.name for leaf in runs[1].results}
    of_port |= set(map(gradient_name, of_port))
    results = {pair.reference for pair in alignment.pairs if pair.port in of_port}, of_port
    joined = []
    for number, (side, run) in enumerate(zip(sides, runs)):
        token_runs = TokenRuns(tokens.layout(number), results[number])
        trace, facts = token_runs.joined(runner.tape, tokens.traces[number], run.facts)
        joined.append(Run(trace, run.results, facts))
        if side:
            runner.token_runs[side] = token_runs
    fitting = {*tokens.steps, *tokens.whole}
    pairs = (pair for pair in alignment.pairs if pair.port in of_port or pair.reference in fitting)
    return joined[0], joined[1], Alignment(joined[0].trace.catalog, joined[1].trace.catalog, tuple(pairs))


def with_positions(sides: Sides, finding: Finding, step: Step | None) -> Finding:
    tokens = sides.tokens
    if tokens is None or step is None:
        return finding
    noise = step.declared.arithmetic.allowance if isinstance(step, FloatStep) else 0
    wrong = tokens.wrong_pairs(step.name, step.ours, step.theirs, noise)
    if not len(wrong):
        return finding
    misplacement = tokens.misplacement(step.name, "port")
    return replace(
        finding,
        position=int(tokens.pairs.positions[wrong[0]]),
        positions=tokens.place_of(wrong),
        change="; ".join(filter(None, (finding.change, misplacement))) or None,
    )
