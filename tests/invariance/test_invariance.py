"""`tql.invariance` and its command, on sound decoders and on broken ones."""

import json
import random
from pathlib import Path

import pytest
from support.commands import tensorql

import tensorql as tql

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
nn = torch.nn

from support import serving_faults, zoo  # noqa: E402

CHECKS = ["repeat", "decode", "chunked", "left_padded", "right_padded", "batched", "packed", "causal"]
IDS = torch.randint(3, 128, (1, 16), generator=torch.Generator().manual_seed(0))
MLP = "model.layers.1.mlp"


def failed(model, ids=IDS, **options):
    result = tql.invariance(model, ids, **options)
    rows = [row for row in result.rows if row["verdict"] not in ("equal", "rounding", "unsupported")]
    assert result.passed == (not rows)
    return {row["check"]: (row["name"], row["position"]) for row in rows}


def with_hook(change, dtype=torch.float32):
    model = zoo.tiny("llama")[0].to(dtype)
    model.get_submodule(MLP).register_forward_hook(lambda _, __, output: change(output))
    return model


@pytest.mark.parametrize("name", ["mistral", "gpt2", "granitemoe", "mamba2", "lfm2", "bloom"])
def test_sound_decoders_pass(name):
    result = tql.invariance(zoo.tiny(name)[0], IDS)
    assert result.passed and [row["check"] for row in result.rows] == CHECKS
    unsupported = [row["check"] for row in result.rows if row["verdict"] == "unsupported"]
    assert unsupported == (["packed"] if name in ("mamba2", "lfm2", "bloom") else [])
    assert ("cannot take packed" in str(result)) == bool(unsupported)


@pytest.mark.parametrize("name", ["mixtral", "persimmon"])
def test_rare_flips_of_a_bit_in_bfloat16_are_rounding(name):
    model, inputs = zoo.tiny(name)
    assert failed(model.bfloat16(), inputs["input_ids"][0]) == {}


def test_a_flipped_router_is_no_fault():
    model = zoo.tiny("mixtral")[0]
    for layer in model.model.layers:
        layer.mlp.gate.weight[:] = layer.mlp.gate.weight[0] + 1e-8 * torch.randn(8, 64)
    result = tql.invariance(model, IDS)
    assert result.passed and max(row["rel_l2"] for row in result.rows) > 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_that_loses_a_value(dtype):
    model = zoo.tiny("llama")[0].to(dtype)

    def lose(module, args, kwargs, output):
        if kwargs["cache"] is not None and kwargs["cache"].get_seq_length(1) == 5:
            kwargs["cache"].layers[1].values[:, :, 2] = 0

    model.model.layers[1].self_attn.register_forward_hook(lose, with_kwargs=True)
    assert failed(model) == dict.fromkeys(["decode", "chunked"], ("model.layers.1.self_attn:attention", 5))


def test_a_leak_from_later_tokens_and_from_other_sequences():
    assert failed(with_hook(lambda y: y + y.roll(-1, 1) / 10), checks="causal") == {"causal": (MLP, 11)}
    found = failed(with_hook(lambda y: y + (y.mean(0) - y) / 10))
    assert found == dict.fromkeys(["left_padded", "right_padded", "batched"], (MLP, 0))


def test_state_that_one_call_leaves_for_the_next_is_found_and_put_back():
    model = zoo.tiny("llama")[0]
    model.n_calls = 0

    def drifting(module, args, output):
        model.n_calls += 1
        return output * (1 + model.n_calls / 10)

    model.get_submodule(MLP).register_forward_hook(drifting)
    state = torch.get_rng_state()
    assert failed(model, checks=["repeat", "batched"]) == {"repeat": (MLP, 0)}
    assert model.n_calls == 0 and torch.equal(state, torch.get_rng_state())


def test_a_model_that_stops_reading_the_positions_of_packed_sequences():
    model = zoo.tiny("llama")[0]
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert failed(model) == {"packed": ("model.layers.0.self_attn:attention", 0)}


@pytest.mark.parametrize("plant", serving_faults.FAULTS)
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_seeded_faults(name, plant):
    model = zoo.with_eager_attention(zoo.tiny(name)[0], torch.float32) or zoo.tiny(name)[0]
    path, text = plant(model, random.Random(1))
    found = failed(model)
    assert found and all(step.startswith(path) for step, _ in found.values()), text


