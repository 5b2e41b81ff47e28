"""Attention, and a choice such as top-k, are opened: what enters and leaves them becomes steps.

Fused and eager attention then have the same steps, and a replayed run follows the other side's choices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from tensorql.capture.recorder import attention_settings
from tensorql.core.dtypes import Array
from tensorql.trace.parts import MASK_FILL

_FUSED = "scaled_dot_product_attention"
_FUSED_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_PRODUCTS = ("matmul", "bmm")
_CHOICES = {"topk": 2, "sort": 1, "argsort": 1, "argmax": 1, "argmin": 1, "max": 1, "min": 1}
"""Each function takes `dim` at this position."""


class Steps(Protocol):
    """`Steps` records within one call of a module."""

    def enters(self, name: str, tensor: Any, form: Any) -> tuple[Any, bool]:
        """Record `form` as the way in which `tensor` enters a function.

        Return what the function is to take, and whether that has this form.
        """

    def stands(self, name: str, tensor: Any) -> Any:
        """Record a tensor, and return what takes its place, here and wherever it is used later."""

    def leaves(self, name: str, tensor: Any, **facts: object) -> Any:
        """Record a function's result, and return what the run goes on with."""

    def note_undefined(self, names: Sequence[str], flags: Array) -> None:
        """Say that these rows of the latest steps of these names mean nothing."""

    def forget(self, names: Sequence[str]) -> None:
        """Take back the steps of these names."""

    def is_activation(self, value: Any) -> bool: ...


class Opener:
    """An `Opener` follows the functions of one call of a module."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._has_product = False
        self._has_weights = False
        self._has_attention = False
        self._gives_attention = False
        self._blind_queries: Array | None = None
        self._unseen_keys: Array | None = None

    def before(self, function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Return the arguments that a function is to take."""
        if function == _FUSED:
            return self._into_fused(args, kwargs)
        if function in _PRODUCTS and len(args) == 2 and all(map(self._is_heads, args)):
            return self._into_product(*args), kwargs
        if function == "softmax":
            self._has_weights = self._has_product
            if self._has_product and args and self._is_heads(args[0]):
                self._note_mask(args[0], args[0].shape)
        if _is_choice(function, args, kwargs) and self._steps.is_activation(args[0]):
            return (self._steps.stands("scores", args[0]), *args[1:]), kwargs
        return args, kwargs

    def after(self, function: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any | None:
        """Return what the run goes on with, or None if this function is not one that is opened."""
        if function == _FUSED:
            named = _named(args, kwargs)
            self._note_mask(named.get("attn_mask"), (*named["query"].shape[:-1], named["key"].shape[-2]))
            return self._attention(result, **_settings(named))
        if function in _PRODUCTS and self._gives_attention:
            self._gives_attention = False
            return self._attention(result)
        if _is_choice(function, args, kwargs) and self._steps.is_activation(args[0]):
            return self._chosen(args[0], _dim_of(function, args, kwargs), result)
        return None

    def close(self) -> None:
        """Products that no softmax followed were not attention."""
        if self._has_product and not self._has_attention:
            self._steps.forget(["query", "key"])

    def blind_rows(self, tensor: Any) -> Array | None:
        """Flag the rows of queries that see no key. Kernels give zeros for those, or any mean of values."""
        flags = self._blind_queries
        return flags if flags is not None and flags.shape == tensor.shape[:-1] else None

    def _note_mask(self, mask: Any, shape: Sequence[int]) -> None:
        """`mask` may also be the scores that it was added to. `shape` is that of the scores."""
        self._blind_queries = None
        self._unseen_keys = None
        if mask is None or mask.ndim < 2 or not mask.numel():
            return
        least_seen = 0 if mask.dtype == torch.bool else MASK_FILL
        is_blind = (mask.amax(-1) <= least_seen).expand(shape[:-1])
        is_unseen = (mask.amax(-2) <= least_seen).expand(*shape[:-2], shape[-1])
        self._blind_queries = is_blind.cpu().numpy() if is_blind.any() else None
        self._unseen_keys = is_unseen.cpu().numpy() if is_unseen.any() else None

    def _attention(self, result: Any, **facts: object) -> Any:
        if self._unseen_keys is not None:
            self._steps.note_undefined(["key", "value"], self._unseen_keys)
        return self._steps.leaves("attention", result, **facts)

    def _is_heads(self, value: Any) -> bool:
        return self._steps.is_activation(value) and value.ndim >= 3

    def _into_fused(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._has_attention = True
        named = _named(args, kwargs)
        query = named["query"]
        for name in _FUSED_PARAMETERS[:3]:
            tensor = named[name]
            form = tensor
            if named.get("enable_gqa"):  # Eager attention repeats the shared heads first.
                form = tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)
            named[name], _ = self._steps.enters(name, tensor, form)
        return [named.pop(name) for name in _FUSED_PARAMETERS[: len(args)]], named

    def _into_product(self, left: Any, right: Any) -> tuple[Any, Any]:
        if self._has_weights:
            self._has_weights = False
            self._has_attention = True
            self._gives_attention = True
            return left, self._steps.enters("value", right, right)[0]
        self._has_product = True
        query, _ = self._steps.enters("query", left, left)
        key, is_in_form = self._steps.enters("key", right, right.mT)
        return query, key.mT if is_in_form else key

    def _chosen(self, scores: Any, dim: int, result: Any) -> Any:
        if torch.is_tensor(result):
            return self._steps.leaves("choice", result)
        indices = self._steps.leaves("choice", result.indices)
        if indices is result.indices:
            return result
        places = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
        places = places.clamp(0, scores.shape[dim] - 1)
        result.values.copy_(scores.gather(dim, places).reshape(indices.shape))
        return type(result)((result.values, indices))


def _is_choice(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function not in _CHOICES or not args or not torch.is_tensor(args[0]) or "out" in kwargs:
        return False
    has_dim = "dim" in kwargs or (len(args) > 1 and isinstance(args[1], int))
    return bool(args[0].is_floating_point() and (has_dim or function not in ("max", "min")))


def _dim_of(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    at = _CHOICES[function]
    return args[at] if len(args) > at else kwargs.get("dim", kwargs.get("axis", -1))  # type: ignore[no-any-return]


def _named(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_FUSED_PARAMETERS, args)) | kwargs


def _settings(named: dict[str, Any]) -> dict[str, object]:
    query = named["query"]
    shape = query.shape[-2], named["key"].shape[-2]
    mask = named.get("attn_mask")
    if mask is None:
        is_seen = torch.ones(shape, dtype=torch.bool)
        is_seen = is_seen.tril() if named.get("is_causal") else is_seen
    else:
        is_seen = mask if mask.dtype == torch.bool else mask > MASK_FILL
    hidden = 1 - int(is_seen.sum()) / max(1, is_seen.numel())
    scale = named.get("scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attention_settings(hidden, scale)
