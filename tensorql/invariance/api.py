"""`tql.invariance` runs one language model in several ways, each of which must give the same scores."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorql.answer.answer import Sides as SideNames
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, did_you_mean, require
from tensorql.invariance.outcome import answer_of
from tensorql.locate.inputs import Tokens
from tensorql.locate.running import running, title_of
from tensorql.result import Result
from tensorql.runtimes.arrays import as_numpy, as_torch
from tensorql.runtimes.registry import module_of
from tensorql.runtimes.runtime import Arguments, Request
from tensorql.trace.precision import EXACT, precision_named

if TYPE_CHECKING:
    from tensorql.invariance.language_model import LanguageModel

_USUAL_LENGTH = 64
_FEWEST_TOKENS = 3
_USUAL_RUNS = 10


def invariance(
    model: Any,
    input_ids: Any = None,
    *,
    text: str | None = None,
    checks: str | Iterable[str] | None = None,
    precision: Any = None,
    into: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Hold a language model's decoding, padding, batching and packing against its own plain prefill.

    `model` is a torch module, a transformers folder or a Hub id. Without `input_ids` it gets the tokens of
    `text`, or seeded ones. There is a row for each of the `checks`, which are all by default. `precision`
    declares arithmetic that the types do not show, and `into` writes a report.
    """
    require("torch", "torch", "invariance")
    from tensorql.invariance.checks import CHECKS
    from tensorql.invariance.judging import Judge
    from tensorql.invariance.language_model import LanguageModel

    chosen = list(
        dict.fromkeys([checks] if isinstance(checks, str) else CHECKS if checks is None else checks)
    )
    for name in (name for name in chosen if name not in CHECKS):
        hints = did_you_mean(str(name), list(CHECKS)) or [f"use {', '.join(CHECKS)}"]
        raise TensorQLError(f"unknown check '{name}'", hints=hints)
    if text is not None and input_ids is not None:
        raise TensorQLError("give either a text or input_ids, not both")
    declared = EXACT if precision is None else precision_named(precision)
    request = Request(Arguments((), {}), trust_remote_code=trust_remote_code)
    with running(into, _USUAL_RUNS) as work:
        language_model = LanguageModel(module_of(model, request, "invariance"))
        ids = _checked(
            _ids(language_model, text, request) if input_ids is None else input_ids, language_model
        )
        judge = Judge(work, language_model, as_torch(ids).to(language_model.device), declared)
        with language_model.compiling_every_shape():
            answer = answer_of([judge.outcome(name, CHECKS[name]) for name in chosen])
        answer.sides = SideNames((title_of("the model", model),))
    return work.result(answer)


def _ids(model: LanguageModel, text: str | None, request: Request) -> Array:
    if model.pretrained is None:
        raise TensorQLError("give input_ids, since this is not a transformers model")
    return Tokens(model.pretrained, text, request, _USUAL_LENGTH).ids()


def _checked(given: Any, model: LanguageModel) -> Array:
    try:
        ids = np.atleast_2d(as_numpy(given))
    except (TensorQLError, ValueError):  # The rows of a list may differ in length.
        ids = np.zeros(0)
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or not len(ids):
        hints = ["for a text, use text="] if isinstance(given, str) else []
        raise TensorQLError(
            "input_ids must be integers, of shape [tokens] or [sequences, tokens]", hints=hints
        )
    if ids.shape[1] < _FEWEST_TOKENS:
        raise TensorQLError(f"the checks need at least {_FEWEST_TOKENS} tokens, not {ids.shape[1]}")
    if ids.shape[1] > (model.longest or np.inf):
        raise TensorQLError(
            f"there are {ids.shape[1]:,} tokens, and the model takes at most {model.longest:,}"
        )
    if ids.min() < 0 or ids.max() >= (model.n_tokens or np.inf):
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise TensorQLError(f"the id {wrong} is not in the model's vocabulary")
    return ids.astype(np.int64)
