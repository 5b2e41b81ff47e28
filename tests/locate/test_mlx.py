"""MLX arrays, modules of our own, and mlx-lm's models as sides of `locate`."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from support.commands import tensorql

import tensorql as tql
from tensorql.plugin.runtime_conformance import CHECKS, Sample

mx = pytest.importorskip("mlx.core")
mlx_nn = pytest.importorskip("mlx.nn")
torch = pytest.importorskip("torch")
engines = pytest.importorskip("support.engines")
nn = torch.nn
pytestmark = pytest.mark.heavy

IDS = torch.randint(5, 300, (1, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda name: str(root / name) if (root / name).exists() else engines.save_model(name, root / name)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_arrays_pass_through_tap(dtype):
    reference = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh())
    weight = mx.array(reference[0].weight.detach().numpy()).astype(getattr(mx, dtype))

    def port(x, tap, activation=mx.tanh):
        hidden = tap("0", mx.array(x.numpy()).astype(weight.dtype) @ weight.T)
        assert isinstance(hidden, mx.array) and hidden.dtype == weight.dtype
        return tap("1", activation(hidden))

    x = torch.randn(4, 8)
    assert tql.locate(reference, port, (x,)).summary["verdict"] == "rounding"
    assert tql.locate(reference, lambda x, tap: port(x, tap, mx.sigmoid), (x,)).summary["origins"] == ["1"]


def test_a_live_diff_reads_bfloat16_to_the_bit():
    values = torch.randn(5, 7).bfloat16()
    array = mx.array(values.T.float().numpy()).astype(mx.bfloat16).T
    (row,) = tql.diff({"w": values}, {"w": array}).rows
    assert (row["status"], row["dtype"]) == ("equal", "bfloat16")


class Convolutions(mlx_nn.Module):
    """It has its own names, and its channels last."""

    def __init__(self, reference):
        super().__init__()
        self.first = mlx_nn.Conv2d(3, 8, 3)
        self.second = mlx_nn.Conv2d(8, 4, 3)
        self.activation = mlx_nn.relu
        self.n_calls = 0
        for own, other in ((self.first, reference[0]), (self.second, reference[2])):
            own.weight = mx.array(other.weight.detach().permute(0, 2, 3, 1).numpy())
            own.bias = mx.array(other.bias.detach().numpy())

    def __call__(self, x):
        self.n_calls += 1
        return self.second(self.activation(self.first(x.transpose(0, 2, 3, 1)))).transpose(0, 3, 1, 2)


def test_a_module_with_other_names_and_layouts_is_paired_and_left_as_it_was():
    reference = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    port = Convolutions(reference)
    x = torch.randn(2, 3, 10, 10)
    state = mx.random.state[0].tolist()
    attention = mx.fast.scaled_dot_product_attention
    assert tql.locate(reference, port, (x,)).passed
    port.activation = mlx_nn.gelu
    (row,) = tql.locate(reference, port, (x,)).rows
    assert (row["name"], row["port_name"]) == ("1", "second:input")
    assert (type(port), type(port.first), port.n_calls) == (Convolutions, mlx_nn.Conv2d, 0)
    assert mx.random.state[0].tolist() == state and mx.fast.scaled_dot_product_attention is attention


@pytest.mark.parametrize("check", CHECKS)
def test_conformance(saved, check):
    folder = saved("llama")
    check(
        Sample(engines.reference_of(folder), engines.mlx_model(folder), (IDS,), "model.layers.1.mlp.up_proj")
    )


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("llama", None),
        ("gemma3", None),
        ("llama", 4),
        ("gemma", 4),
        ("phi2", 4),
        ("olmoe", 4),
        ("granite moe", 4),
    ],
)
def test_a_sound_model_passes(saved, name, bits):
    result = tql.locate(saved(name), engines.mlx_model(saved(name), bits=bits), (IDS,))
    assert result.summary["verdict"] == "rounding" and not result.warnings, result


@pytest.mark.parametrize("seed", range(8))
def test_a_wrong_graph_is_named_at_its_step(saved, seed):
    reference = engines.reference_of(saved("qwen3"))
    planted = engines.GRAPH_FAULTS[1 + seed](reference, random.Random(seed))
    found = tql.locate(reference, engines.mlx_model(saved("qwen3")), (IDS,)).summary["origins"]
    assert found and all(map(planted.is_at, found)), (planted, found)


def test_scaling_that_only_the_global_layers_lack_is_named_at_their_rotary_step(saved):
    config = json.loads((Path(saved("gemma3")) / "config.json").read_text())
    rope = config["rope_parameters"]
    rope["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(
        saved("gemma3"), rope_parameters=rope, dtype=torch.float32
    )
    found = tql.locate(reference, engines.mlx_model(saved("gemma3")), (IDS,)).summary["origins"]
    assert found == ["model.layers.5.self_attn:query", "model.layers.5.self_attn:key"]


def test_a_wrong_weight_is_named_at_four_bits(saved):
    port = engines.mlx_model(saved("llama"), bits=4)
    port.model.layers[2].mlp.gate_proj.scales *= 1.25
    assert tql.locate(saved("llama"), port, (IDS,)).summary["origins"] == ["model.layers.2.mlp.gate_proj"]


def test_the_command_loads_a_folder_and_names_the_setting(saved):
    folder = saved("mistral")
    config = json.loads((Path(folder) / "config.json").read_text())
    Path("port").mkdir()
    Path("port/model.safetensors").symlink_to(f"{folder}/model.safetensors")
    np.save("ids.npy", IDS[0].numpy())
    for base, expected in ((5e4, 0), (1e3, 1)):
        Path("port/config.json").write_text(
            json.dumps(config | {"rope_theta": base, "rope_parameters": None})
        )
        code, out, _ = tensorql("locate", folder, "port", "--runtime", "mlx", "--inputs", "ids.npy")
        assert code == expected, out
    assert "rope_theta is 1000, not 50000" in out
