"""The commands that run models read their arguments from a file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.formats.source import open_source
from tensorql.impact.api import impact
from tensorql.invariance.api import invariance
from tensorql.locate.api import locate
from tensorql.locate.running import WRITTEN_LATER
from tensorql.locate.runs import RAISED_WHILE
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.runtime import Arguments
from tensorql.runtimes.tokens import token_ids


def located(ref: str, port: str, inputs: str, options: Mapping[str, Any], is_reported: bool) -> Answer:
    arguments = _arguments_in(inputs) if inputs else Arguments((), {})
    into = WRITTEN_LATER if is_reported else None
    with _naming_the_models_errors():
        return locate(ref, port, arguments.args, arguments.kwargs, into=into, **options)._answer


def checked(model: str, inputs: str, options: Mapping[str, Any]) -> Answer:
    ids = token_ids(_arguments_in(inputs), "invariance") if inputs else None
    with _naming_the_models_errors():
        return invariance(model, ids, **options)._answer


def shared_out(ref: str, forms: Sequence[str], text: str, inputs: str, options: Mapping[str, Any]) -> Answer:
    arguments = _arguments_in(inputs) if inputs else Arguments((), {})
    with _naming_the_models_errors():
        words = _text_in(text) if text else None
        return impact(ref, list(forms), arguments.args, arguments.kwargs, text=words, **options)._answer


def _text_in(path: str) -> str:
    try:
        with os_errors(f"read '{path}'"):
            return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TensorQLError(f"'{path}' is not text in UTF-8: {error}") from None


@contextmanager
def _naming_the_models_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(RAISED_WHILE)]
        if not notes:
            raise
        text = " ".join(str(error).split())
        raise TensorQLError(f"{type(error).__name__} {notes[0]}: {text}") from error


def _arguments_in(path: str) -> Arguments:
    """Arrays go by their names. One that has no name is the first argument."""
    named = _of_json(path) if path.lower().endswith(".json") else _of_tensors(path)
    if not named:
        raise TensorQLError(f"'{path}' holds no arguments")
    # The ids of one sequence are often saved without the axis of the batch.
    named = {name: value[None] if _is_one_sequence(value) else value for name, value in named.items()}
    return Arguments((named[""],), {}) if "" in named else Arguments((), named)


def _is_one_sequence(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def _of_json(path: str) -> dict[str, Any]:
    try:
        with os_errors(f"read '{path}'"):
            found = json.loads(Path(path).expanduser().read_bytes())
        named = found if isinstance(found, dict) else {"": found}
        return {name: np.array(value) if isinstance(value, list) else value for name, value in named.items()}
    except ValueError as error:
        raise TensorQLError(f"'{path}' is not JSON that holds arrays: {error}") from None


def _of_tensors(path: str) -> dict[str, Any]:
    snapshot = open_source(path)
    names = snapshot.catalog.name.tolist()
    is_bare = len(names) == 1 and names[0] in (Path(path).stem, "tensor", "arr_0")
    return {"" if is_bare else name: as_numpy(snapshot.tensor_at(row)) for row, name in enumerate(names)}
