"""Modules and parameters have the paths that they would have if nothing were compiled or sharded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorql.capture.names import ROOT

COMPILED = "_orig_mod"
"""`torch.compile` keeps the module that it wraps under this name."""


def uncompiled(model: Any) -> Any:
    return getattr(model, COMPILED, model)


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in (COMPILED, "_fsdp_wrapped_module"))


def module_paths(model: Any) -> Iterator[tuple[str, Any]]:
    for full_path, module in model.named_modules():
        if COMPILED not in module._modules:
            yield ".".join(part for part in full_path.split(".") if part != COMPILED) or ROOT, module
