"""A language model that is given no arguments gets token ids: those of a text, or seeded ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorql.capture.names import ROOT, Path, parts_of, with_parts
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, require
from tensorql.runtimes.arrays import as_numpy, as_torch
from tensorql.runtimes.loading import loading
from tensorql.runtimes.runtime import Arguments, Request, Runtime
from tensorql.runtimes.tokens import IDS, implied_inputs

_USUAL_LENGTH = 256
_PAST_A_WINDOW = 32
_LONGEST_WINDOW = 1024
"""The ids reach past a sliding window up to this long. A longer one would cost too much."""
_RESERVED_POSITIONS = 2
"""RoBERTa and its kin count positions from after the padding token's id."""


def pretrained_model(side: Runtime | None) -> Any:
    """Return the transformers model that a side is, or None."""
    model = side.module(ROOT) if side and side.result_name == ROOT else None
    return model if hasattr(model, "main_input_name") else None


class Tokens:
    def __init__(self, model: Any, text: str | None, request: Request) -> None:
        if model.main_input_name != IDS:
            hint = "give them with --inputs FILE, or as args or kwargs"
            raise TensorQLError(
                f"the reference takes {model.main_input_name}, and not token ids", hints=[hint]
            )
        self._config = model.config.get_text_config()
        self._has_decoder = model.config.is_encoder_decoder
        self._of_text = None if text is None else _tokenized(model, text, request)

    def arguments(self, example: Arguments | None = None) -> Arguments:
        """`example` is the form that the port was built for, if any."""
        found = (example.args, example.kwargs) if example else ()
        place, given = next(
            ((keys, part) for keys, part in parts_of(found) if _are_ids(keys, part)), ((), None)
        )
        if example is None or given is None:
            ids = as_torch(self._ids(None))
            return (
                Arguments((), {IDS: ids, "decoder_input_ids": ids})
                if self._has_decoder
                else Arguments((ids,), {})
            )
        chosen = self._ids(tuple(given.shape))
        implied = implied_inputs(chosen)

        def replaced(keys: Path, part: Any) -> Any:
            values = chosen if keys == place else implied.get(str(keys[-1]))
            return part if values is None else as_torch(values.astype(as_numpy(part).dtype))

        return Arguments(*with_parts(found, replaced))

    def _ids(self, shape: Shape | None) -> Array:
        if self._of_text is not None:
            return self._of_text
        return np.random.default_rng(0).integers(0, self._n_ordinary_tokens(), shape or (1, self._length()))

    def _n_ordinary_tokens(self) -> int:
        """The last of a vocabulary are often padding or stand for images."""
        n_tokens: int = self._config.vocab_size
        return n_tokens - n_tokens // 8

    def _length(self) -> int:
        window = getattr(self._config, "sliding_window", None) or 0
        length = max(_USUAL_LENGTH, window + _PAST_A_WINDOW if window <= _LONGEST_WINDOW else 0)
        longest = getattr(self._config, "max_position_embeddings", None)
        return min(length, max(1, longest - _RESERVED_POSITIONS)) if longest else length


def _are_ids(keys: Path, part: Any) -> bool:
    return keys in ((0, 0), (1, IDS)) and hasattr(part, "shape")


def _tokenized(model: Any, text: str, request: Request) -> Array:
    transformers = require("transformers", "transformers", "tokenising a text")
    if not model.name_or_path:
        raise TensorQLError("the reference was not loaded from a folder, so it has no tokenizer for the text")
    with loading(f"transformers cannot load the tokenizer of '{model.name_or_path}'"):
        trust = request.trust_remote_code
        ids = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=trust)(text)[
            IDS
        ]
    if not len(ids):
        raise TensorQLError(f"the text has no tokens; is there a tokenizer in '{model.name_or_path}'?")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and len(ids) > longest:
        raise TensorQLError(f"the text has {len(ids):,} tokens, and the model takes at most {longest:,}")
    return np.array([ids], np.int64)
