"""The scales of activations stay as rows: compared if both sides have them, and otherwise inspected."""

import numpy as np
import pytest
from support.quantized import checkpoint, sample
from support.views import snapshot_of, view

import tensorql as tql
from tensorql.core.snapshot import Snapshot
from tensorql.quantization.unpaired_scales import settle_unpaired_scales

CASE = "compressed-tensors fp8/tensor"
SCALES = ["fc.input_scale", "fc.input_global_scale", "fc.activation_scale", "attn.k_scale", "attn.q_scale"]
ZERO_POINTS = ["fc.input_zero_point", "attn.v_proj.v_bias"]


def quantized(others, **columns):
    parts, config, _ = sample(CASE)
    tensors = parts | {name: np.float32(values) for name, values in others.items()}
    return view(checkpoint(tensors, config, **columns), "dequantize")


def base():
    return snapshot_of({"fc.weight": sample(CASE)[2]})


def gate(ref, act, clauses=""):
    """Whether it passes, and the status of each row but the weight's."""
    ref, act = settle_unpaired_scales(ref, act)
    db = tql.connect()
    passed = db.query(f"diff $ref $act expect rel_l2 < 1e-6 {clauses}", ref=ref, act=act).passed
    rows = db.query("diff $ref $act", ref=ref, act=act).rows
    return passed, [row["status"] for row in rows if row["name"] != "fc.weight"]


def test_they_keep_their_rows_and_their_kind_in_the_store():
    db = tql.connect()
    db.execute("ingest $q as stored", q=quantized(dict.fromkeys(SCALES + ZERO_POINTS, 1)))
    kinds = {row["name"]: row["kind"] for row in db.query("list stored select name, kind").rows}
    expected = dict.fromkeys(SCALES, "activation_scale") | dict.fromkeys(ZERO_POINTS, "activation_zero_point")
    assert kinds == expected | {"fc.weight": None}


def test_sound_ones_need_no_partner_in_an_unquantised_model():
    sound = quantized(dict.fromkeys(SCALES, (0.1, 3)) | dict.fromkeys(ZERO_POINTS, (0, -5)))
    assert gate(base(), sound) == gate(sound, base()) == (True, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [(SCALES[0], np.nan), (SCALES[1], np.inf), (SCALES[2], 0), (SCALES[3], -1), (ZERO_POINTS[0], np.nan)],
)
def test_a_flawed_one_fails_whatever_is_allowed(name, value):
    flawed = quantized({name: [1, value], "attn.v_scale": 1})
    assert gate(base(), flawed, "allow extra") == (False, ["unchecked"])
    assert gate(flawed, base(), "allow missing") == (False, ["unchecked"])
    assert gate(quantized({}), flawed, "allow extra") == (False, ["unchecked"])


def test_between_quantised_models_they_are_compared_and_missed():
    ref = quantized({"fc.input_scale": 0.1})
    assert gate(ref, quantized({"fc.input_scale": 0.1})) == (True, ["equal"])
    assert gate(ref, quantized({"fc.input_scale": 100})) == (False, ["differs"])
    assert gate(ref, quantized({})) == (False, ["missing"])
    assert gate(quantized({}), ref) == (True, [])


def test_a_parameter_of_an_unquantised_model_is_not_excused_by_its_name():
    ref = snapshot_of({"fc.weight": sample(CASE)[2], "attn.q_scale": np.ones(1)})
    assert gate(ref, quantized({})) == (False, ["missing"])
    assert gate(base(), view(ref, "dequantize")) == (False, ["extra"])


def test_a_flaw_at_one_step_of_a_series_fails():
    def series(*values):
        return Snapshot.concat([quantized({"fc.input_scale": v}, step=step) for step, v in enumerate(values)])

    assert gate(base(), series(1, 2)) == (True, [])
    assert not gate(base(), series(1, np.nan), "allow extra")[0]
    by_step = Snapshot.concat([base().with_columns(step=step) for step in (0, 1)])
    assert gate(by_step, series(1, np.nan), "allow extra") == (False, ["unchecked"])


def test_a_model_may_quantise_only_its_attention_cache():
    _, config, decoded = sample(CASE)
    for value, passes in ((0.5, True), (0.0, False)):
        model = checkpoint({"fc.weight": decoded, "attn.k_scale": np.float32([value])}, config)
        assert gate(base(), view(model, "dequantize"))[0] == passes


@pytest.mark.heavy
def test_the_static_scale_of_a_torchao_subclass():
    torch = pytest.importorskip("torch")
    q = pytest.importorskip("torchao.quantization")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    for value, passes in ((0.5, True), (np.nan, False)):
        weight = q.Int8Tensor.from_hp(torch.eye(4), q.PerRow(), act_quant_scale=torch.tensor([[value]]))
        ref = {"fc.weight": weight.dequantize()}
        assert tql.diff(ref, {"fc.weight": weight}, expect="rel_l2 < 1e-6").passed == passes
        parts, metadata = flatten_tensor_state_dict({"fc.weight": weight})
        saved = checkpoint({name: part.numpy() for name, part in parts.items()}, {"metadata": metadata})
        assert (
            gate(snapshot_of({"fc.weight": ref["fc.weight"].numpy()}), view(saved, "dequantize"))[0] == passes
        )
