"""What a scheme does not know is never ignored, and what its library ordinarily writes is known."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.quantized import CASES, assert_decodes_to, checkpoint, edited, sample
from support.views import arrays_of, view

import tensorql as tql
from tensorql.core.errors import TensorQLError
from tensorql.formats.source import open_source

GPTQ, AWQ, NF4 = "gptq int4/groups of 64", "awq int4/gemm", "bitsandbytes nf4/odd size"
PACKED, MLX, NVFP4 = "compressed-tensors int4/groups", "mlx int3/groups", "modelopt nvfp4/groups"


def problem_of(parts, config):
    catalog = view(checkpoint(parts, config), "dequantize").catalog
    return dict(zip(catalog.name, catalog.column("problem")))["fc.weight"]


def assert_is_decoded(parts, config, decoded):
    assert problem_of(parts, config) is None
    assert_decodes_to(arrays_of(view(checkpoint(parts, config), "dequantize"))["fc.weight"], decoded)


@pytest.mark.parametrize("case", CASES)
def test_a_new_setting_counts_unless_it_is_off(case):
    for value in (True, 0, "hadamard", [3], {"size": 64}):
        assert "novelty" in problem_of(*edited(case, novelty=value)[:2])
    for value in (None, False, "", [], {}, {"enabled": False}):
        assert_is_decoded(*edited(case, novelty=value))


@pytest.mark.parametrize("case", CASES)
def test_a_new_side_tensor_counts_and_keeps_its_row(case):
    parts, config, decoded = sample(case)
    for name in ("smoothing", "weight_offset", "weight.shift", "rotation.weight"):
        more = parts | {f"fc.{name}": np.ones(3)}
        assert name in problem_of(more, config)
        assert f"fc.{name}" in view(checkpoint(more, config), "dequantize").catalog.name
    assert_is_decoded(
        parts | dict.fromkeys(["fc.bias", "fc2.scales", "fc_gain"], np.ones(3)), config, decoded
    )


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("mlx mxfp4/groups", "biases"),
        (MLX, "global_scale"),
        (PACKED, "weight_global_scale"),
        ("fp8/blocks", "weight_scale"),
        (NVFP4, "svdquant_lora_a"),
        ("torchao fp8/rows", "_weight_act_pre_scale"),
    ],
)
def test_a_part_that_only_another_layout_of_the_scheme_uses(case, name):
    parts, config, _ = sample(case)
    assert name in problem_of(parts | {f"fc.{name}": np.ones(1)}, config)


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ, {"data_type": "nf4"}, "data_type = 'nf4'"),
        (GPTQ, {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        (GPTQ, {"dynamic": {"+:f.*": {"novelty": 1}}}, "novelty"),
        (GPTQ, {"dynamic": {"f.*": {"rotation": {"kind": "random"}}}}, "rotation"),
        (AWQ, {"checkpoint_format": "gemv_fast"}, "gemv_fast"),
        (AWQ, {"dynamic": {"fc": {"bits": 8}}}, "8 bits"),
        (NF4, {"bnb_4bit_quant_type": "af4"}, "af4"),
        (PACKED, {"weights__sub_block_structure": [1, 8]}, "sub_block_structure"),
        (PACKED, {"weights__dynamic": True, "weights__group_size": 8}, "dynamic"),
        (PACKED, {"weights__actorder": "rows"}, "actorder = 'rows'"),
        (PACKED, {"weights__type": "codebook"}, "codebook"),
        ("fp8/blocks", {"scale_fmt": "ue5m3"}, "ue5m3"),
        ("fp8/blocks", {"weight_scale_semantics": "log"}, "log"),
        (NVFP4, {"quant_algo": "NVFP4_ROTATED"}, "NVFP4_ROTATED"),
        (NVFP4, {"has_zero_point": True}, "has_zero_point"),
        (NVFP4, {"config_groups": {"g": {"weights": {"swizzled": True}}}}, "swizzled"),
        (NVFP4, {"quantized_layers": {"fc": {"quant_algo": "NVFP4", "novelty": 1}}}, "novelty"),
        (MLX, {"fc": {"bits": 3, "group_size": 32, "novelty": 1}}, "novelty"),
    ],
)
def test_an_unknown_value_or_an_unknown_setting_of_one_layer(case, changes, reason):
    assert reason in problem_of(*edited(case, **changes)[:2])


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (GPTQ, {"dynamic": {"other": {"novelty": 1}, "fc": {"mse": 2.4, "gptaq": {"alpha": 0.25}}}}),
        (NVFP4, {"quantized_layers": {"fc": {"quant_algo": "NVFP4"}, "other": {"packing": "ggml"}}}),
        (MLX, {"fc": True, "lm_head": {"bits": 8, "novelty": 1}, "vision.layers.0.fc": False}),
    ],
)
def test_the_settings_of_other_layers_do_not_count(case, changes):
    assert_is_decoded(*edited(case, **changes))


def test_what_a_tensor_says_of_itself_must_be_known_too():
    parts, config, _ = sample(NF4)
    name = "fc.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(parts[name].tobytes()) | {"novelty": 2}
    assert "novelty" in problem_of(
        parts | {name: np.frombuffer(json.dumps(state).encode(), np.uint8)}, config
    )
    parts, config, _ = sample("torchao int8/rows")
    described = json.loads(config["metadata"]["fc.weight"])
    described["_data"]["novelty"] = 2
    config["metadata"]["fc.weight"] = json.dumps(described)
    assert "novelty" in problem_of(parts, config)


@pytest.mark.parametrize(
    ("second_file", "reason"),
    [
        ({"bits": 4, "damp_percent": 0.5, "format": "GPTQ"}, None),
        ({"rotation": "hadamard"}, "rotation"),
        ({"format": "gptq_v2"}, "disagree about format"),
    ],
)
def test_both_copies_of_the_settings_are_read(second_file, reason):
    parts, config, _ = edited(GPTQ, damp_percent=0.1, format="gptq", rotation=None)
    Path("q").mkdir()
    tql.connect().execute("export $parts to 'q/model.safetensors'", parts=parts)
    Path("q/config.json").write_text(json.dumps(config))
    Path("q/quantize_config.json").write_text(json.dumps(second_file))
    (problem,) = view(open_source("q"), "dequantize").catalog.column("problem")
    assert reason in problem if reason else problem is None


def test_the_experts_of_one_module_each_have_their_own_side_tensors():
    parts, config, decoded = sample("fp8/by expert")
    tensors = {"experts.up_bias": np.ones(6), "experts.down_rotation": np.ones(6)}
    for weight in ("experts.up", "experts.down"):
        tensors |= {name.replace("fc.weight", weight): part for name, part in parts.items()}
    result = view(checkpoint(tensors, config), "dequantize")
    assert result.catalog.name[~result.catalog.readable].tolist() == ["experts.down"]
    assert_decodes_to(arrays_of(view(result, "keep 'experts.up'"))["experts.up"], decoded)


def test_a_stack_of_experts_from_modelopt_is_not_taken_for_values():
    parts, config, _ = sample(NVFP4)
    tensors = {
        name.replace("fc.weight_", "up_weight_").replace("fc.weight", "up"): parts[name] for name in parts
    }
    (problem,) = view(checkpoint(tensors, config), "dequantize").catalog.column("problem")
    assert "stack of experts" in problem


def test_a_group_whose_target_was_renamed_is_told_by_what_fits():
    own = sample(PACKED)[1]["quantization_config"]["config_groups"]["group_0"]
    other = own | {"weights": own["weights"] | {"group_size": 16}}
    for target in ("re:model.language_model.*", "model.language_model.fc"):
        for rival in ("Linear", "re:.*fc", "re:model.visual.*"):
            groups = {"rival": other | {"targets": [rival]}, "own": own | {"targets": [target]}}
            assert_is_decoded(*edited(PACKED, config_groups=groups))
    many = {"own": own | {"targets": ["fc", *map(str, range(2000))]}}
    assert_is_decoded(*edited(PACKED, config_groups=many))


def test_a_group_that_targets_other_tensors_of_the_checkpoint_is_not_borrowed():
    own = sample(PACKED)[1]["quantization_config"]["config_groups"]["group_0"]
    parts, config, _ = edited(PACKED, config_groups={"own": own | {"targets": ["re:head"]}})
    with pytest.raises(TensorQLError, match="no group"):
        problem_of(parts | {"head.weight": np.ones(3)}, config)


@pytest.mark.heavy
def test_every_setting_that_transformers_writes_is_known():
    transformers = pytest.importorskip("transformers")
    calibration = {"dataset": "c4", "tokenizer": "gpt2", "model_seqlen": 64, "backend": "torch"}
    written = {
        GPTQ: transformers.GPTQConfig(4, group_size=64, sym=False, **calibration),
        AWQ: transformers.AwqConfig(group_size=32, modules_to_not_convert=["gate"]),
        NF4: transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head"]),
        "fp8/blocks": transformers.FineGrainedFP8Config("static", (8, 32), modules_to_convert=["embed"]),
        "mxfp4/experts": transformers.Mxfp4Config(["lm_head"]),
    }
    for case, settings in written.items():
        parts, _, decoded = sample(case)
        config = json.loads(json.dumps({"quantization_config": settings.to_dict()}))
        assert_is_decoded(parts, config, decoded)


def test_a_config_that_would_make_a_loader_misread_the_layer():
    asymmetric = "compressed-tensors int4/asymmetric groups"
    assert "symmetric" in problem_of(*edited(asymmetric, weights__symmetric=True)[:2])
    assert "ignore" in problem_of(*edited(PACKED, ignore=["fc"])[:2])
    parts, config, decoded = sample(PACKED)
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {"dynamic": False}
    assert "input_scale" in problem_of(parts, config)
    assert_is_decoded(parts | {"fc.input_scale": np.ones(1, np.float32)}, config, decoded)
    parts, _, decoded = sample(NF4)
    assert_is_decoded(parts, {}, decoded)
    assert "no quantization_config" in problem_of(parts, {"transformers_version": "5.0.0"})