def test_a_nan_never_passes():
    in_decode = with_hook(lambda y: y * torch.nan if y.shape[1] == 1 else y)
    (row,) = tql.invariance(in_decode, IDS, checks="decode").rows
    assert (row["verdict"], row["name"], row["rel_l2"]) == ("fault", MLP, None) and "NaN" in row["detail"]
    result = tql.invariance(with_hook(lambda y: y * torch.nan), IDS)
    assert not result.passed and {row["verdict"] for row in result.rows} == {"undecided"}


def test_a_crash_fails_its_check_and_a_refusal_does_not():
    def raising(kind):
        def change(output):
            if len(output) > 1:
                raise kind("one sequence at a time")
            return output

        return tql.invariance(with_hook(change), IDS, checks=["batched", "decode"])

    assert (
        not raising(IndexError).passed and "IndexError: one sequence" in raising(IndexError).rows[0]["detail"]
    )
    assert raising(NotImplementedError).passed
    assert not tql.invariance(zoo.tiny("mamba2")[0], IDS, checks="packed").passed


def test_a_model_that_takes_only_ids():
    class Plain(nn.Module):
        def __init__(self, is_causal):
            super().__init__()
            self.table = nn.Embedding(128, 16)
            self.is_causal = is_causal

        def forward(self, tokens):
            x = self.table(tokens)
            return nn.functional.scaled_dot_product_attention(x / 4, x, x, is_causal=self.is_causal), None

    rows = tql.invariance(Plain(True), IDS[0].tolist()).rows
    assert [row["check"] for row in rows if row["verdict"] != "unsupported"] == [
        "repeat",
        "batched",
        "causal",
    ]
    assert list(failed(Plain(False))) == ["causal"]


def test_several_sequences_and_the_longest_that_the_model_takes():
    assert failed(zoo.tiny("gpt2")[0], torch.randint(3, 128, (2, 128))) == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_ids": [[0.5, 1, 2]]}, "must be integers"),
        ({"input_ids": "some words"}, "must be integers"),
        ({"input_ids": [[1, 2, 3], [4]]}, "must be integers"),
        ({"input_ids": [1, 2]}, "at least 3 tokens"),
        ({"input_ids": [1, 2, 128]}, "the id 128 is not in"),
        ({"input_ids": IDS, "text": "words"}, "not both"),
        ({"checks": "pakced"}, "unknown check 'pakced'"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.invariance(zoo.tiny("llama")[0], **given)


def test_the_command_is_a_gate():
    zoo.tiny("llama")[0].save_pretrained("sound")
    code, out, _ = tensorql("invariance", "sound", "--format", "json", "--report", "report.html")
    assert code == 0 and [row["check"] for row in json.loads(out)["rows"]] == CHECKS
    assert "left_padded" in Path("report.html").read_text()
    zoo.tiny("rwkv")[0].save_pretrained("broken")
    Path("ids.json").write_text("[5, 6, 7, 8, 9]")
    code, out, _ = tensorql("invariance", "broken", "--inputs", "ids.json", "--junit", "checks.xml")
    assert code == 1 and "worst is left_padded: fault at rwkv.blocks.0.attention" in " ".join(out.split())
    assert Path("checks.xml").read_text().count("<failure") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["invariance", "absent"], "there is no 'absent'"),
        (["invariance", "model", "--text", ""], "the text is empty"),
        (["locate", "model", "model", "--text", ""], "the text is empty"),
        (["--workers", "2", "invariance", "model"], "--workers does not go with 'invariance'"),
    ],
)
def test_the_commands_errors(arguments, message):
    zoo.tiny("llama")[0].save_pretrained("model")
    code, out, err = tensorql(*arguments)
    assert (code, out) == (2, "") and message in err


def test_a_compiled_model_is_compiled_for_every_shape():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(128, 8)

        def forward(self, ids, attention_mask=None):
            return self.table(ids) * 2

    def backend(graph, _):
        return lambda *given: [each * (2 if len(each) == 3 else 1) for each in graph(*given)]

    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=1):
        assert list(failed(torch.compile(Summing(), backend=backend, dynamic=False))) == ["batched"]


def test_only_a_table_of_positions_shortens_a_check():
    ids = torch.randint(3, 128, (1, 126))
    assert "first 123 tokens" in tql.invariance(zoo.tiny("gpt2")[0], ids, checks="packed").warnings[0]
    assert not tql.invariance(zoo.tiny("llama")[0], ids, checks="packed").warnings
    with pytest.raises(tql.TensorQLError, match="takes at most 128"):
        tql.invariance(zoo.tiny("gpt2")[0], ids.repeat(1, 2))
