"""A GGUF file's keys are held against what the config of its source gives them."""

from __future__ import annotations

from collections.abc import Iterator
from math import log, pi, sqrt

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import FLOAT32, Array
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.plain.pairs import ABSENT, Held, ValuePair, same
from tensorql.targets.architectures import DERIVED_TENSORS
from tensorql.targets.conversion import ARCHITECTURE_KEY, Conversion, architecture_for

_USUAL_BASE = 10_000
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_SPECIAL_TOKENS = {
    "bos": ("bos", "cls"),
    "eos": ("eos", "sep"),
    "padding": ("pad",),
    "seperator": ("sep", "eos"),  # The format spells it so.
    "unknown": ("unk",),
}
"""A token of the file may be any that the source has in one of these parts."""


@dataclass(frozen=True)
class _Expected:
    key: str
    value: PlainValue
    default: PlainValue = None
    """llama.cpp takes `default` where the file has no such key. Without one, it refuses the file."""


def differing_settings(conversion: Conversion) -> list[ValuePair]:
    """Each pair is named by the file's key, and has the value that the config gives on the source's side."""
    if (model_type := conversion.config("model_type")) is None:
        return []
    found = [*_keys(conversion), *_special_tokens(conversion), *_derived_tensors(conversion)]
    if (wanted := architecture_for(model_type)) != conversion.name:
        found.insert(0, (ARCHITECTURE_KEY, wanted, conversion.name))
    if not conversion.is_from_reference:
        found = [(name, held, wanted) for name, wanted, held in found]
    return [ValuePair(name, ref, act, is_of_target=True) for name, ref, act in found]


def _keys(conversion: Conversion) -> Iterator[tuple[str, Held, Held]]:
    expected = [each for each in _expected(conversion) if each.value is not None]
    required = [conversion.metadata(each.key) for each in expected if each.default is None]
    # A file that holds only some tensors and keys is not meant to be loaded.
    is_whole = 2 * required.count(None) < len(required)
    for each in expected:
        held = conversion.metadata(each.key)
        if held is None and (not same(each.value, each.default) if each.default is not None else is_whole):
            yield conversion.key(each.key), each.value, ABSENT
        elif held is not None and not same(each.value, held):
            yield conversion.key(each.key), each.value, held


