"""`locate` lines up one model's runs by token: whole, in chunks, one at a time, padded or in a batch."""

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support import zoo  # noqa: E402

IDS = torch.tensor([[9, 40, 7, 7, 81, 23, 5, 60]])


def in_chunks(model, ids, size, after_call=lambda cache, start: None):
    cache = None
    scores = []
    for start in range(0, ids.shape[1], size):
        returned = model(ids[:, start : start + size], cache=cache, use_cache=True)
        cache = returned.cache
        scores.append(returned.logits)
        after_call(cache, start)
    return torch.cat(scores, 1)


def left_padded(model, ids, n_masked=3, has_positions=False):
    batch = torch.cat([torch.arange(20, 31)[None], torch.nn.functional.pad(ids, (3, 0))])
    mask = torch.ones_like(batch)
    mask[1, :n_masked] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0) if has_positions else None
    return model(batch, attention_mask=mask, position_ids=positions, use_cache=False).logits[1:, 3:]


class Wrapper(torch.nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.inner = model
        self.run = run

    def forward(self, ids):
        return self.run(self.inner, ids)


def prefill(model, ids):
    return model(ids, use_cache=False).logits


@pytest.fixture(params=["function", "module"])
def side(request):
    """A function has a step for each forward pass, and a module numbers its child's calls."""
    return Wrapper if request.param == "module" else lambda model, run: lambda ids: run(model, ids)


def places(result):
    return [(row["name"].removeprefix("inner."), row["position"]) for row in result.rows]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 3])
def test_a_cache_is_sound_until_a_key_in_it_is_lost(side, size, dtype):
    model = zoo.tiny("llama")[0].to(dtype)
    sound = tql.locate(side(model, prefill), side(model, lambda *given: in_chunks(*given, size)), (IDS,))
    assert sound.passed and sound.summary["tokens"] == 8 and sound.summary["paired"] > 30

    def lose(cache, start):
        if start + size == 3:
            cache.layers[1].keys[:, :, 0] = 0

    port = side(model, lambda *given: in_chunks(*given, size, lose))
    result = tql.locate(side(model, prefill), port, (IDS,))
    assert places(result) == [("model.layers.1.self_attn:attention", 3)]
    assert "at positions 3 to 7" in str(result)
    assert places(tql.locate(port, side(model, prefill), (IDS,))) == places(result)


def test_shifted_rotary_positions_are_no_fault_but_unmasked_padding_is(side):
    model = zoo.tiny("llama")[0]
    assert tql.locate(side(model, prefill), side(model, left_padded), (IDS,)).summary["verdict"] == "rounding"
    result = tql.locate(side(model, prefill), side(model, lambda *given: left_padded(*given, 1)), (IDS,))
    assert places(result) == [(f"model.layers.{layer}.self_attn:attention", 0) for layer in (0, 1)]
    assert "the port has 2 more tokens in front, and no mask hides that" in result.rows[0]["change"]


def test_shifted_absolute_positions_are_a_fault(side):
    model = zoo.tiny("gpt2")[0]
    result = tql.locate(side(model, prefill), side(model, left_padded), (IDS,))
    assert places(result) == [("transformer.wpe", 0)]
    assert result.rows[0]["change"] == "positions start at 3, not 0"
    mended = side(model, lambda *given: left_padded(*given, has_positions=True))
    assert tql.locate(side(model, prefill), mended, (IDS,)).passed


def test_a_port_in_another_type_with_a_fault_of_its_own():
    reference = zoo.tiny("qwen2_moe")[0]
    port = zoo.in_type(reference, torch.bfloat16)
    sides = lambda ids: prefill(reference, ids), lambda ids: in_chunks(port, ids, 1)
    assert tql.locate(*sides, (IDS,)).passed
    port.model.layers[0].post_attention_layernorm.variance_epsilon = 0.5
    assert places(tql.locate(*sides, (IDS,))) == [("model.layers.0.post_attention_layernorm", 0)]


