"""An engine for language models takes token ids, and none of the other arguments of a transformers model."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.formats.live import is_tensor
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.runtime import Arguments

IDS = "input_ids"


def implied_inputs(ids: Array) -> dict[str, Array]:
    """Return what a transformers model takes these arguments to be when they are not given."""
    return {
        "attention_mask": np.ones_like(ids),
        "position_ids": np.broadcast_to(np.arange(ids.shape[-1]), ids.shape),
        "token_type_ids": np.zeros_like(ids),
    }


def token_ids(arguments: Arguments, engine: str) -> Array:
    """Return a row for each sequence. Options such as `use_cache` are for the other side only."""
    others = {name: value for name, value in arguments.kwargs.items() if is_tensor(value) and np.ndim(value)}
    given = [*arguments.args, *([others.pop(IDS)] if IDS in others else [])]
    ids = as_numpy(given[0]) if len(given) == 1 and is_tensor(given[0]) else np.zeros(0)
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or not ids.size:
        hint = f"give integers of shape [sequences, tokens], as the only positional argument or as {IDS}"
        raise TensorQLError(f"{engine} takes token ids, and nothing else", hints=[hint])
    implied = implied_inputs(ids)
    for name, value in others.items():
        if name not in implied or not (as_numpy(value) == implied[name]).all():
            hint = "give sequences of one length, without padding"
            raise TensorQLError(f"{engine} takes only token ids, and cannot follow {name}", hints=[hint])
    return ids
