"""`db.capture`: a torch model's activations, gradients and caches, recorded by hooks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorql.capture.selection import Choice, Selection
from tensorql.capture.writer import Writer, warn
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.execution.session import Session
from tensorql.formats.live_torch import is_module


@contextmanager
def capture(
    state: Session,
    model: Any,
    name: str,
    include: Choice = None,
    exclude: Choice = None,
    grads: bool = False,
    cache: bool = False,
    replace: bool = False,
    codec: str | None = None,
    ops: bool = False,
    replay: Snapshot | None = None,
) -> Iterator[Writer]:
    """Record what `model` computes inside the block. Yields the writer, for anything else worth keeping."""
    if not is_module(model):
        hint = "for other frameworks, use db.writer"
        raise TensorQLError(f"capture needs a torch.nn.Module, not a {type(model).__name__}", hints=[hint])
    from tensorql.capture.torch_recorder import TorchRecorder, uncompiled

    chosen = Selection("include", include), Selection("exclude", exclude)
    source = f"a capture of {type(uncompiled(model)).__name__}"
    with Writer(state, name, replace, codec, replay=replay, source=source) as writer:
        recorder = TorchRecorder(writer, model, *chosen, grads=grads, cache=cache, ops=ops)
        with recorder.attached():
            yield writer
        recorder.check_recorded()
    for message in recorder.warnings():
        warn(message)