def test_a_batch_against_each_of_its_sequences_alone():
    model = zoo.tiny("gpt_neox")[0]
    ids = torch.randint(3, 128, (3, 6))
    sides = (
        lambda ids: torch.cat([prefill(model, each[None]) for each in ids]),
        lambda ids: prefill(model, ids),
    )
    assert tql.locate(*sides, (ids,)).summary["tokens"] == 18

    def leak(module, args, output):
        return torch.cat([output[:-1], output[-1:] + output[:1] * (len(output) > 1)])

    model.gpt_neox.layers[1].mlp.register_forward_hook(leak)
    (row,) = tql.locate(*sides, (ids,)).rows
    assert row["name"] == "gpt_neox.layers.1.mlp" and row["detail"].endswith("positions 0 to 5 of sequence 2")


def test_generate_with_and_without_a_cache():
    model = zoo.tiny("mistral")[0]

    def generating(use_cache):
        return lambda ids: model.generate(ids, max_new_tokens=4, min_new_tokens=4, use_cache=use_cache)

    assert tql.locate(generating(False), generating(True), (IDS,)).passed
    attention = model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, __, y: (y[0] * (1.1 if y[0].shape[1] == 1 else 1), y[1]))
    assert places(tql.locate(generating(False), generating(True), (IDS,)))[0] == (
        "model.layers.0.self_attn",
        8,
    )


def test_the_decoder_of_an_encoder_decoder_model():
    model = zoo.tiny("bart")[0]

    def whole(ids):
        return model(input_ids=ids, decoder_input_ids=ids[:, :5], use_cache=False).last_hidden_state

    def stepwise(ids, keeps_cache=True, model=model):
        cache = None
        states = []
        for at in range(5):
            returned = model(
                input_ids=ids, decoder_input_ids=ids[:, at : at + 1], cache=cache, use_cache=True
            )
            cache = returned.cache if keeps_cache else None
            states.append(returned.last_hidden_state)
        return torch.cat(states, 1)

    assert tql.locate(whole, stepwise, (IDS,)).passed
    narrow = zoo.in_type(model, torch.bfloat16)
    assert tql.locate(whole, lambda ids: stepwise(ids, True, narrow), (IDS,)).passed
    result = tql.locate(whole, lambda ids: stepwise(ids, False), (IDS,))
    assert places(result)[0][0].startswith("decoder.embed_positions") and places(result)[0][1] == 1


def test_vectors_stand_in_for_ids():
    model = torch.nn.GRU(8, 8, batch_first=True)
    stack = torch.nn.ModuleDict({"first": torch.nn.Linear(8, 8), "gru": model})

    def streamed(x, size, keeps_state=True):
        state = None
        parts = []
        for part in x.split(size, 1):
            output, state = stack["gru"](stack["first"](part), state if keeps_state else None)
            parts.append(output)
        return torch.cat(parts, 1)

    def side(*options):
        return Wrapper(stack, lambda _, x: streamed(x, *options))

    x = torch.randn(2, 12, 8)
    assert tql.locate(side(12), side(5), (x,)).passed
    assert places(tql.locate(side(12), side(5, False), (x,))) == [("gru", 5)]


def test_a_port_that_drops_tokens_is_not_aligned():
    model = zoo.tiny("llama")[0]
    result = tql.locate(lambda ids: prefill(model, ids), lambda ids: prefill(model, ids[:, :-1]), (IDS,))
    assert not result.passed and result.summary["tokens"] is None


def test_micro_batches_with_their_gradients():
    model = zoo.tiny("llama")[0]
    ids = torch.randint(3, 128, (4, 10))

    def in_parts(n_parts):
        return lambda ids: (
            sum(model(part, labels=part, use_cache=False).loss for part in ids.chunk(n_parts)) / n_parts
        )

    result = tql.locate(in_parts(1), in_parts(2), (ids,), grads=True)
    assert result.passed and result.summary["tokens"] == 40, result