def _expected(conversion: Conversion) -> Iterator[_Expected]:
    config = conversion.config
    heads = config("num_attention_heads", "n_head")
    yield _Expected("block_count", config("num_hidden_layers", "n_layer"))
    yield _Expected("context_length", config("max_position_embeddings", "n_ctx", "n_positions"))
    yield _Expected("embedding_length", config("hidden_size", "n_embd"))
    yield _Expected("feed_forward_length", config("intermediate_size", "n_inner"))
    yield _Expected("attention.head_count", heads)
    yield _Expected("attention.head_count_kv", config("num_key_value_heads") or heads, heads)
    for key in ("attention.key_length", "attention.value_length"):
        yield _Expected(key, _head_size(conversion), _usual_head_size(conversion))
    yield _Expected("attention.layer_norm_rms_epsilon", config("rms_norm_eps"))
    yield _Expected(
        "attention.layer_norm_epsilon", config("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
    )
    yield _Expected(
        "attention.causal",
        conversion.architecture.is_causal and not config("use_bidirectional_attention"),
        True,
    )
    yield _Expected("vocab_size", config("vocab_size"), config("vocab_size"))
    yield _Expected("expert_count", config("num_local_experts", "num_experts"), 0)
    yield _Expected("expert_used_count", config("num_experts_per_tok"), 0)
    yield _Expected(
        "expert_feed_forward_length", config("moe_intermediate_size"), config("moe_intermediate_size")
    )
    shared_size = config("shared_expert_intermediate_size")
    yield _Expected("expert_shared_feed_forward_length", shared_size, shared_size)
    for key, value in conversion.architecture.constants.items():
        yield _Expected(key, value)
    for key, setting in conversion.architecture.settings.items():
        yield _Expected(
            key, config(setting.config_key) or (0 if setting.default == 0 else None), setting.default
        )
    if conversion.architecture.has_rotary:
        yield from _rotary(conversion)


def _number(value: PlainValue) -> float | None:
    return value if isinstance(value, int | float) else None


def _usual_head_size(conversion: Conversion) -> int | None:
    width = _number(conversion.config("hidden_size", "n_embd"))
    heads = _number(conversion.config("num_attention_heads", "n_head"))
    return int(width // heads) if width and heads else None


def _head_size(conversion: Conversion) -> float | None:
    return _number(conversion.config("head_dim")) or _usual_head_size(conversion)


def _rope(conversion: Conversion, *keys: str) -> PlainValue:
    sections = "rope_parameters.full_attention.", "rope_parameters.", "rope_scaling.", ""
    return conversion.config(*(section + key for section in sections for key in keys))


def _rotary_width(conversion: Conversion) -> int | None:
    size = _head_size(conversion)
    return int(size * (_number(_rope(conversion, "partial_rotary_factor")) or 1)) if size else None


def _rotary(conversion: Conversion) -> Iterator[_Expected]:
    kind = _rope(conversion, "rope_type", "type")
    local_base = conversion.config("rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq")
    yield _Expected("rope.freq_base", _rope(conversion, "rope_theta"), _USUAL_BASE)
    yield _Expected("rope.freq_base_swa", local_base, _USUAL_BASE)
    yield _Expected("rope.dimension_count", _rotary_width(conversion), _head_size(conversion))
    is_stretched = kind in ("linear", "yarn")
    stretch = _rope(conversion, "factor") if is_stretched else 1
    yield _Expected("rope.scale_linear", stretch, stretch)  # llama.cpp still reads this older key.
    if is_stretched or conversion.metadata("rope.scaling.type") != "none":
        yield _Expected("rope.scaling.factor", stretch, 1)
    if is_stretched:
        yield _Expected("rope.scaling.type", kind, "linear")
    if kind == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            yield _Expected(f"rope.scaling.yarn_{key}", _rope(conversion, key) or default, default)
        factor = _rope(conversion, "attention_factor", "attn_factor")
        yield _Expected("rope.scaling.yarn_attn_factor", factor, 1)
    original = _rope(conversion, "original_max_position_embeddings")
    longest = conversion.config("max_position_embeddings")
    if kind in ("yarn", "longrope", "su"):
        yield _Expected("rope.scaling.original_context_length", original, longest)
    if kind in ("longrope", "su") and isinstance(original, int) and isinstance(longest, int) and original > 1:
        growth = sqrt(1 + log(max(1, longest / original)) / log(original))
        yield _Expected("rope.scaling.attn_factor", growth, 1)


def _special_tokens(conversion: Conversion) -> Iterator[tuple[str, Held, Held]]:
    metadata = conversion.gguf.plain_values
    has_tokenizer = metadata.get("metadata.tokenizer.ggml.model") not in (None, "none", "no_vocab")
    n_tokens = _number(conversion.config("vocab_size")) or 0
    for token, parts in _SPECIAL_TOKENS.items():
        key = f"metadata.tokenizer.ggml.{token}_token_id"
        held = metadata.get(key)
        stated = conversion.config(f"{parts[0]}_token_id")
        if held is None:
            if (
                has_tokenizer
                and token in ("bos", "eos")
                and isinstance(stated, int)
                and 0 <= stated < n_tokens
            ):
                yield key, stated, ABSENT
        elif held != stated and (known := _token_ids(conversion, parts)) and held not in known:
            yield key, known[0], held
        is_added = conversion.source.plain_values.get(f"tokenizer_config.add_{parts[0]}_token")
        flag = f"metadata.tokenizer.ggml.add_{parts[0]}_token"
        if isinstance(is_added, bool) and metadata.get(flag, is_added) != is_added:
            yield flag, is_added, metadata[flag]


def _token_ids(conversion: Conversion, parts: tuple[str, ...]) -> list[PlainValue]:
    """Return no ids if the tokenizer names a token whose id cannot be told."""
    values = conversion.source.plain_values
    names = (f"tokenizer_config.{part}_token{ending}" for part in parts for ending in ("", ".content"))
    words = [word for name in names if isinstance(word := values.get(name), str)]
    tokens = conversion.tokens() if words else None
    ids: list[PlainValue] = [tokens.added.get(word) if tokens else None for word in words]
    if None in ids:
        return []
    keys = [
        f"{document}.{part}_token_id"
        for document in ("config", "config.text_config", "generation_config")
        for part in parts
    ]
    for name, value in values.items():
        if value is not None and (name in keys or name.rpartition(".")[0] in keys):
            ids.append(value)
    return ids


def _derived_tensors(conversion: Conversion) -> Iterator[tuple[str, Held, Held]]:
    """These tensors hold a few dozen numbers, and so are read with the settings."""
    catalog = conversion.gguf.catalog
    wanted = (
        _llama3_factors(conversion),
        *(_listed(conversion, f"{reach}_factor") for reach in ("long", "short")),
    )
    for name, factors in zip(DERIVED_TENSORS, wanted):
        rows = np.flatnonzero((catalog.name == name) & catalog.readable).tolist()
        tensor = conversion.gguf.tensor(rows[0]) if rows else None
        held = tensor.dtype.decode(tensor.read_flat(0, min(tensor.numel, BLOCK))) if tensor else np.zeros(0)
        if not len(factors) and (held == 1).all():
            continue
        if len(factors) != len(held):
            yield f"{name}.length", len(factors), len(held) if tensor else ABSENT
        elif len(wrong := np.flatnonzero(~np.isclose(held, factors, rtol=sqrt(FLOAT32.epsilon), atol=0))):
            yield f"{name}.{wrong[0]}", factors[wrong[0]].item(), held[wrong[0]].item()


def _listed(conversion: Conversion, key: str) -> Array:
    values = (_number(_rope(conversion, f"{key}.{at}")) for at in range(_rotary_width(conversion) or 0))
    return np.array([value for value in values if value is not None], float)


def _llama3_factors(conversion: Conversion) -> Array:
    """Llama 3.1 slows long waves by the whole factor and short ones not at all, and blends those between."""
    keys = "rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    base, factor, low, high, context = (_number(_rope(conversion, key)) or 0 for key in keys)
    width = _rotary_width(conversion)
    if _rope(conversion, "rope_type", "type") != "llama3" or not (width and base and factor):
        return np.zeros(0)
    turns = context * base ** (-np.arange(0, width, 2) / width) / (2 * pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / factor))
