"""Handle the tensors and models of torch.distributed. Whoever has one has imported it, so this never does."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def is_distributed_run() -> bool:
    group = sys.modules.get("torch.distributed")
    return bool(group and group.is_available() and group.is_initialized() and group.get_world_size() > 1)


def whole(value: Any) -> Any:
    """Gathering a DTensor is a collective: every rank must ask for the same ones, in the same order."""
    if is_dtensor(value):
        value = value.detach().full_tensor()
    if _is_a(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        value = value.trigger_wait()
    return value


def without_ddp(model: Any) -> Any:
    return model.module if _is_a(model, "torch.nn.parallel", "DistributedDataParallel") else model


def whole_parameters(model: Any) -> AbstractContextManager[object]:
    """The first FSDP keeps flat shards, which have their names and shapes only inside this context."""
    if is_flat_sharded(model):
        return model.summon_full_params(model, writeback=False, with_grads=True)  # type: ignore[no-any-return]
    return nullcontext()


def is_flat_sharded(model: Any) -> bool:
    return _is_a(model, "torch.distributed.fsdp", "FullyShardedDataParallel")
