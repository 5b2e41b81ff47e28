"""A language model is called as transformers calls one, with those of the arguments that it takes."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tensorql.capture.names import parts_of
from tensorql.core.errors import TensorQLError
from tensorql.runtimes.torch.compiled import compiled_parts, without_limit_of_compilations
from tensorql.runtimes.torch.paths import uncompiled

_CACHES = ("cache", "past_key_values", "cache_params", "state")
_OF_POSITIONS = re.compile(r"wpe|pos")
_MOST_RESERVED = 2
"""Some tables start this many rows before position 0."""


class Unsupported(Exception):
    """The model cannot take a check. The message says why."""


class LanguageModel:
    def __init__(self, module: Any) -> None:
        self.module = module
        self._inner = list(_wrapped(uncompiled(module)))
        self.pretrained = next((each for each in self._inner if hasattr(type(each), "main_input_name")), None)
        self._names = {name for each in self._inner for name in _parameters(each)}
        self._names |= {"use_cache"} if self.pretrained else set()  # Some classes only hand it on.
        self._cache = next((name for name in _CACHES if name in self._names), None)
        config = self.pretrained and self.pretrained.config
        if config is not None and config.is_encoder_decoder:
            hint = "tql.locate can hold two functions that run it in different ways against each other"
            raise TensorQLError("invariance takes a model without a separate encoder", hints=[hint])
        self.config = None if config is None else config.get_text_config()

    @property
    def device(self) -> Any:
        device = next((each.device for each in self.module.parameters()), torch.device("cpu"))
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def n_tokens(self) -> int | None:
        """Return the size of the vocabulary, if that can be seen."""
        tables = (
            each.num_embeddings for each in self.module.modules() if isinstance(each, torch.nn.Embedding)
        )
        return getattr(self.config, "vocab_size", None) or next(tables, None)

    @property
    def longest(self) -> int | None:
        """Return the length of its table of positions. A model that computes them takes any number."""
        longest = getattr(self.config, "max_position_embeddings", None) or getattr(
            self.config, "max_seq_len", 0
        )
        tables = [
            *self.module.buffers(),
            *(
                each.weight
                for path, each in self.module.named_modules()
                if isinstance(each, torch.nn.Embedding) and _OF_POSITIONS.search(path)
            ),
        ]
        has_table = any(
            longest <= size <= longest + _MOST_RESERVED for each in tables for size in each.shape[-2:-1]
        )
        return longest if has_table or hasattr(self.config, "max_seq_len") else None

    @contextmanager
    def compiling_every_shape(self) -> Iterator[None]:
        """The graphs for these shapes must not count towards the limit of the user's own compilations."""
        with ExitStack() as stack:
            if compiled_parts(self.module, self.module):
                stack.callback(torch.compiler.reset)
                stack.enter_context(without_limit_of_compilations())
            yield

    def takes(self, name: str) -> bool:
        return name in self._names

    def scores(self, ids: Any, **given: Any) -> Any:
        """Make one forward pass without a cache. An argument that the model does not take is left out."""
        return _scores_in(self._call(ids, use_cache=False, **given), ids)

    def continued(self, ids: Any, cache: Any, start: int) -> tuple[Any, Any]:
        """Return the scores of the next tokens, and the cache with them."""
        if self._cache is None or not self.is_causal:
            raise Unsupported(f"it takes no key-value cache, as {_CACHES[0]} or {_CACHES[1]}")
        places = torch.arange(start, start + ids.shape[1], device=ids.device)
        returned = self._call(ids, use_cache=True, cache_position=places, **{self._cache: cache})
        if isinstance(returned, tuple | list):
            cache = returned[-1] if len(returned) > 1 else None
        else:
            cache = (
                returned.get(self._cache)
                if isinstance(returned, dict)
                else getattr(returned, self._cache, None)
            )
        if cache is None:
            raise Unsupported("it returns no cache")
        return _scores_in(returned, ids), cache

    def _call(self, ids: Any, **given: Any) -> Any:
        taken = {name: value for name, value in given.items() if value is not None and self.takes(name)}
        return self.module(ids, **taken)

    @property
    def is_causal(self) -> bool:
        """Only a transformers encoder says that it is not."""
        if self.pretrained is None:
            return True
        is_masked = type(self.pretrained.config) in sys.modules["transformers"].MODEL_FOR_MASKED_LM_MAPPING
        return not is_masked or bool(getattr(self.config, "is_decoder", False))

    @property
    def takes_positions(self) -> bool:
        """RoBERTa and its kin number the positions by themselves, from after the padding token's id."""
        has_own = any(hasattr(each, "create_position_ids_from_input_ids") for each in self.module.modules())
        return self.takes("position_ids") and not has_own

    def check_packs(self) -> None:
        """transformers takes a position of 0 for the start of a sequence, but not in every architecture."""
        if not self.takes_positions:
            raise Unsupported("it takes no position_ids, which would say where each sequence starts")
        if self.pretrained is None:
            return
        decoder = self.pretrained.get_decoder()
        if any(isinstance(each, torch.nn.Conv1d) for each in decoder.modules()):
            raise Unsupported("its convolutions or recurrent layers run on from one sequence into the next")
        if not _masks_by_position(type(decoder)):
            raise Unsupported("its architecture makes no mask from position_ids, so sequences see each other")


def _wrapped(module: Any) -> Iterator[Any]:
    """Yield a module, and then those to which it may hand on arguments that it does not name."""
    yield module
    hands_on = any(
        each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values()
    )
    children = list(module.children())
    if hands_on and len(children) == 1 and not hasattr(type(module), "main_input_name"):
        yield from _wrapped(children[0])


def _parameters(module: Any) -> set[str]:
    """A forward that is patched onto a module often hides the signature of its class."""
    own = inspect.signature(module.forward).parameters
    hands_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
    classes = [kind for kind in type(module).__mro__ if "forward" in vars(kind)] if hands_on else []
    return {*own, *(name for kind in classes for name in inspect.signature(vars(kind)["forward"]).parameters)}


def _masks_by_position(kind: type) -> bool:
    """Tell whether an architecture's code hands the positions to what makes its mask.

    A run cannot tell that, since a model in which this is broken runs as one that never had it.
    """
    trees = []
    for base in (base for base in kind.__mro__ if "forward" in vars(base)):
        try:
            trees.append(ast.parse(textwrap.dedent(inspect.getsource(vars(base)["forward"]))))
        except OSError:
            return True
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and "mask" in ast.unparse(node.func):
            words = {keyword.arg for keyword in node.keywords}
        else:
            keys = node.keys if isinstance(node, ast.Dict) else ()
            words = {str(key.value) for key in keys if isinstance(key, ast.Constant)}
        if {"attention_mask", "position_ids"} <= words:
            return True
    return False


def _scores_in(returned: Any, ids: Any) -> Any:
    """Return the logits, or else the first result that has a vector for each token."""
    parts: tuple[Any, ...] = (getattr(returned, "logits", None), *(part for _, part in parts_of(returned)))
    for part in parts:
        if (
            torch.is_tensor(part)
            and part.is_floating_point()
            and part.ndim > 2
            and part.shape[:2] == ids.shape
        ):
            return part
    shapes = [list(part.shape) for part in parts[1:] if torch.is_tensor(part)]
    raise TensorQLError(
        f"for ids of shape {list(ids.shape)} the model must give scores for each token, not {shapes}"
    )
