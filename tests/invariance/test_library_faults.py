"""Where `invariance` blames a model of transformers, plain calls must show the same fault.

The tests hold whether or not the installed version still has it.
"""

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support import zoo  # noqa: E402

IDS = torch.randint(3, 128, (1, 12), generator=torch.Generator().manual_seed(0))


def differs(scores, model):
    return not torch.allclose(scores, model(IDS).logits[:, -scores.shape[1] :], atol=1e-4)


@pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "jamba", "mamba2"])
def test_a_second_chunk_after_a_recurrent_state(name):
    model = zoo.tiny(name)[0]
    cache = model(IDS[:, :5], use_cache=True).cache
    is_wrong = differs(model(IDS[:, 5:], cache=cache, use_cache=True).logits, model)
    assert tql.invariance(model, IDS, checks="chunked").passed != is_wrong


def test_left_padding_in_rwkv():
    model = zoo.tiny("rwkv")[0]
    padded = torch.nn.functional.pad(IDS, (3, 0))
    is_wrong = differs(model(padded, attention_mask=(padded > 0).long()).logits[:, 3:], model)
    assert tql.invariance(model, IDS, checks="left_padded").passed != is_wrong
