"""A mask leaves out positions of activations, and never those of a model's state."""

import numpy as np
import pytest

import tensorql as tql
from tensorql.formats.source import open_source

MASK = np.array([[1, 1, 0, 0], [1, 1, 1, 1]])
SOUND = np.ones((2, 4))
SPOILED = np.where(MASK, SOUND, np.nan)
STATE = [
    "fc.weight", "fc.bias", "weight_ih_l0", "dense/kernel:0", "params/mlp/up", "pos_embed", "cls_token", "W",
    "blocks.0.attn.W_Q", "w1", "bn.running_var", "fc.weight:grad", "fc.weight:exp_avg", "optimizer.state.0.m",
    "q.lora_A", "rotary.inv_freq", "conv1Weights", "out.weight", "weights.0", "mlp.W_out",
]  # fmt: skip
ACTIVATIONS = ["h", "logits", "hidden_states.3", "layers.0.mlp", "embedding_output", "fc:input", "attn.out"]


def statuses(names, ref_kind=None, act_kind=None):
    sides = []
    for values, kind in ((SOUND, ref_kind), (SPOILED, act_kind)):
        source = open_source({"mask": MASK, **dict.fromkeys(names, values)})
        sides.append(source.with_columns(kind=[kind] * len(source.catalog)) if kind else source)
    result = tql.connect().query("diff $r $a with mask = 'mask'", r=sides[0], a=sides[1])
    return {row["name"]: row["status"] for row in result if row["name"] != "mask"}


@pytest.mark.parametrize("kind", ["param", "buffer", "constant", "grad"])
def test_a_kind_of_state_on_either_side_is_compared_whole(kind):
    assert statuses(["h"], ref_kind=kind) == statuses(["h"], act_kind=kind) == {"h": "nonfinite"}


def test_an_output_is_masked_whatever_its_name():
    assert statuses(["embeddings"], ref_kind="output") == {"embeddings": "equal"}


@pytest.mark.parametrize("name", STATE)
def test_without_a_kind_the_name_tells_state(name):
    assert statuses([name]) == {name: "nonfinite"}


def test_activations_are_masked_beside_weights():
    state = ["layers.0.mlp.weight", "fc.weight", "attn.qkv.weight", "attn.A_log", "layers.1.mixer.D"]
    expected = dict.fromkeys(state, "nonfinite") | dict.fromkeys(ACTIVATIONS, "equal")
    assert statuses([*state, *ACTIVATIONS]) == expected


def test_any_other_name_in_a_checkpoint_is_state():
    names = ["latents", "a.weight", "a.bias", "b.weight"]
    assert statuses(names) == dict.fromkeys(names, "nonfinite")


def test_stats_count_a_nan_in_a_weight_under_a_mask():
    tensors = {"mask": MASK, "h": SPOILED, "fc.weight": SPOILED}
    result = tql.connect().query("stats $t with mask = 'mask' expect n_nan = 0", t=tensors)
    assert [(row["name"], row["n_nan"]) for row in result] == [("fc.weight", 2)]
    assert any("no mask covers" in warning for warning in result.warnings)


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
def test_an_additive_mask_is_refused(hidden):
    sides = {"mask": np.where(MASK, 0, hidden), "h": SOUND}
    with pytest.raises(tql.TensorQLError, match="looks additive"):
        tql.diff(sides, sides, mask="mask")
    turned = "({} | map 'mask' to where(x = 0, 1, 0))"
    query = f"diff {turned.format('$r')} {turned.format('$a')} with mask = 'mask' expect max_abs = 0"
    assert tql.connect().query(query, r=sides, a=sides | {"h": SPOILED}).passed
