"""The batches are the user's own, windows of a text, or text that the model writes itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.locate.inputs import longest_sequence, tokenizer_of
from tensorql.runtimes.runtime import Arguments, Request, positional_names
from tensorql.runtimes.tokens import IDS
from tensorql.runtimes.torch.state import ModelState

_WINDOW = 512
_N_SAMPLES = 8
_SAMPLE_LENGTH = 128


@dataclass(frozen=True)
class Batches:
    given: Iterable[Any]

    def __iter__(self) -> Iterator[Arguments]:
        for batch in self.given:
            if isinstance(batch, Arguments):
                yield batch
            elif isinstance(batch, Mapping):
                yield Arguments((), dict(batch))
            else:
                yield Arguments(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    @property
    def count(self) -> int | None:
        try:
            return len(self.given) if isinstance(self.given, Sized) else None
        except TypeError:  # A loader has no length if its dataset has none.
            return None


def for_model(batch: Arguments, model: Any) -> Arguments:
    """A transformers model gets its arguments by name, so that a mask is known, and keeps no cache."""
    if not hasattr(model, "main_input_name"):
        return batch
    names = positional_names(model.forward)
    named = dict(zip(names, batch.args))
    if len(named) < len(batch.args) or named.keys() & batch.kwargs.keys():
        return batch
    without_cache = {"use_cache": False} if "use_cache" in names else {}
    return Arguments((), without_cache | named | dict(batch.kwargs))


def windows_of(model: Any, text: str, request: Request) -> list[Arguments]:
    """Each window has the special tokens that a text of its own would have."""
    if getattr(model, "main_input_name", None) != IDS:
        raise TensorQLError("a text needs a transformers model that takes token ids")
    tokenizer = tokenizer_of(model, request)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)[IDS]
    if not text.strip() or not ids:
        raise TensorQLError(
            "the text is empty" if not text.strip() else "the text has no tokens; is there a tokenizer?"
        )
    # Where a short text's own tokens lie among the special ones shows what goes before and after a window.
    plain, marked = (tokenizer("a", add_special_tokens=special)[IDS] for special in (False, True))
    at = next((at for at in range(len(marked)) if marked[at : at + len(plain)] == plain), 0)
    before, after = marked[:at], marked[at + len(plain) :]
    length = min(_WINDOW, longest_sequence(model) or _WINDOW) - len(before) - len(after)
    return [
        _arguments(model, [*before, *ids[start : start + length], *after])
        for start in range(0, len(ids), length)
    ]


def samples_of(model: Any) -> list[Arguments]:
    config: Any = getattr(model, "config", None)
    if (
        getattr(model, "main_input_name", None) != IDS
        or config.is_encoder_decoder
        or not model.can_generate()
    ):
        hint = "give --text or --inputs, or in Python args, kwargs, batches or text"
        raise TensorQLError("only a language model that generates text can do without inputs", hints=[hint])
    start = getattr(config.get_text_config(), "bos_token_id", None) or 0
    ids = torch.full((_N_SAMPLES, 1), start, device=model.device)
    length = min(_SAMPLE_LENGTH, longest_sequence(model) or _SAMPLE_LENGTH)
    plain = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
    state = ModelState(model)
    try:
        samples = model.eval().generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, use_cache=True, pad_token_id=start,
            min_new_tokens=length - 1, max_new_tokens=length - 1, **plain,
        )  # fmt: skip
    finally:
        state.restore()
    return [_arguments(model, sample) for sample in samples.tolist()]


def _arguments(model: Any, ids: list[int]) -> Arguments:
    tensor = torch.tensor([ids])
    if model.config.is_encoder_decoder:
        start = torch.tensor([[getattr(model.config, "decoder_start_token_id", None) or 0]])
        return Arguments((), {IDS: tensor, "decoder_input_ids": torch.cat([start, tensor[:, :-1]], 1)})
    return Arguments((tensor,), {})
