"""SmolLM2 as bitsandbytes, compressed-tensors and torchao quantise and save it. Two of its layers will do."""

import copy

import pytest

import tensorql as tql

pytestmark = [pytest.mark.heavy, pytest.mark.models]
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
N_LINEAR = 14


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    model = load("HuggingFaceTB/SmolLM2-135M", num_hidden_layers=2)
    model.resize_token_embeddings(256)
    model.save_pretrained(folder)
    return folder


def load(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def linear_layers(model):
    named = model.model.named_modules(prefix="model")
    return {f"{name}.weight": module for name, module in named if name.endswith("_proj")}


def assert_matches(source, base, decoded, storage):
    """Every tensor of the base is there, and each weight is the library's to the rounding of bfloat16."""
    db, sides = tql.connect(), {"q": source, "base": base, "decoded": decoded}
    assert db.query("diff $base ($q | dequantize) expect rel_l2 < 0.2", **sides).passed
    assert db.query("diff $decoded ($q | dequantize) expect max_rel <= 0.008 allow extra", **sides).passed
    listed = db.query("list ($q | dequantize) select storage", **sides).rows
    assert [row["storage"] for row in listed].count(storage) == len(decoded) == N_LINEAR


@pytest.mark.parametrize("form", ["nf4", "int8"])
def test_bitsandbytes(base, form):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**options if form == "nf4" else {"load_in_8bit": True})
    model = load(base, quantization_config=config, device_map="cpu")
    model.save_pretrained("q")
    decoded = {
        name: functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        if form == "nf4"
        else functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        for name, layer in linear_layers(model).items()
    }
    assert_matches("q", base, decoded, f"bitsandbytes {form}")


def test_compressed_tensors_and_a_doubled_scale(base):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, group = load(base), {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for layer in linear_layers(model).values():
        low, high = layer.weight.data.unflatten(1, (-1, 64)).aminmax(dim=2)
        layer.weight_scale.data = calculate_qparams(low, high, layer.quantization_scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    faulty = copy.deepcopy(model)
    faulty.model.layers[1].mlp.up_proj.weight_scale.data *= 2
    for folder, saved in {"q": model, "faulty": faulty}.items():
        saved.save_pretrained(folder)
        compressor.update_config(folder)
    compressor.decompress_model(model)
    decoded = {name: layer.weight for name, layer in linear_layers(model).items()}
    assert_matches("q", base, decoded, "compressed-tensors int4")
    worst = tql.connect().query("diff $base ('faulty' | dequantize) order by rel_l2 desc limit 1", base=base)
    assert [row["name"] for row in worst.rows] == ["model.layers.1.mlp.up_proj.weight"]


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_torchao_alive_and_in_both_kinds_of_file(base, form):
    q = pytest.importorskip("torchao.quantization")
    config = (
        q.Int8WeightOnlyConfig() if form == "int8" else q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32))
    )
    model = load(base, quantization_config=transformers.TorchAoConfig(config))
    model.save_pretrained("q")
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    torch.save(state, "q.pt")
    decoded = {name: layer.weight.dequantize() for name, layer in linear_layers(model).items()}
    for source in ("q", "q.pt", state):
        assert_matches(source, base, decoded, f"torchao {form}")
    db = tql.connect()
    db.execute("ingest $model as stored", model=model)
    assert db.query("diff ('q' | dequantize) (stored | dequantize) expect bitwise allow extra").passed


@pytest.mark.parametrize("form", ["nf4", "int8"])
def test_a_live_bitsandbytes_module_has_its_scales(form):
    nn = pytest.importorskip("bitsandbytes.nn")
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(64, 8))

    def quantized():
        layer = nn.LinearNF4(64, 8) if form == "nf4" else nn.Linear8bitLt(64, 8, has_fp16_weights=False)
        layer.load_state_dict(base[0].state_dict())
        return torch.nn.Sequential(layer.to("cpu"))

    sound, faulty = quantized(), quantized()
    weight = faulty[0].weight
    scales = weight.quant_state.absmax if form == "nf4" else weight.SCB
    scales[0] += 1
    db = tql.connect()
    assert db.query("diff $base ($q | dequantize) expect rel_l2 < 0.15", base=base, q=sound).passed
    assert not tql.diff(sound, faulty, expect="bitwise").passed


def test_torchao_int4_for_the_cpu_is_known_only_while_alive():
    q = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the layout is known for AVX2 and AVX-512")
    q.quantize_(layer := torch.nn.Linear(128, 80, bias=False), PrototypeInt4WeightOnlyConfig(group_size=32))
    decoded = {"weight": layer(torch.eye(128)).T}
    assert tql.diff(decoded, layer, expect="rel_l2 < 1e-6").passed
    torch.save(layer.state_dict(), "q.pt")
    assert [row["status"] for row in tql.diff(decoded, "q.pt").rows] == ["unchecked"]
