"""What Hugging Face's libraries do to a model's configs when they load them and save them again.

A library writes out the defaults that it knows, and drops the keys that it has retired. So two honest saves
of one model differ if two versions wrote them, and not otherwise.
"""

from __future__ import annotations

import re

from tensorql.core.parts import PlainValue
from tensorql.plain.keys import Key
from tensorql.plain.pairs import Values
from tensorql.plain.roles import is_version

_RETIRED = re.compile(
    r"gradient_checkpointing|torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|tie_encoder_decoder"
    r"|mel_filters|spellings|feature_extractor_type|processor_class"
)
"""Keys that transformers 5 has no use for, or works out from others."""

_GENERATION_DEFAULTS: Values = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "early_stopping": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_return_sequences": 1,
    "output_scores": False,
    "return_dict_in_generate": False,
    "remove_invalid_values": False,
}
_DEFAULTS: Values = {
    **_GENERATION_DEFAULTS,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
    "rope_type": "default",
}
"""Keys that mean the same in every model when they are absent."""

_SUCCESSORS = {"num_hidden_layers": "encoder_layers", "tie_word_embeddings": "scale_decoder_outputs"}
"""Keys whose meaning a later version keeps under another name, in some models."""
_NEVER_A_DEFAULT = re.compile(r"(.*\.)?(quantization_config|auto_map|chat_template)(\..*)?", re.DOTALL)
_CLASS = re.compile(r"tokenizer_class|processor_class|(image_processor|feature_extractor)_type")
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
_TOKEN_AS_OBJECT = re.compile(r"(.*(?:special_tokens_map|tokenizer_config)\.[a-z]+_token)\.(\w+)", re.DOTALL)
_SET_MEMBER = re.compile(r"(.*adapter_config\.(?:\w+_modules|modules_to_save))\.[0-9]+", re.DOTALL)


def writer_of(values: Values) -> dict[str, PlainValue]:
    """The versions of the libraries that wrote a source's configs."""
    return {name: value for name, value in values.items() if "version" in name and is_version(name, value)}


def has_new_tokenizer(values: Values) -> bool:
    """A tokenizer states no version, but transformers 5 names its back end."""
    return any(name.endswith("tokenizer_config.backend") for name in values)


def in_one_spelling(values: Values) -> dict[str, PlainValue]:
    """With special tokens as their text, and with sets, which are saved in any order, sorted."""
    spelled: dict[str, PlainValue] = {}
    sets: dict[str, list[PlainValue]] = {}
    for name, value in values.items():
        if "_token." in name and (token := _TOKEN_AS_OBJECT.fullmatch(name)):
            if token[2] == "content":  # Its flags are among the tokenizer's own added tokens.
                spelled[token[1]] = value
        elif "modules" in name and (member := _SET_MEMBER.fullmatch(name)):
            sets.setdefault(member[1], []).append(value)
        else:
            spelled[name] = value
    for name, members in sets.items():
        spelled |= {f"{name}.{at}": member for at, member in enumerate(sorted(members, key=str))}
    return spelled


def is_default(key: Key, value: PlainValue) -> bool:
    """Whether leaving the key out means the same, whatever the model."""
    return key.word in _DEFAULTS and _DEFAULTS[key.word] == value


def is_never_a_default(key: Key, value: PlainValue) -> bool:
    """Whether a library would not write this unless it was asked to."""
    differs_from_default = key.word == "rope_type" and not is_default(key, value)
    return differs_from_default or _NEVER_A_DEFAULT.fullmatch(key.path) is not None


def is_retired(key: Key) -> bool:
    return _RETIRED.fullmatch(key.word) is not None or key.path.startswith("pruned_heads.")


def successor_of(key: Key) -> str:
    """The leaf under which a later version keeps the same value."""
    return _SUCCESSORS.get(key.leaf, key.leaf)


def names_a_class(key: Key) -> bool:
    """Such classes are renamed and merged from one version to the next."""
    return _CLASS.fullmatch(key.word) is not None


def is_tokenizer_rule(key: Key) -> bool:
    """transformers rebuilds these from the tokenizer's class, and keeps only its words."""
    return key.document == "tokenizer.json" and key.path.startswith("rules.")


def is_tokenizer_option(key: Key) -> bool:
    """Loading a tokenizer adds to these, and a later version drops some."""
    if key.document not in ("tokenizer_config", "special_tokens_map"):
        return False
    return not _SPECIAL_TOKEN.fullmatch(key.path) and not key.path.startswith("chat_template")
