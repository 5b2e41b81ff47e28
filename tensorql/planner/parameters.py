"""Tell a model's state from its activations. A mask must never hide an error in its state."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array

ACTIVATION_KINDS = ("input", "output")
_PART = re.compile(r"[^./:]+")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_OF_STATE = re.compile(
    r"param(eter)?s?|variables|vars|buffers|constants?|initializers?|(state|batch)_(dict|stats)|state"
    r"|opt(im(i[sz]er)?)?(_states?)?|ema|grad(ient)?s?",
    re.IGNORECASE,
)
"""Such a part makes state of all that lies under it, as in `params/wte` and `optimizer.state.0.m`."""

_STATE_WORD = re.compile(
    r"q?weights?|bias(es)?|kernel|gamma|beta|scales?|qzeros|param(eter)?s?|buffer|const(ant)?|lora|table"
    r"|emb(ed(dings?)?)?|w[a-z]?|b|wte|wpe|pe|cls|running|moving|freqs?|cached"
    r"|grad(ient)?s?|avg|momentum|moments?|velocity|mu|nu|adam"
)
_ACTIVATION_WORD = re.compile(
    r"(in|out)(puts?)?|hidden|states|logits|act(ivation)?s?|scores|probs|loss|embeds|[hxy]"
)


def model_state(catalog: Catalog) -> Array:
    """Flag the rows that are state.

    Where a row has no `kind` its name decides, and a doubt counts as state.
    """
    kinds = catalog.column("kind")
    flags = np.array([kind not in ACTIVATION_KINDS for kind in kinds], bool)
    untold = np.flatnonzero([kind is None for kind in kinds])
    paths = [tuple(_PART.findall(name)) for name in catalog.name[untold]]
    is_named_so = [_is_named_as_state(path) for path in paths]
    modules = _modules_of(path for path, is_state in zip(paths, is_named_so) if is_state)
    is_checkpoint = 2 * sum(is_named_so) > len(catalog)
    for row, path, is_state in zip(untold, paths, is_named_so):
        # `mixer.A_log` lies beside `mixer.proj.weight`, but a module's own name stands for its output.
        is_beside_state = (is_checkpoint or path[:1] in modules) and path not in modules
        flags[row] = is_state or (is_beside_state and not _is_named_as_activation(path))
    return flags


def _last_words(path: tuple[str, ...]) -> list[str]:
    """Return the words of the last part that is no number."""
    last = next((part for part in reversed(path) if not part.isdigit()), "")
    return [word.lower() for word in _WORD.findall(last)]


def _is_named_as_activation(path: tuple[str, ...]) -> bool:
    return any(_ACTIVATION_WORD.fullmatch(word) for word in _last_words(path)[-1:])


def _is_named_as_state(path: tuple[str, ...]) -> bool:
    if any(_OF_STATE.fullmatch(part) for part in path):
        return True
    words = _last_words(path)
    if words[:1] in (["w"], ["weight"], ["bias"]):  # As in `W_out` and `weight_ih`.
        return True
    return any(map(_STATE_WORD.fullmatch, words)) and not _is_named_as_activation(path)


def _modules_of(paths: Iterable[tuple[str, ...]]) -> set[tuple[str, ...]]:
    return {path[:length] for path in paths for length in range(1, len(path))}
