"""What the step does around the arithmetic: configs, damage, series, the store and warnings."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.quantized import CASES, SAMPLES, assert_decodes_to, checkpoint, edited, sample
from support.views import arrays_of, values_of, view

import tensorql as tql
from tensorql.core.errors import TensorQLError
from tensorql.formats.source import open_source

GPTQ, V2, AWQ = "gptq int4/groups of 64", "gptq_v2 int4/shuffled", "awq int4/gemm"
PACKED, NF4, MLX = "compressed-tensors int4/asymmetric groups", "bitsandbytes nf4/odd size", "mlx int3/groups"


def write(folder, case, config_name="config.json"):
    parts, config, decoded = sample(case)
    Path(folder).mkdir(parents=True)
    save_file(parts, f"{folder}/model.safetensors", config.pop("metadata", None))
    Path(folder, config_name).write_text(json.dumps(config))
    return {"fc.weight": decoded}


@pytest.mark.parametrize("case", [GPTQ, PACKED, NF4, MLX, "torchao int4/unpacked"])
def test_a_folder_is_decoded_in_place_and_from_the_store(case):
    base, db = write("q", case), tql.connect()
    db.execute("ingest 'q' as stored")
    for source in ("'q'", "stored"):
        result = db.query(f"diff $base ({source} | dequantize) expect rel_l2 < 1e-6", base=base)
        assert result.passed and not result.warnings
        assert db.query(f"list ({source} | dequantize) select storage").rows == [
            {"storage": case.split("/")[0]}
        ]


def test_each_member_of_a_series_and_each_subfolder_has_its_own_config():
    for step, case in enumerate([GPTQ, V2, AWQ]):
        decoded = write(f"runs/step{step}", case)["fc.weight"]
        label = f"fc.weight [step={step}]"
        assert_decodes_to(arrays_of(view(open_source("runs/step{step}"), "dequantize"))[label], decoded)
        assert_decodes_to(
            arrays_of(view(open_source("runs"), "dequantize"))[f"step{step}.fc.weight"], decoded
        )


def test_settings_may_be_in_a_file_of_their_own():
    base = write("q", GPTQ)
    Path("q/config.json").write_text("{}")
    Path("q/quantize_config.json").write_text('\ufeff{"bits": 4, "group_size": 64}\r\n', "utf-8")
    assert tql.connect().query("diff $base ('q' | dequantize) expect rel_l2 < 1e-6", base=base).passed


def test_a_config_that_is_not_json_is_an_error():
    write("q", GPTQ)
    Path("q/config.json").write_text('{"quantization_config": {"bi')
    with pytest.raises(TensorQLError, match="'config.json' is damaged.*not valid JSON"):
        tql.connect().query("list ('q' | dequantize)")


def test_a_diff_of_a_quantised_source_and_a_plain_one_names_the_step():
    base, db = write("q", GPTQ), tql.connect()

    def advice(statement):
        return [text for text in db.query(statement, base=base).warnings if "dequantize" in text]

    assert advice("diff $base 'q'") == [
        "the actual looks quantised with gptq; to compare its weights, use (ACT | dequantize)"
    ]
    assert "(REF | dequantize)" in advice("diff 'q/model.safetensors' $base")[0]
    assert not advice("diff 'q' 'q'") + advice("diff $base ('q' | dequantize)")
    assert advice("diff $base ($base | dequantize)") == ["dequantize finds no quantised layer"]


def test_integers_that_are_not_codes_are_left_alone():
    tensors = {"a.weight": np.ones((2, 2), np.int8), "ids": np.ones((1, 4), np.int64), "scales": np.ones(2)}
    assert view(tensors, "dequantize").catalog.name.tolist() == list(tensors)
    parts, config, _ = sample(PACKED)
    result = view(checkpoint(parts | {"ids": tensors["ids"], "fc.bias": np.ones(11)}, config), "dequantize")
    assert sorted(result.catalog.name) == ["fc.bias", "fc.weight", "ids"] and not result.plain_values


@pytest.mark.parametrize("case", CASES)
def test_without_any_one_of_its_parts_a_layer_is_an_error_or_is_not_made_or_is_right(case):
    parts, config, decoded = sample(case)
    for name in parts:
        try:
            result = view(checkpoint({key: parts[key] for key in parts if key != name}, config), "dequantize")
        except TensorQLError as error:
            assert "is absent" in error.message, name
            continue
        if "storage" in result.catalog.optional:
            assert_decodes_to(values_of(result.tensor(0)), decoded)
        else:
            assert ("scale" not in name and "absmax" not in name) or not config


@pytest.mark.parametrize("case", CASES)
def test_without_its_config_a_layer_is_right_or_unchecked(case):
    parts, _, decoded = sample(case)
    result = view(parts, "dequantize")
    if result.catalog.readable.all():
        assert_decodes_to(arrays_of(result)["fc.weight"], decoded)
    else:
        (problem,) = filter(None, result.catalog.column("problem"))
        assert any(word in problem for word in ("config", "metadata", "dtype"))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (GPTQ, {"bits": "four"}, "quantization_config.bits is 'four', but must be a whole number"),
        (GPTQ, {"bits": None}, "quantization_config.bits is absent"),
        (GPTQ, {"bits": 8}, r"its qweight has the shape \[12, 32\], but 96 inputs at 8 bits"),
        (GPTQ, {"group_size": 0}, "group_size is 0, but must be positive"),
        (GPTQ, {"dynamic": {"(": {"bits": 4}}}, "the pattern '\\(', which is damaged"),
        (AWQ, {"group_size": 48}, "in groups of 48 takes"),
        (PACKED, {"weights__group_size": 16}, r"its scales have the shape \[11, 3\], but .* takes \[11, 6\]"),
        (PACKED, {"weights__num_bits": 8}, "its weight_packed has the shape"),
        (PACKED, {"config_groups": {}}, "no group of"),
        ("fp8/blocks", {"weight_block_size": [8, 8]}, "its scales have the shape"),
        ("fp8/blocks", {"weight_block_size": None}, "weight_block_size is absent"),
        ("fp8/blocks", {"weight_block_size": "8x32"}, "must be a list"),
        (MLX, {"bits": 6}, "its scales have the shape"),
    ],
)
def test_a_damaged_config_is_an_error_that_names_the_layer_and_the_cause(case, changes, message):
    with pytest.raises(TensorQLError, match=f"cannot dequantise 'fc.weight' as .*{message}"):
        view(checkpoint(*edited(case, **changes)[:2]), "dequantize")


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ, {"bits": 5}, "5 bits"),
        (GPTQ, {"quant_method": "hqq"}, "'hqq' is not known"),
        (AWQ, {"version": "GEMV"}, "gemv"),
        (PACKED, {"format": "marlin-24"}, "marlin-24"),
        (PACKED, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated"),
        ("compressed-tensors int3/48 shuffled columns", {"version": None}, "two layouts"),
        ("modelopt nvfp4/groups", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (MLX, {"mode": "other"}, "other"),
    ],
)
def test_an_unknown_layout_is_unchecked_with_the_reason(case, changes, reason):
    parts, config, decoded = edited(case, **changes)
    Path("q").mkdir()
    tql.connect().execute("export $parts to 'q/model.safetensors'", parts=parts)
    Path("q/config.json").write_text(json.dumps(config))
    statement = "diff $base ('q' | dequantize) where name = 'fc.weight' expect rel_l2 < 9"
    result = tql.connect().query(statement, base={"fc.weight": decoded})
    assert not result.passed and result.rows[0]["status"] == "unchecked"
    assert any(reason in warning for warning in result.warnings)


def test_a_module_may_have_settings_of_its_own():
    other = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 40}}
    own = sample(PACKED)[1]["quantization_config"]["config_groups"]["group_0"] | {"targets": ["re:.*c$"]}
    for parts, config, decoded in [
        edited(GPTQ, bits=8, dynamic={"-:fc2": {}, r"+:other\..*": {"bits": 2}, r"+:f.*": {"bits": 4}}),
        edited(MLX, bits=4, fc={"bits": 3, "group_size": 32}),
        edited(PACKED, config_groups={"first": other, "second": own}),
    ]:
        assert_decodes_to(values_of(view(checkpoint(parts, config), "dequantize").tensor(0)), decoded)


def test_a_zero_point_that_gptq_v1_cannot_store_is_a_warning():
    parts, config, decoded = edited(V2, format="gptq")
    parts["fc.qzeros"] -= 0x11111111  # As GPTQModel writes version 1.
    result = view(checkpoint(parts, config), "dequantize")
    assert "zero point of 0" in result.warnings[0]
    assert_decodes_to(values_of(result.tensor(0)), decoded)


def test_a_group_index_out_of_range_is_an_error():
    parts, config, _ = sample(GPTQ)
    parts["fc.g_idx"][5] = 2
    with pytest.raises(TensorQLError, match="outside the 2 groups"):
        values_of(view(checkpoint(parts, config), "dequantize").tensor(0))


@pytest.mark.parametrize(
    ("case", "part", "value"),
    [
        (AWQ, "fc.scales", np.nan),
        (NF4, "fc.weight.absmax", np.inf),
        ("mxfp4/experts", "fc.weight_scales", 255),
    ],
)
def test_a_broken_scale_shows_in_the_weight(case, part, value):
    parts, config, _ = sample(case)
    parts[part].flat[1] = value
    assert 0 < (~np.isfinite(values_of(view(checkpoint(parts, config), "dequantize").tensor(0)))).sum() <= 64


def test_the_factors_of_a_layers_inputs_are_part_of_its_weight():
    parts, config, decoded = sample("modelopt nvfp4/groups")
    parts["fc.pre_quant_scale"] = factors = np.arange(96, dtype=np.float32)
    assert_decodes_to(values_of(view(checkpoint(parts, config), "dequantize").tensor(0)), decoded * factors)


def test_the_pickled_subclasses_of_an_earlier_torchao():
    snapshot = open_source(str(SAMPLES.with_name("torchao-0.13.pt")))
    arrays = arrays_of(view(snapshot, "dequantize"))
    assert snapshot.catalog.column("storage").tolist().count("torchao int8") == 3
    for name in ("groups", "rows", "dynamic"):
        assert_decodes_to(arrays[name], arrays[f"{name}.decoded"])


@pytest.mark.parametrize("case", [AWQ, GPTQ])
def test_a_scan_of_a_layer_longer_than_a_slab(case):
    """The sample's outputs are repeated, and blocks start within rows."""
    parts, config, _ = sample(case)
    weight = values_of(view(checkpoint(parts, config), "dequantize").tensor(0))
    parts = {name: np.tile(part, (1, 1500)) if part.ndim == 2 else part for name, part in parts.items()}
    large = {"fc.weight": view(checkpoint(parts, config), "dequantize").tensor(0)}
    assert tql.diff({"fc.weight": np.tile(weight, (1500, 1))}, large, expect="max_abs = 0").passed
