"""torch may compute in something coarser than the types of its values: under autocast, or in TF32."""

from __future__ import annotations

from typing import Any

import torch

from tensorql.trace.precision import EXACT, INT8, TF32, Precision, precision_named

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention")


def precision_of_call(function: str, result: Any) -> Precision:
    """Return the arithmetic of a function that has just given this tensor, if its type may not show it."""
    device = result.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return precision_named(torch.get_autocast_dtype(device))
    if result.dtype != torch.float32:
        return EXACT
    if function.startswith(("conv", "lstm", "gru", "rnn")):
        return _setting(torch.backends.cudnn, "conv") if result.is_cuda else EXACT
    if function in _PRODUCTS:
        return _setting(torch.backends.cuda.matmul if result.is_cuda else torch.backends.mkldnn, "matmul")
    return EXACT


def _setting(backend: Any, operation: str) -> Precision:
    """From torch 2.9 on, each operation has `fp32_precision`. Before, a backend has `allow_tf32`."""
    setting = getattr(getattr(backend, operation, backend), "fp32_precision", None)
    if setting is None:
        return TF32 if getattr(backend, "allow_tf32", False) else EXACT
    return precision_named(setting) if setting in ("tf32", "bf16") else EXACT


def precision_of_parameters(module: Any) -> Precision:
    if (packed := getattr(module, "_packed_params", None)) is not None:  # It is a layer of `torch.ao`.
        return precision_named("float16") if getattr(packed, "dtype", None) == torch.float16 else INT8
    floats = (own.dtype for own in module.parameters(recurse=False) if own.is_floating_point())
    return max(map(precision_named, floats), default=EXACT)
