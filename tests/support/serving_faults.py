"""Faults in how a language model serves: in its cache, its masks, its positions and its packing.

Each is planted by a hook on one module, and returns its path and a text, or None for a model without it.
"""

import inspect
from collections import Counter

import torch

from tensorql.capture.names import cache_tensors

CACHE_DAMAGES = {
    "a slot is zeroed": lambda state, rng: state.select(-2, rng.randrange(state.shape[-2])).zero_(),
    "it is rolled": lambda state, rng: state.copy_(state.roll(1, -2)),
    "it is scaled": lambda state, rng: state.mul_(rng.choice([0.5, 0.9, 1.1])),
    "it is kept in float8": lambda state, rng: state.copy_(state.to(torch.float8_e5m2)),
    "a head is lost": lambda state, rng: state[:, 0].zero_(),
    "the first slot is overwritten": lambda state, rng: state[..., 0, :].copy_(state[..., -1, :]),
}


def mixers(model):
    """Return the paths of the modules that mix tokens, by their layer."""
    endings = ("Attention", "Mixer", "ShortConv")
    return [path for path, module in model.named_modules() if type(module).__name__.endswith(endings)]


def _change_argument(module, names, change):
    def hook(module, args, kwargs):
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        for name in names:
            if torch.is_tensor(bound.arguments.get(name)):
                bound.arguments[name] = change(bound.arguments[name], bound.arguments)
        return bound.args, bound.kwargs

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _cache_of(args, kwargs):
    return next((each for each in (*args, *kwargs.values()) if type(each).__name__.endswith("Cache")), None)


def in_cache(model, rng):
    layer, path = rng.choice(list(enumerate(mixers(model))))
    text, damage = rng.choice(list(CACHE_DAMAGES.items()))
    first_call = rng.randrange(1, 8)
    is_once = rng.random() < 0.5
    which = rng.randrange(2)
    seed = rng.random()
    calls = Counter()

    def hook(module, args, kwargs, output):
        if (cache := _cache_of(args, kwargs)) is None:
            return
        cache.n_calls = getattr(cache, "n_calls", calls) + Counter([path])
        n_calls = cache.n_calls[path]
        states = [state for name, state in cache_tensors(cache) if name.startswith(f"cache.{layer}.")]
        states = [state for state in states if state.ndim > 2 and state.numel()]
        if states and (n_calls == first_call or (n_calls > first_call and not is_once)):
            damage(states[which % len(states)], type(rng)(seed))

    model.get_submodule(path).register_forward_hook(hook, with_kwargs=True)
    return path, f"in the cache of {path}, {text}"


def _causal_like(mask):
    if mask.ndim != 4:
        return torch.ones_like(mask)
    is_seen = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(mask.shape[-1] - mask.shape[-2])
    return (
        is_seen.expand(mask.shape)
        if mask.dtype == torch.bool
        else (~is_seen * -1e9).to(mask).expand(mask.shape)
    )


def _seeing_ahead(mask):
    return (
        mask if mask.ndim != 4 else torch.maximum(mask, torch.cat([mask[..., 1:, :], mask[..., -1:, :]], -2))
    )


MASK_DAMAGES = {
    "all rows get the first row's": lambda mask: mask[:1].expand(mask.shape),
    "padding is shifted by one": lambda mask: (
        torch.maximum(mask, mask.roll(-1, -1)) if len(mask) > 1 else mask
    ),
    "padding is not masked": lambda mask: _causal_like(mask) if len(mask) > 1 else mask,
    "a token sees the next": _seeing_ahead,
}


def in_mask(model, rng):
    path = rng.choice(mixers(model))
    text, damage = rng.choice(list(MASK_DAMAGES.items()))
    _change_argument(model.get_submodule(path), ["attention_mask"], lambda mask, _: damage(mask))
    return path, f"in the mask of {path}, {text}"


def in_packing(model, rng):
    path = rng.choice(mixers(model))
    is_off_by_one = rng.random() < 0.5

    def change(mask, _):
        if mask.ndim != 4 or len(mask) > 1 or mask.shape[-1] != mask.shape[-2]:
            return mask
        # Only in a packed row does a token other than the first not see the one before it.
        is_seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] > -1e4
        starts = (~is_seen.diagonal(-1)).nonzero().flatten() + 1
        mask = mask.clone()
        for start in starts.tolist():
            mask[..., start : start + 3, start - 1 if is_off_by_one else 0 : start] = mask[0, 0, 0, 0]
        return mask

    _change_argument(model.get_submodule(path), ["attention_mask"], change)
    return (
        path,
        f"in {path}, packed sequences see {'the last token' if is_off_by_one else 'all'} of the one before",
    )


POSITION_DAMAGES = {
    "they start again in each call": lambda positions: positions - positions[..., :1],
    "they are one too high after the first call": lambda positions: positions + (positions[..., :1] > 0),
    "they count the columns": lambda positions: positions[..., :1] + torch.arange(positions.shape[-1]),
    "they stop growing in a cache": lambda positions: (
        positions.clamp(max=9) if positions.numel() == 1 else positions
    ),
}


def in_positions(model, rng):
    paths = [
        path for path, _ in model.named_modules() if path.endswith(("rotary_emb", "wpe", "embed_positions"))
    ]
    if not paths:
        return None
    path = rng.choice(paths)
    text, damage = rng.choice(list(POSITION_DAMAGES.items()))
    _change_argument(
        model.get_submodule(path), ["position_ids", "input"], lambda positions, _: damage(positions)
    )
    return path, f"in the positions of {path}, {text}"


FAULTS = (in_cache, in_mask, in_positions, in_packing)
