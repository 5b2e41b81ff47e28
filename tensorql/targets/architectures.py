"""This table says what llama.cpp needs of each architecture, beyond the names that the `gguf` package knows.

Each entry was checked against the files that llama.cpp's own converter writes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from tensorql.core.records import dataclass

_BUFFERS = r".*\.(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)"
_OTHER_MODALITIES = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
_BERT_HEADS = r"(bert\.)?(embeddings\.position_ids|pooler\.dense\..*)|cls\.(predictions|seq_relationship)\..*"


@dataclass(frozen=True)
class Setting:
    config_key: str
    default: float | None = None
    """llama.cpp takes `default` where the file has no such key. Without one, it refuses the file."""


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]
    """`model_types` are the names that a Hugging Face config has for it."""
    interleaves: bool = False
    """Its rotary step turns neighbouring rows, so the halves of each query and key head are interleaved."""
    norm_offset: float = 0
    transposes: bool = False
    """Its layers are `Conv1D`, whose weights Hugging Face keeps transposed."""
    crops_vocabulary: bool = False
    """The embeddings lose the rows that no token has."""
    has_rotary: bool = True
    is_causal: bool = True
    omits: str = _BUFFERS
    """`omits` matches the names of the tensors that a GGUF file does not hold."""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """`settings` has the keys that only some architectures read."""
    constants: Mapping[str, float] = field(default_factory=dict)
    """`constants` has the keys whose values are in the model's code, and not in its config."""


_WINDOW = {"attention.sliding_window": Setting("sliding_window", 0)}
_SOFT_CAPS = {
    "attn_logit_softcapping": Setting("attn_logit_softcapping", 50),
    "final_logit_softcapping": Setting("final_logit_softcapping", 30),
}
_MULTIPLIERS = {
    "attention.scale": Setting("attention_multiplier"),
    "embedding_scale": Setting("embedding_multiplier"),
    "residual_scale": Setting("residual_multiplier"),
    "logit_scale": Setting("logits_scaling"),
}

ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), interleaves=True),
    "smollm3": Architecture(("smollm3",), interleaves=True),
    "granite": Architecture(("granite",), interleaves=True, settings=_MULTIPLIERS),
    "olmo": Architecture(
        ("olmo",),
        interleaves=True,
        settings={"attention.clamp_kqv": Setting("clip_qkv", 0)},
        constants={"attention.layer_norm_epsilon": 1e-5},
    ),
    "olmo2": Architecture(("olmo2", "olmo3"), settings=_WINDOW),
    "olmoe": Architecture(("olmoe",)),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "gemma": Architecture(("gemma",), norm_offset=1),
    "gemma2": Architecture(("gemma2",), norm_offset=1, settings=_WINDOW | _SOFT_CAPS),
    "gemma3": Architecture(
        ("gemma3", "gemma3_text"),
        norm_offset=1,
        crops_vocabulary=True,
        omits=f"{_BUFFERS}|{_OTHER_MODALITIES}",
        settings=_WINDOW | {"final_logit_softcapping": Setting("final_logit_softcapping", 0)},
    ),
    "phi2": Architecture(("phi",)),
    "phi3": Architecture(("phi3",), settings=_WINDOW),
    "starcoder2": Architecture(("starcoder2",)),
    "command-r": Architecture(("cohere",), settings={"logit_scale": Setting("logit_scale", 0)}),
    "gpt2": Architecture(("gpt2",), transposes=True, has_rotary=False),
    "bert": Architecture(("bert",), has_rotary=False, is_causal=False, omits=_BERT_HEADS),
}

FUSED_ROLES = {
    "attn_qkv": (0, ("attn_q", "attn_k", "attn_v")),
    "ffn_gate_up_exps": (1, ("ffn_gate_exps", "ffn_up_exps")),
}
"""Either side may hold these roles as one tensor, side by side along this axis."""
DERIVED_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""A GGUF file holds these settings as tensors."""
