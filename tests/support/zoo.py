"""Tiny random models of transformers' own architectures, with inputs, and their sound ports."""

import copy
import random
from contextlib import suppress

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

FAMILIES = {
    "dense": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom "
    "falcon stablelm starcoder2 olmo olmo2 cohere granite glm4 gpt_bigcode mpt persimmon smollm3 bert "
    "roberta distilbert electra albert deberta-v2 modernbert mpnet roformer",
    "experts": "mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe gpt_oss deepseek_v3 glm4_moe "
    "ernie4_5_moe",
    "state-space": "mamba mamba2 falcon_mamba rwkv lfm2 jamba",
    "encoder-decoder": "t5 mt5 bart mbart marian pegasus m2m_100 blenderbot",
    "vision": "vit deit beit dinov2 swin convnext convnextv2 resnet regnet poolformer clip_vision_model",
    "audio": "wav2vec2 hubert wavlm whisper data2vec-audio audio-spectrogram-transformer sew",
}
SHARES = {"dense": 12, "experts": 5, "state-space": 3, "encoder-decoder": 3, "vision": 5, "audio": 4}
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim attention_hidden_size rope_dim",
    96: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok moe_k attn_layer_period expert_layer_period n_group",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_conv_pos_embedding_groups patch_size",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim num_conv_pos_embeddings num_mel_bins state_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim sliding_window chunk_size "
    "qk_rope_head_dim qk_nope_head_dim local_attention",
    32: "moe_intermediate_size image_size",
    1: "first_k_dense_replace attn_layer_offset n_groups topk_group",
    128: "vocab_size decoder_vocab_size max_position_embeddings n_positions",
}
_CONVOLUTIONS = {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}
OWN_SIZES = {
    "mamba2": {"num_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "swin": {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
    "convnext": _STAGES,
    "convnextv2": _STAGES,
    "resnet": _STAGES,
    "regnet": _STAGES | {"groups_width": 8},
    "poolformer": _STAGES | {"num_encoder_blocks": 2},
    "whisper": {"max_source_positions": 20, "suppress_tokens": None, "begin_suppress_tokens": None},
    "audio-spectrogram-transformer": {"max_length": 24, "frequency_stride": 4, "time_stride": 4},
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "data2vec-audio", "sew"), _CONVOLUTIONS),
}


def picked(seed):
    """Return 32 architectures, with some of each family."""
    rng = random.Random(seed)
    return [name for family, count in SHARES.items() for name in rng.sample(FAMILIES[family].split(), count)]


def family_of(name):
    return next(family for family, names in FAMILIES.items() if name in names.split())


def tiny(name, seed=0):
    """Return a model and its keyword arguments."""
    kind = transformers.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in defaults}
    sizes |= {key: 1 for key in defaults if key.endswith("_token_id") and defaults[key] is not None}
    sizes |= {"initializer_range": 0.1} if "initializer_range" in defaults else {}
    if name in ("resnet", "regnet", "swin"):
        sizes.pop("hidden_size", None)
    config = kind(**sizes | OWN_SIZES.get(name, {}))
    torch.manual_seed(seed)
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    is_causal &= kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config(config)
    model = model.float().eval().requires_grad_(False)
    for parameter in model.parameters():
        # Biases of zero and gains of one would hide whatever is done to them.
        if parameter.numel() > 1 and parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    return model, _inputs(name, config)


def _inputs(name, config):
    family = family_of(name)
    ids = torch.randint(3, 128, (2, 20))
    if family == "vision":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "whisper":
        return {"input_features": torch.randn(2, 16, 40), "decoder_input_ids": ids[:, :9]}
    if family == "audio":
        return {"input_values": torch.randn((2, 24, 16) if "spectrogram" in name else (2, 200))}
    mask = torch.ones_like(ids)
    mask[1, 15:] = 0
    decoded = {"decoder_input_ids": torch.randint(3, 128, (2, 9))} if config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": mask, **decoded}


def in_type(model, dtype):
    return copy.deepcopy(model).to(dtype)


def with_eager_attention(model, dtype):
    if model.config._attn_implementation == "eager":
        return None
    port = in_type(model, dtype)
    port.set_attn_implementation("eager")
    return port


def with_experts(model, kernel, dtype):
    if not any(type(module).__name__.endswith("Experts") for module in model.modules()):
        return None
    port = in_type(model, dtype)
    with suppress(ValueError):
        port.set_experts_implementation(kernel)
        return port
    return None


def with_checkpointing(model, dtype, use_reentrant):
    """Only a layer in training mode is checkpointed. Its children stay as they are, without dropout."""
    if not model.supports_gradient_checkpointing:
        return None
    port = in_type(model, dtype)
    port.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    layers = [module for module in port.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        layer.training = True
    return port if layers else None


def under_autocast(model):
    port = copy.deepcopy(model)

    def call(**inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return port(**inputs)

    return call


def with_torchao(model, name, dtype):
    from torchao import quantization

    port = in_type(model, dtype)
    quantization.quantize_(port, getattr(quantization, name)())
    return port


SOUND_PORTS = {
    "bfloat16": lambda model: in_type(model, torch.bfloat16),
    "float16": lambda model: in_type(model, torch.float16),
    "eager attention": lambda model: with_eager_attention(model, torch.float32),
    "eager attention in bfloat16": lambda model: with_eager_attention(model, torch.bfloat16),
    "eager experts in bfloat16": lambda model: with_experts(model, "eager", torch.bfloat16),
    "batched experts": lambda model: with_experts(model, "batched_mm", torch.float32),
    "autocast": under_autocast,
    "int8 weights": lambda model: with_torchao(model, "Int8WeightOnlyConfig", torch.bfloat16),
    "int8 activations": lambda model: with_torchao(
        model, "Int8DynamicActivationInt8WeightConfig", torch.float32
    ),
}
