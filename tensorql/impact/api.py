"""`tql.impact` shares out a change in a model's output among the tensors that were changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.answer.answer import Sides as SideNames
from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError, require
from tensorql.core.secrets import without_secrets
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import parse_size
from tensorql.formats.live import is_tensor
from tensorql.locate.running import Work, running, title_of
from tensorql.result import Result
from tensorql.runtimes.registry import is_hub_id, module_of, path_of
from tensorql.runtimes.runtime import Arguments, Request
from tensorql.statements.outputs import ProtectedPaths

if TYPE_CHECKING:
    from tensorql.impact.batches import Batches


def impact(
    model: Any,
    weights: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    batches: Iterable[Any] | None = None,
    text: str | None = None,
    loss: str | Callable[..., Any] | None = None,
    budget: int | str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    into: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Say how much of the change in `model`'s output each tensor of `weights` accounts for.

    `model` is a torch module, a transformers folder or a Hub id. `weights` is any source, such as a quantised
    checkpoint or a fine-tune, or a list of them. The model gets `args` and `kwargs`, or each of `batches`, or
    windows of `text`. The change is the KL of logits, or else the relative squared error, or a `loss` of the
    output and the model's own. Under a `budget` in bytes, each tensor takes the best of the forms,
    and `recipe` writes that choice down. `into` writes a report.
    """
    torch = require("torch", "torch", "impact")
    from tensorql.impact.measures import MEASURES
    from tensorql.impact.recipe import check_recipe

    if not (loss is None or callable(loss) or loss in MEASURES):
        raise TensorQLError(
            f"unknown loss {loss!r}", hints=[f"give a function, or one of {', '.join(MEASURES)}"]
        )
    if recipe is not None and budget is None:
        raise TensorQLError("a recipe needs a budget, and several forms to choose among")
    size = None if budget is None else parse_size(budget)
    request = Request(Arguments.of(args, kwargs), is_reference=True, trust_remote_code=trust_remote_code)
    is_several = isinstance(weights, list | tuple) and not any(map(is_tensor, weights))
    given = list(weights) if is_several else [weights]
    if len(given) < (1 if size is None else 2):
        raise TensorQLError(
            "a budget needs several forms to choose among" if given else "no weights were given"
        )
    with running(into) as work, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        db = stack.enter_context(connect())
        sources = {label: _source_of(each, db) for label, each in zip(_labels(given), given)}
        paths = [path for each in (model, *given) if (path := path_of(each))]
        for output in (os.fspath(each) for each in (recipe, into) if each is not None):
            ProtectedPaths(db._state, sources=paths).check_report(output)
        if recipe is not None:
            check_recipe(os.fspath(recipe), [source.source_kind for source in sources.values()])
        module = module_of(model, request, "impact")
        work.runner.random_state.seed()
        inputs = _batches(module, request, batches, text, is_read_twice=size is not None)
        answer = _measured(work, module, sources, inputs, loss, size, recipe)
    answer.sides = SideNames((title_of("the model", model), *sources))
    return work.result(answer)


def _source_of(given: Any, db: Connection) -> Snapshot:
    source = db._snapshot(f"hf://{given}" if is_hub_id(given) and "://" not in given else given)
    if source is None:
        raise TensorQLError("no weights were given")
    return source


def _labels(given: Sequence[Any]) -> list[str]:
    """A form goes by its path, or by its place in the list."""
    labels = [without_secrets(path_of(each)) or f"form {number}" for number, each in enumerate(given)]
    if len(set(labels)) < len(labels):
        raise TensorQLError("a form is given twice")
    return labels if len(given) > 1 or path_of(given[0]) else ["the checkpoint"]


def _batches(
    module: Any, request: Request, batches: Iterable[Any] | None, text: str | None, is_read_twice: bool
) -> Batches:
    from tensorql.impact.batches import Batches, samples_of, windows_of

    has_arguments = bool(request.arguments.args or request.arguments.kwargs)
    if has_arguments + (batches is not None) + (text is not None) > 1:
        raise TensorQLError("give only one of arguments, batches and a text")
    if batches is None:
        if has_arguments:
            return Batches([request.arguments])
        return Batches(samples_of(module) if text is None else windows_of(module, text, request))
    if (is_tensor(batches) and not isinstance(batches, list | tuple)) or isinstance(batches, Mapping | str):
        raise TensorQLError(
            "batches holds several batches", hints=["give one as args or kwargs, and a text as text="]
        )
    return Batches(list(batches) if is_read_twice and isinstance(batches, Iterator) else batches)


def _measured(
    work: Work,
    module: Any,
    sources: Mapping[str, Snapshot],
    batches: Batches,
    loss: str | Callable[..., Any] | None,
    budget: int | None,
    recipe: str | os.PathLike[str] | None,
) -> Answer:
    from tensorql.impact.answer import answer_of, answer_of_choice
    from tensorql.impact.blend import Blend, floats_of, ties_of
    from tensorql.impact.budget import check_budget
    from tensorql.impact.choosing import best_choice
    from tensorql.impact.forms import read_form
    from tensorql.impact.measuring import Measuring
    from tensorql.impact.recipe import write_recipe
    from tensorql.impact.shares import changed_weights
    from tensorql.locate.settings import weights_and_settings
    from tensorql.runtimes.torch.runtime import TorchRuntime

    runner = work.runner
    tensors = floats_of(module)
    runtime = TorchRuntime(module, module, ops=False)
    work.runtimes.append(runtime)
    own = weights_and_settings(runtime)
    assert own is not None
    own = own.take(np.flatnonzero([name in tensors for name in own.catalog.name]))
    forms = []
    for number, (label, source) in enumerate(sources.items()):
        work.progress("decoding the weights", number, len(sources))
        forms.append(read_form(label, source, own, ties_of(tensors), runner.session.scanner(), runner.tape))
    if budget is not None:
        check_budget(forms, budget)
    blend = Blend(
        module, {name for form in forms for name in changed_weights(form)}, runner.random_state.seed
    )
    measuring = Measuring(module, blend, batches, loss, work.progress, runner.tape)
    measured = measuring.shares(forms)
    if budget is None:
        return answer_of(measured, measuring.measure_name)
    choice, tally = best_choice(measuring, measured, budget)
    answer = answer_of_choice(measured, measuring.measure_name, choice, tally)
    if recipe is not None:
        write_recipe(os.fspath(recipe), forms, choice)
    return answer
