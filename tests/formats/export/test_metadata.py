"""The plain values that an export carries, as each format's own library reads them."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from safetensors import safe_open
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.formats.export import carried

ONES = np.ones(2, np.float32)
TAGS = json.dumps({f"tag {number}": number for number in range(9000)})
LORA = {"format": "mlx", "ss_network_alpha": "16", "modelspec.title": "Café\n'猫'", "ss_tag_frequency": TAGS}
both_formats = pytest.mark.parametrize("path", ["out.safetensors", "out.zarr"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def export(source, path, clauses=""):
    result = tql.connect().query(f"export {source} to '{path}' {clauses}")
    return [text for text in result.warnings if "plain values" in text]


def metadata_in(path):
    if path.endswith(".zarr"):
        return {
            key: value for key, value in zarr.open_group(path, mode="r").attrs.items() if key != "tensorql"
        }
    return safe_open(path, "np").metadata()


def passes(ref, act):
    return tql.diff(ref, act, expect="status = 'equal'").passed


@both_formats
def test_a_file_and_its_export_have_the_same_metadata(path):
    save_file({"w": ONES}, "lora.safetensors", LORA)
    for _ in range(2):  # The second replaces the first.
        assert export("'lora.safetensors'", path) == []
    assert metadata_in(path) == LORA
    assert passes("lora.safetensors", path) and passes(path, "lora.safetensors")
    assert tql.diff("lora.safetensors", path, expect="bitwise", strict=True).passed


def test_attributes_keep_their_types_and_their_arrays():
    attributes = {"alpha": 16, "rate": 0.5, "tied": True, "sizes": [2, 3], "bias": None}
    group = zarr.open_group("in.zarr", mode="w", attributes=attributes)
    group.create_array("w", data=ONES, attributes={"unit": "m"})
    export("'in.zarr'", "out.zarr")
    assert metadata_in("out.zarr") == attributes
    assert zarr.open_group("out.zarr", mode="r")["w"].attrs["unit"] == "m"
    assert passes("in.zarr", "out.zarr")
    export("'in.zarr'", "out.safetensors")
    assert metadata_in("out.safetensors").items() >= {"alpha": "16", "tied": "true", "bias": "null"}.items()
    assert passes("in.zarr", "out.safetensors")


@pytest.mark.parametrize(
    ("path", "read"), [("out.safetensors", json.loads), ("out.zarr", lambda value: value)]
)
def test_the_numbers_of_a_checkpoint_and_a_config_survive(torch, path, read):
    torch.save({"w": torch.ones(2), "epoch": 3, "args": {"lr": 1e-4}, "phase": 1j}, "run.pt")
    assert export("'run.pt'", path) == ["plain values are not exported: 'phase'"]
    assert [read(metadata_in(path)[key]) for key in ("epoch", "args.lr")] == [3, 1e-4]
    assert passes("run.pt", path)

    Path("model").mkdir()
    save_file({"w": ONES}, "model/model.safetensors")
    Path("model/config.json").write_text('{"rope_theta": 10000.0}')
    Path("model/README.md").write_text("A card.")
    assert export("'model'", path) == ["plain values are not exported: 'README.md'"]
    assert read(metadata_in(path)["config.rope_theta"]) == 10000.0
    assert passes("model", path)


@both_formats
def test_credentials_are_left_out(path):
    save_file({"w": ONES}, "in.safetensors", {"format": "pt", "hub_token": "dummy", "api_key": "k" * 70_000})
    assert "'metadata.hub_token'" in export("'in.safetensors'", path)[0]
    assert metadata_in(path) == {"format": "pt"}


@pytest.mark.parametrize(
    ("source", "clauses", "untrue"),
    [
        ("'in.safetensors'", "", []),
        ("('in.safetensors' | map '*' to x * 2)", "", ["sshs_model_hash"]),
        ("('in.safetensors' | skip 'a.bias')", "", ["sshs_model_hash"]),
        ("('in.safetensors' | rename 'a.*' to 'c.*')", "", ["sshs_model_hash", "head.weight", "layers"]),
        ("'in.safetensors'", "where prefix = 'b.'", ["sshs_model_hash", "head.weight", "layers"]),
    ],
)
def test_what_a_change_makes_untrue_is_left_out(source, clauses, untrue):
    metadata = {"alpha": "16", "sshs_model_hash": "0a1b", "head.weight": "a.weight", "layers": '{"a": "fp8"}'}
    save_file(dict.fromkeys(["a.weight", "a.bias", "b.weight"], ONES), "in.safetensors", metadata)
    warnings = export(source, "out.safetensors", clauses)
    assert metadata.keys() - metadata_in("out.safetensors").keys() == set(untrue)
    assert all(f"'metadata.{key}'" in warnings[0] for key in untrue)


def test_a_description_of_codes_goes_with_them():
    described = {
        "_type": "Int8Tensor",
        "_data": {"block_size": [1, 2]},
        "_tensor_data_names": ["qdata", "scale"],
    }
    metadata = {"fc.weight": json.dumps(described), "tensor_names": '["fc.weight"]', "alpha": "16"}
    codes = {"fc._weight_qdata": np.ones((2, 2), np.int8), "fc._weight_scale": np.full((2, 1), 3, np.float32)}
    save_file(codes, "in.safetensors", metadata | {"quantization": "int8"})
    export("'in.safetensors'", "copy.safetensors")
    export("('copy.safetensors' | dequantize)", "out.safetensors")
    assert safe_open("out.safetensors", "np").get_tensor("fc.weight").tolist() == [[3, 3], [3, 3]]
    assert metadata_in("out.safetensors") == {"format": "pt", "alpha": "16"}


def test_each_file_of_a_series_gets_its_own_values_and_a_joined_one_what_they_share():
    for number in (0, 1):
        save_file({"w": ONES}, f"in{number}.safetensors", {"alpha": "16", "own": str(number)})
    export("'in{step}.safetensors'", "out{step}.safetensors")
    assert [metadata_in(f"out{step}.safetensors")["own"] for step in (0, 1)] == ["0", "1"]
    export("'in{step}.safetensors'", "out.safetensors", "where step = 1")
    assert metadata_in("out.safetensors")["own"] == "1"
    warnings = export("('in{rank}.safetensors' | gather 'w' axis 0)", "out.safetensors")
    assert warnings == ["plain values are not exported: 'metadata.own'"]
    assert metadata_in("out.safetensors") == {"format": "pt", "alpha": "16"}


def test_a_long_log_does_not_swell_the_header(torch, monkeypatch):
    monkeypatch.setattr(carried, "_MAX_OTHER_BYTES", 1000)
    torch.save({"w": torch.ones(2), "epoch": 3, "log": [0.5] * 1000}, "run.pt")
    assert "'log." in export("'run.pt'", "out.safetensors")[0]
    assert metadata_in("out.safetensors")["epoch"] == "3"
    assert Path("out.safetensors").stat().st_size < 2000
