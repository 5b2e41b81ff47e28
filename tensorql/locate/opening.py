"""What the user gave as the two sides is opened, and they get their arguments."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tensorql.connection import Connection
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.locate.inputs import Tokens, pretrained_model
from tensorql.locate.tape import rows_where
from tensorql.runtimes.registry import path_of, runtime_of
from tensorql.runtimes.runtime import Arguments, Request, Runtime
from tensorql.runtimes.tokens import IDS


def open_reference(given: Any, request: Request, db: Connection) -> Runtime | Snapshot:
    is_stored = isinstance(given, str) and not os.path.lexists(given) and given in db._state.store
    runtime = None if is_stored else runtime_of(given, replace(request, is_reference=True))
    return runtime or _recorded(db, given)


def open_port(
    given: Any, runtime_name: str | None, reference: Runtime | Snapshot, request: Request, text: str | None
) -> tuple[Runtime, Arguments]:
    """Return the port, and the arguments of both: the user's, else token ids, else the port's own example."""
    if request.arguments.args or request.arguments.kwargs:
        return runtime_of(given, request, runtime_name) or _refuse(given), request.arguments
    model = pretrained_model(reference) if isinstance(reference, Runtime) else None
    if model is not None and model.main_input_name == IDS:
        tokens = Tokens(model, text, request)
        port, _ = open_port(
            given, runtime_name, reference, replace(request, arguments=tokens.arguments()), None
        )
        return port, tokens.arguments(port)
    if text is not None:
        raise TensorQLError("a text needs a reference that is a transformers model, and takes token ids")
    port = runtime_of(given, request, runtime_name) or _refuse(given)
    example = port.example()
    if example is None and model is not None:
        hint = "give them with --inputs FILE, or as args or kwargs"
        raise TensorQLError(f"the reference takes {model.main_input_name}, and not token ids", hints=[hint])
    return port, example or request.arguments


def _refuse(port: object) -> NoReturn:
    if path := path_of(port):
        problem = "no runtime takes" if os.path.lexists(path) else "there is no"
        hint = "give a .gguf, .onnx or .pt2 file, or a model's folder with its config.json"
        hints = [hint, "for a file of torch.jit.save, add --runtime torchscript"]
        raise TensorQLError(f"locate must run the port, and {problem} '{path}'", hints=hints)
    hints = ["give a torch or MLX module, the path of a model, or a function"]
    hints.append("to compare two recorded runs, use: diff ref act having born")
    raise TensorQLError(f"locate must run the port, and cannot run a {type(port).__name__}", hints=hints)


def _recorded(db: Connection, given: object) -> Snapshot:
    snapshot = db._snapshot(given)
    if snapshot is None or not snapshot.catalog.ordered:
        hint = "record it with db.capture or db.writer, or give a model, its folder or a function"
        raise TensorQLError("the reference cannot be run, and records no execution order", hints=[hint])
    steps = rows_where(snapshot, ~np.isin(snapshot.catalog.column("kind"), ("grad", "buffer")))
    numbers = steps.catalog.column("step").clip(min=0)
    return steps.with_columns(step=numbers - numbers.min(initial=np.iinfo(np.int64).max))
