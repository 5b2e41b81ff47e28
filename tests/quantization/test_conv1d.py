"""A weight has the order of axes that its unquantised model has, whichever class holds it there."""

import numpy as np
import pytest
from support.quantized import assert_decodes_to, checkpoint, sample
from support.views import arrays_of, view

import tensorql as tql

GPT2_BLOCK = ("h.0.attn.c_attn", "h.0.attn.c_proj", "h.0.mlp.c_fc")
NF4 = "bitsandbytes nf4/odd size"


def dequantized(case, modules, biases=(), **settings):
    parts, config, decoded = sample(case)
    tensors = {module + name.removeprefix("fc"): parts[name] for module in modules for name in parts}
    tensors |= {f"{module}.bias": np.ones(size) for module, size in zip(modules, biases)}
    return view(checkpoint(tensors, config | settings), "dequantize"), decoded


@pytest.mark.parametrize(
    "case",
    [
        NF4,
        "bitsandbytes int8/rows",
        "gptq int4/groups of 64",
        "awq int4/gemm",
        "modelopt nvfp4/groups",
        "fp8/GPTQModel by row",
    ],
)
def test_the_model_type_decides(case):
    for model_type, is_conv1d in {"gpt2": True, "gpt_bigcode": False}.items():
        result, decoded = dequantized(case, [*GPT2_BLOCK, "score"], model_type=model_type)
        weights = arrays_of(result)
        assert_decodes_to(weights["score.weight"], decoded)
        for module in GPT2_BLOCK:
            assert_decodes_to(weights[f"{module}.weight"], decoded.T if is_conv1d else decoded)


def test_an_encoder_and_a_decoder_each_have_their_own_type():
    types = {"encoder": {"model_type": "gpt_neo"}, "decoder": {"model_type": "gpt2"}}
    result, decoded = dequantized(NF4, ["encoder.mlp.c_fc", "decoder.mlp.c_fc"], **types)
    assert_decodes_to(arrays_of(result)["encoder.mlp.c_fc.weight"], decoded)
    assert_decodes_to(arrays_of(result)["decoder.mlp.c_fc.weight"], decoded.T)


@pytest.mark.parametrize("settings", [{}, {"model_type": "homemade"}])
def test_with_no_known_type_only_a_whole_gpt2_block_is_in_doubt(settings):
    result, _ = dequantized(NF4, GPT2_BLOCK, **settings)
    assert ["Conv1D" in problem for problem in result.catalog.column("problem")] == [True] * 3
    result, decoded = dequantized(NF4, ["h.0.mlp.c_fc", "h.0.mlp.c_proj"], **settings)
    assert_decodes_to(arrays_of(result)["h.0.mlp.c_proj.weight"], decoded)


def test_with_no_known_type_shared_keys_and_values_rule_gpt2_out():
    assert "problem" in dequantized(NF4, GPT2_BLOCK, biases=(24, 8))[0].catalog.optional
    result, decoded = dequantized(NF4, GPT2_BLOCK, biases=(16, 8))
    assert_decodes_to(arrays_of(result)["h.0.attn.c_proj.weight"], decoded)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("GPT2Model", {"n_layer": 1, "n_embd": 64, "n_head": 2, "add_cross_attention": True}),
        ("OpenAIGPTModel", {"n_layer": 1, "n_embd": 64, "n_head": 2}),
        ("ImageGPTModel", {"n_layer": 1, "n_embd": 64, "n_head": 2}),
        ("DecisionTransformerModel", {"n_layer": 1, "hidden_size": 64, "max_ep_len": 8}),
        ("ClvpModel", {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}),
        ("GPTBigCodeModel", {"n_layer": 1, "n_embd": 64, "n_head": 2}),
    ],
)
def test_the_architectures_of_transformers_under_bitsandbytes(name, sizes):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    transformers.set_seed(0)
    model_class = getattr(transformers, name)
    config_class = transformers.ClvpDecoderConfig if name == "ClvpModel" else model_class.config_class
    model_class(config_class(vocab_size=32, **sizes)).save_pretrained("base")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model_class.from_pretrained("base", quantization_config=nf4, device_map="cpu").save_pretrained("q")
    db = tql.connect()
    assert db.query("diff 'base' ('q' | dequantize) expect rel_l2 < 0.15").passed
    rows = db.query("list ('q' | dequantize) select name, storage").rows
    assert any("c_proj" in row["name"] and row["storage"] for row in rows)
