"""Each check runs the same tokens in another way, and returns their scores as a plain prefill has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from tensorql.core.records import dataclass
from tensorql.invariance.language_model import LanguageModel, Unsupported

_N_ADDED = 5
"""Padding and packing add this many tokens. It is odd, so that it fits no block of a kernel."""


@dataclass(frozen=True)
class Check:
    run: Callable[[LanguageModel, Any], Any]
    n_added: int = 0
    """`n_added` is how much longer than the ids its longest sequence is."""
    share: float = 1.0
    """It returns the scores of this share of the tokens, from the first on."""


def _others(model: LanguageModel, ids: Any, shape: Sequence[int], seed: int = 1) -> Any:
    """The last tokens of a vocabulary are often padding, or stand for images."""
    n_tokens = model.n_tokens or int(ids.max()) + 1
    rng = torch.Generator().manual_seed(seed)
    return torch.randint(n_tokens - n_tokens // 8, tuple(shape), generator=rng, device="cpu").to(ids)


def _repeat(model: LanguageModel, ids: Any) -> Any:
    """Other tokens go first, so that whatever a call leaves behind is wrong for the next."""
    model.scores(_others(model, ids, ids.shape))
    return model.scores(ids)


def _in_chunks(model: LanguageModel, ids: Any, edges: Sequence[int]) -> Any:
    cache = None
    scores = []
    for start, stop in pairwise(edges):
        part, cache = model.continued(ids[:, start:stop], cache, start)
        scores.append(part)
    return torch.cat(scores, 1)


def _decode(model: LanguageModel, ids: Any) -> Any:
    return _in_chunks(model, ids, range(ids.shape[1] + 1))


def _chunked(model: LanguageModel, ids: Any) -> Any:
    """One token follows the first chunk, as it follows a prompt."""
    length = ids.shape[1]
    first = max(2, length // 3)
    return _in_chunks(model, ids, sorted({0, first, first + 1, min(length, 2 * first + 2), length}))


def _padded(model: LanguageModel, ids: Any, is_left: bool) -> Any:
    """The batch starts with a longer sequence, which is why the others are padded."""
    if not model.takes("attention_mask"):
        raise Unsupported("it takes no attention_mask")
    length = ids.shape[1]
    real = slice(_N_ADDED, None) if is_left else slice(length)
    batch = _others(model, ids, (1 + len(ids), length + _N_ADDED))
    pad = getattr(model.config, "pad_token_id", None)
    batch[1:] = pad if isinstance(pad, int) and 0 <= pad < (model.n_tokens or 0) else 0
    batch[1:, real] = ids
    mask = torch.zeros_like(batch)
    mask[0] = 1
    mask[1:, real] = 1
    positions = (mask.cumsum(1) - 1).clamp(min=0) if is_left and model.takes_positions else None
    return model.scores(batch, attention_mask=mask, position_ids=positions)[1:, real]


def _batched(model: LanguageModel, ids: Any) -> Any:
    before, after = _others(model, ids, (2, 1, ids.shape[1]))
    return model.scores(torch.cat([before, ids, after]))[1:-1]


def _packed(model: LanguageModel, ids: Any) -> Any:
    model.check_packs()
    packed = torch.cat([_others(model, ids, (len(ids), _N_ADDED)), ids], 1)
    positions = torch.cat([torch.arange(_N_ADDED), torch.arange(ids.shape[1])]).to(ids)
    return model.scores(packed, position_ids=positions.expand(packed.shape))[:, _N_ADDED:]


def _causal(model: LanguageModel, ids: Any) -> Any:
    if not model.is_causal:
        raise Unsupported("it is an encoder")
    n_kept = n_compared(CHECKS["causal"], ids.shape[1])
    others = _others(model, ids, ids.shape)
    others = torch.where(others == ids, (ids - 1).abs(), others)
    return model.scores(torch.cat([ids[:, :n_kept], others[:, n_kept:]], 1))[:, :n_kept]


def n_compared(check: Check, length: int) -> int:
    return int(length * check.share)


CHECKS = {
    "repeat": Check(_repeat),
    "decode": Check(_decode),
    "chunked": Check(_chunked),
    "left_padded": Check(lambda model, ids: _padded(model, ids, is_left=True), _N_ADDED),
    "right_padded": Check(lambda model, ids: _padded(model, ids, is_left=False), _N_ADDED),
    "batched": Check(_batched),
    "packed": Check(_packed, _N_ADDED),
    "causal": Check(_causal, share=0.75),
}
