"""A language model that is given no arguments gets token ids: those of a text, or seeded ones."""

from __future__ import annotations

from collections.abc import Mapping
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


def pretrained_model(side: Runtime) -> Any:
    """Return the transformers model that a side is, or None."""
    model = side.module(ROOT) if side.result_name == ROOT else None
    return model if hasattr(model, "main_input_name") else None


class Tokens:
    def __init__(self, model: Any, text: str | None, request: Request, length: int = _USUAL_LENGTH) -> None:
        self._usual_length = length
        self._config = model.config.get_text_config()
        self._longest = longest_sequence(model)
        self._has_decoder = model.config.is_encoder_decoder
        self._of_text = None if text is None else _tokenized(model, text, request)

    def ids(self, settings: Mapping[str, Any] | None = None) -> Array:
        """`settings` are those of a port."""
        return self._ids((1, self._length(settings or {})))

    def arguments(self, port: Runtime | None = None) -> Arguments:
        """Once the port is open, they take the form that it was built for, and reach past its window too."""
        example = port.example() if port else None
        parts = (example.args, example.kwargs) if example else ()
        shapes = {keys: tuple(part.shape) for keys, part in parts_of(parts) if _are_ids(keys, part)}
        if not shapes:
            ids = as_torch(self.ids(port.settings() if port else None))
            if self._has_decoder:
                return Arguments((), {IDS: ids, "decoder_input_ids": ids})
            return Arguments((ids,), {})
        chosen = self._ids(next(iter(shapes.values())))
        implied = implied_inputs(chosen)

        def replaced(keys: Path, part: Any) -> Any:
            values = chosen if keys in shapes else implied.get(str(keys[-1]))
            return part if values is None else as_torch(values.astype(as_numpy(part).dtype))

        return Arguments(*with_parts(parts, replaced))

    def _ids(self, shape: Shape) -> Array:
        if self._of_text is not None:
            return self._of_text
        # The last tokens of a vocabulary are often padding, or stand for images.
        n_tokens = self._config.vocab_size
        return np.random.default_rng(0).integers(0, n_tokens - n_tokens // 8, shape)

    def _length(self, of_port: Mapping[str, Any]) -> int:
        windows = getattr(self._config, "sliding_window", None), of_port.get("sliding_window")
        reached = (window for window in windows if isinstance(window, int) and window <= _LONGEST_WINDOW)
        length = max(self._usual_length, max(reached, default=0) + _PAST_A_WINDOW)
        return min(length, self._longest or length)


def _are_ids(keys: Path, part: Any) -> bool:
    return keys in ((0, 0), (1, IDS)) and hasattr(part, "shape")


def longest_sequence(model: Any) -> int | None:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return longest - _RESERVED_POSITIONS if longest > _RESERVED_POSITIONS else None


def tokenizer_of(model: Any, request: Request) -> Any:
    transformers = require("transformers", "transformers", "tokenising a text")
    if not model.name_or_path:
        raise TensorQLError("the reference was not loaded from a folder, so it has no tokenizer for the text")
    with loading(f"transformers cannot load the tokenizer of '{model.name_or_path}'"):
        trust = request.trust_remote_code
        return transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=trust)


def _tokenized(model: Any, text: str, request: Request) -> Array:
    if not text:
        raise TensorQLError("the text is empty")
    ids = tokenizer_of(model, request)(text, verbose=False)[IDS]
    if not len(ids):
        raise TensorQLError(f"the text has no tokens; is there a tokenizer in '{model.name_or_path}'?")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and len(ids) > longest:
        raise TensorQLError(f"the text has {len(ids):,} tokens, and the model takes at most {longest:,}")
    return np.array([ids], np.int64)
