"""A scheme lists the settings that it knows. A layer under any other is `unchecked`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import field

from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.quantization.config import QuantizationConfig
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.unknown_settings import is_set, refuse_unknown


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class Settings:
    """A name covers everything beneath it."""

    read: frozenset[str] = frozenset()
    """The decoder reads these, and refuses the values that it does not know."""
    choices: Mapping[str, Collection[PlainValue]] = field(default_factory=dict)
    """`choices` holds the values, in lower case, for which the decoder is right."""
    harmless: frozenset[str] = frozenset()
    """These cannot change what a weight's codes mean. The decoder is not shown them."""

    def relevant(self, config: QuantizationConfig) -> QuantizationConfig:
        return config.without(self.harmless)

    def check(self, config: QuantizationConfig) -> None:
        for head in config.keys():  # noqa: SIM118
            if head in self.harmless or head == "quant_method":
                continue
            if head in config.disputed:
                raise UnknownLayout(f"its config files disagree about {head}")
            if head not in self.read:
                self._check_values(config.at(head))

    def _check_values(self, values: Mapping[str, PlainValue]) -> None:
        refuse_unknown(values, self.choices, "its config")
        for key, value in values.items():
            spelled = value.lower() if isinstance(value, str) else value
            if is_set(value) and spelled not in self.choices[key]:
                raise UnknownLayout(f"its config has {key} = {spelled!r}, a value that is not known")


_CALIBRATION = names(
    """
    act_group_aware amp batch_size cache_block_outputs calibration damp_auto_increment damp_percent dataset
    enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fallback foem gptaq
    gradient_accumulate_steps hessian hyb_act iters low_gpu_mem_usage lr minmax_lr model_seqlen mse n_samples
    nsamples pad_token_id seqlen smooth smoother static_groups tokenizer train_bs true_sequential
    use_quant_input
    """
)
_PROVENANCE = names("autoround_version meta model_file_base_name model_name_or_path producer provider")
_CHOICE_OF_LAYERS = names(
    """
    block_name_to_quantize exclude_modules ignore ignored_layers lm_head module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list
    to_quant_block_names
    """
)
_ACTIVATIONS = names(
    """
    act_bits act_data_type act_dynamic act_group_size act_sym activation activation_scheme
    attention_input_activations input_activations kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme output_activations
    static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity
    """
)
_LOADING = names(
    """
    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse
    run_compressed use_cuda_fp16 use_exllama use_optimized_inference
    """
)
_TOLD_BY_TENSORS = names("scale_dtype")

HARMLESS = _CALIBRATION | _PROVENANCE | _CHOICE_OF_LAYERS | _ACTIVATIONS | _LOADING | _TOLD_BY_TENSORS
"""These are harmless in every scheme, since GPTQModel and AutoRound write several with the same settings."""

INT32_WORDS = ("int32", "torch.int32")
"""These values of GPTQModel's `pack_dtype` are known."""
