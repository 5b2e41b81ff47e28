"""A check is settled by the scores where they can tell, and otherwise step by step, as `locate` does it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tensorql.capture.recorder import warn
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.invariance.checks import Check, n_compared
from tensorql.invariance.language_model import LanguageModel, Unsupported
from tensorql.invariance.outcome import UNSUPPORTED, Outcome
from tensorql.locate.by_token import align_tokens, in_one_pass
from tensorql.locate.changes import is_only_a_place
from tensorql.locate.end_to_end import RealCalls
from tensorql.locate.results import ResultPairs
from tensorql.locate.running import Work
from tensorql.locate.runs import Run, Runner
from tensorql.locate.sides import Sides
from tensorql.locate.tape import Plan
from tensorql.locate.verdict import Conclusion, conclude
from tensorql.locate.weights import WeightProof
from tensorql.runtimes.results import RETURNED
from tensorql.runtimes.torch.runtime import TorchRuntime
from tensorql.trace.parts import Scale, row_blocks
from tensorql.trace.precision import Precision, precision_named
from tensorql.trace.tokens.alignment import aligned_by_token

_NOTHING = Run(Snapshot.of([], []))


@dataclass
class _Side:
    """A side is called untouched once, and recorded only if a check needs its steps."""

    runner: Runner
    runtime: TorchRuntime

    @cached_property
    def call(self) -> Run:
        return self.runner.call(self.runtime, _NOTHING)

    @property
    def scores(self) -> Tensor:
        return self.call.trace.tensor(0)

    @cached_property
    def run(self) -> Run:
        return self.runner.record(self.runtime, "recording the prefill", Plan())


class Judge:
    def __init__(self, work: Work, model: LanguageModel, ids: Any, declared: Precision) -> None:
        self._work = work
        self._runner = work.runner
        self._model = model
        self._ids = ids
        self._declared = declared
        self._prefills: dict[tuple[int, int], _Side] = {}

    def outcome(self, name: str, check: Check) -> Outcome:
        ids = self._ids
        if (longest := self._model.longest) and ids.shape[1] + check.n_added > longest > 2 * check.n_added:
            ids = ids[:, : longest - check.n_added]
            warn(f"padding and packing take the first {ids.shape[1]:,} tokens, to fit {longest:,} positions")
        n_tokens = n_compared(check, ids.shape[1])
        prefill = self._prefill(ids, n_tokens)
        if not all((block < np.inf).all() for block in row_blocks(prefill.scores)):
            return Outcome(name, "undecided", detail="the plain prefill gives NaN or inf itself")
        other = self._side(lambda: check.run(self._model, ids))
        try:
            error = Scale(prefill.scores).profile(other.scores)
        except (Unsupported, NotImplementedError) as refusal:
            return Outcome(name, UNSUPPORTED, detail=str(refusal))
        except TensorQLError:
            raise
        except Exception as failure:  # A model may raise anything, and the other checks still tell something.
            return Outcome(name, "undecided", detail=f"it raises {type(failure).__name__}: {failure}")
        rel_l2 = None if error.is_broken else error.rel_l2
        if rel_l2 == 0:
            return Outcome(name, "equal", rel_l2=0.0)
        # In a narrow type the rounding of a whole run could hide a fault, which its own step still shows.
        precision = self._precision
        if rel_l2 and not precision.is_narrow and error.excess(precision.allowance) <= 1:
            return Outcome(name, "rounding", rel_l2=rel_l2)
        return _of_conclusion(name, self._by_steps(prefill, other, n_tokens), rel_l2)

    @cached_property
    def _precision(self) -> Precision:
        floats = (each.dtype for each in self._model.module.parameters() if each.is_floating_point())
        return max(map(precision_named, set(floats)), default=precision_named("float32"))

    def _side(self, function: Callable[[], Any]) -> _Side:
        runtime = TorchRuntime(self._model.module, function, ops=False)
        self._work.runtimes[:] = [runtime]  # Any of them restores the one model.
        return _Side(self._runner, runtime)

    def _prefill(self, ids: Any, n_tokens: int) -> _Side:
        key = ids.shape[1], n_tokens
        if key not in self._prefills:
            self._prefills[key] = self._side(lambda: self._model.scores(ids)[:, :n_tokens])
        return self._prefills[key]

    def _by_steps(self, prefill: _Side, other: _Side, n_tokens: int) -> Conclusion:
        runner = self._runner
        runner.token_runs.clear()
        expected = frozenset(prefill.run.trace.catalog.name)
        runs = prefill.run, runner.record(other.runtime, "recording a check", Plan(expected=expected))
        tokens = aligned_by_token(runs[0].trace, runs[1].trace, n_tokens)
        if tokens is None:
            raise TensorQLError(
                "the model has no first step with a vector for each token, as an embedding is"
            )
        results = ResultPairs({RETURNED: RETURNED})
        runtimes = prefill.runtime, other.runtime
        ours, theirs, alignment = in_one_pass(runner, runtimes, runs, tokens, align_tokens(tokens, results))
        sides = Sides(
            runner, *runtimes, ours, theirs, alignment, results, WeightProof(), self._declared, tokens=tokens
        )
        return conclude(sides, RealCalls(sides, prefill.call, other.call))


def _of_conclusion(check: str, conclusion: Conclusion, rel_l2: float | None) -> Outcome:
    findings = conclusion.findings
    if not findings:
        return Outcome(check, conclusion.verdict, rel_l2=rel_l2, detail=conclusion.reason)
    first = findings[0]
    size = f"is off by rel_l2 {first.rel_l2:.2g}" if first.rel_l2 else "differs"
    size = "has NaN or inf" if first.status == "nonfinite" else size
    words = [f"the step {size} {first.positions or ''}".strip()]
    words += [first.change] if first.change and not is_only_a_place(first.change) else []
    words += [first.detail] if first.cause == "imprecise" and first.detail else []
    origins = [finding.name for finding in findings]
    return Outcome(check, conclusion.verdict, first.name, first.position, rel_l2, "; ".join(words), origins)
