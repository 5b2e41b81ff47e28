"""`db.capture`: a torch model's activations, gradients and caches, recorded by hooks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from tensorql.capture.distributed import is_distributed_run, without_ddp
from tensorql.capture.recorder import warn
from tensorql.capture.store_recorder import StoreRecorder
from tensorql.capture.writer import Writer
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session
from tensorql.formats.live_torch import is_module
from tensorql.runtimes.torch.selection import Choice, NameFilter


@contextmanager
def capture(
    state: Session,
    model: Any,
    name: str,
    include: Choice = None,
    exclude: Choice = None,
    grads: bool | Literal["final"] = False,
    cache: bool = False,
    replace: bool = False,
    codec: str | None = None,
    ops: bool = False,
    replay: Snapshot | None = None,
    optimizer: Any = None,
    first_step: int = 0,
    eager: bool = False,
) -> Iterator[Writer]:
    """Record what `model` computes inside the block. Yields the writer, for anything else worth keeping."""
    if not is_module(model):
        hint = "for other frameworks, use db.writer"
        raise TensorQLError(f"capture needs a torch.nn.Module, not a {type(model).__name__}", hints=[hint])
    if isinstance(grads, str) and grads != "final":
        raise TensorQLError(f"grads is True, False or 'final', not {grads!r}")
    from tensorql.runtimes.torch.compiled import compiled_parts
    from tensorql.runtimes.torch.parameter_graph import ParameterGraph
    from tensorql.runtimes.torch.paths import uncompiled
    from tensorql.runtimes.torch.recorder import TorchRecorder
    from tensorql.runtimes.torch.training import TrainingRecorder

    if not eager and compiled_parts(model, model):
        raise TensorQLError(
            "the model is compiled, and capture would record it uncompiled",
            hints=[
                "to check the compiled model, use tql.locate",
                "to record it all the same, pass eager=True",
            ],
        )
    final = grads == "final"
    local = bool(grads) and grads != "final"
    follows_updates = final or optimizer is not None
    if follows_updates:  # So that its names are those of a run in one process.
        model = without_ddp(uncompiled(model))
    if local and is_distributed_run():
        warn("grads=True records this process's gradients before they are reduced; use grads='final'")
    chosen = NameFilter("include", include), NameFilter("exclude", exclude)
    source = f"a capture of {type(uncompiled(model)).__name__}"
    with StoreRecorder(state, name, replace, codec, replay=replay, source=source) as writer:
        graph = ParameterGraph(uncompiled(model))
        recorder = TorchRecorder(
            writer,
            model,
            *chosen,
            grads=local,
            cache=cache,
            ops=ops,
            first_step=first_step,
            graph=graph if grads else None,
        )
        training = (
            TrainingRecorder(recorder, uncompiled(model), graph, final_grads=final, optimizer=optimizer)
            if follows_updates
            else None
        )
        with recorder.attached(), training.attached() if training else nullcontext():
            yield Writer(writer)
        recorder.check_recorded()
    for message in recorder.warnings():
        warn(message)
    if final and not recorder.has_recorded("grad"):
        warn("grads='final' recorded nothing: call backward() inside the block")
    if optimizer is not None and not recorder.has_recorded("param"):
        warn("optimizer= recorded nothing: call its step() inside the block")
