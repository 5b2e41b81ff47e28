"""Hugging Face's libraries change a model's configs when they load them and save them again.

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
"""transformers 5 has no use for these keys, or works them out from others."""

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
"""These keys mean the same in every model when they are absent."""

_FORMER_DEFAULTS: Values = {
    "chunk_size_feed_forward": 0,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "id2label.0": "LABEL_0",
    "id2label.1": "LABEL_1",
    "LABEL_0": 0,
    "LABEL_1": 1,
}
"""transformers 4 wrote these into every nested config."""

_TOKENIZER_FILES = frozenset(
    {"tokenizer_config", "special_tokens_map", "tokenizer.json", "vocab.json", "vocab.txt", "merges.txt"}
    | {"added_tokens.json", "chat_template.jinja", "chat_template.json"}
)
_PROCESSOR_FILES = frozenset(
    {"processor_config", "preprocessor_config", "video_preprocessor_config"}
    | {"chat_template.jinja", "chat_template.json"}
)
_LEFT_BY_USE = re.compile(
    r"rules\.(padding|truncation)(\..*)?|max_length|stride|truncation_strategy|pad_to_multiple_of"
    r"|pad_token_type_id|(model_specific|extra)_special_tokens\..*"
)
_ROTARY_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")

_SUCCESSORS = {"num_hidden_layers": "encoder_layers", "tie_word_embeddings": "scale_decoder_outputs"}
"""A later version keeps the meaning of these keys under another name, in some models."""
_NEVER_A_DEFAULT = re.compile(r"(.*\.)?(quantization_config|auto_map|chat_template)(\..*)?", re.DOTALL)
_CLASS = re.compile(r"tokenizer_class|processor_class|(image_processor|feature_extractor)_type")
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
_TOKEN_AS_OBJECT = re.compile(r"(.*(?:special_tokens_map|tokenizer_config)\.[a-z]+_token)\.(\w+)", re.DOTALL)
_SET_MEMBER = re.compile(r"(.*adapter_config\.(?:\w+_modules|modules_to_save))\.[0-9]+", re.DOTALL)


def writer_of(values: Values) -> set[tuple[str, ...]]:
    """Return the releases of the libraries that wrote a source's configs.

    A patch release writes the same keys.
    """
    versions = (str(value) for name, value in values.items() if "version" in name and is_version(name, value))
    return {(*version.split(".")[:2], "dev" if "dev" in version else "") for version in versions}


def may_move(key: Key, to: Key) -> bool:
    """Tell whether loaders look for the key in that file too.

    A file under another name is not found at all.
    """
    documents = {key.document, to.document}
    if len(documents) == 1 or documents <= _TOKENIZER_FILES or documents <= _PROCESSOR_FILES:
        return True
    return (key.document, to.document) == ("config", "generation_config")


def has_new_tokenizer(values: Values) -> bool:
    """A tokenizer states no version, but transformers 5 names its back end."""
    return any(name.endswith("tokenizer_config.backend") for name in values)


def in_one_spelling(values: Values) -> dict[str, PlainValue]:
    """Put special tokens as their text, and sort the sets, which are saved in any order."""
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
    """Tell whether leaving the key out means the same, whatever the model."""
    return key.word in _DEFAULTS and _DEFAULTS[key.word] == value


def is_never_a_default(key: Key, value: PlainValue) -> bool:
    """Tell whether a library would not write this unless it was asked to."""
    if key.document == "generation_config":
        # It holds only what differs from the defaults, and the token ids that it takes from the model.
        return not is_default(key, value) and not key.word.endswith("token_id")
    is_scaling = key.word == "rope_type" and value in _ROTARY_SCALINGS
    return is_scaling or _NEVER_A_DEFAULT.fullmatch(key.path) is not None


def changes_the_loader(key: Key) -> bool:
    """Tell whether the key's file makes a loader take the weights for an adapter's, or for quantised ones."""
    if key.document == "hf_quant_config":
        return key.path.startswith("quantization.")
    return key.document in ("adapter_config", "quantize_config", "quant_config")


def is_retired(key: Key, value: PlainValue) -> bool:
    if key.leaf in _FORMER_DEFAULTS:
        return bool(key.submodels) and _FORMER_DEFAULTS[key.leaf] == value
    return _RETIRED.fullmatch(key.word) is not None or key.path.startswith("pruned_heads.")


def is_left_by_use(key: Key, value: PlainValue) -> bool:
    """A tokenizer saves how it last padded and cut a text, and transformers sets that anew for each call."""
    if key.document not in _TOKENIZER_FILES:
        return False
    is_usual_side = key.path in ("padding_side", "truncation_side") and value == "right"
    return is_usual_side or _LEFT_BY_USE.fullmatch(key.path) is not None


def successor_of(key: Key) -> str:
    """Return the leaf under which a later version keeps the same value."""
    return _SUCCESSORS.get(key.leaf, key.leaf)


def names_a_class(key: Key) -> bool:
    """Such classes are renamed and merged from one version to the next."""
    return _CLASS.fullmatch(key.word) is not None


def is_tokenizer_rule(key: Key) -> bool:
    """transformers rebuilds these from the tokenizer's class, and keeps only its words."""
    return key.document == "tokenizer.json" and key.path.startswith("rules.")


def is_tokenizer_option(key: Key) -> bool:
    """Each version of transformers writes another set of these."""
    if key.document not in ("tokenizer_config", "special_tokens_map"):
        return False
    return not _SPECIAL_TOKEN.fullmatch(key.path) and not key.path.startswith("chat_template")
