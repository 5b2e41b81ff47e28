"""Small stand-ins for faults that ports and converters have really had."""

import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.views import ar
from support.why import causes, query, statuses, why

import tensorql as tql


def f32(*values):
    return np.array(values, np.float32)


def captured(tmp_path, **runs):
    db = tql.connect(tmp_path / "store.zarr")
    for name, tensors in runs.items():
        with db.writer(name) as writer:
            for key, array in tensors.items():
                writer.add(key, array)
    return db


def test_rotary_rows_get_one_pattern_for_all_layers():
    ref = {f"layers.{n}.{kind}_proj.weight": ar(8, 2) for n in (0, 1) for kind in "kv"}
    act = {name: w[[0, 2, 1, 3, 4, 6, 5, 7]] if "k_proj" in name else w for name, w in ref.items()}
    rows, fix = why(ref, act)
    assert causes(rows) == {"layers.0.k_proj.weight": "rotary", "layers.1.k_proj.weight": "rotary"}
    assert "2 heads" in rows["layers.0.k_proj.weight"]["detail"]
    assert fix == "map 'layers.{n}.k_proj.weight' to deinterleave(x, heads=2)"
    assert set(statuses(ref, act, fix).values()) == {"equal"}


@pytest.mark.parametrize(("array", "status"), [(ar(2, 3, 3), "differs"), (ar(2, 3), "shape")])
def test_a_transpose_fails_until_it_is_declared(array, status):
    ref, act = {"w": array}, {"w": array.swapaxes(-1, -2).copy()}
    rows, fix = why(ref, act)
    assert (rows["w"]["status"], rows["w"]["cause"], fix) == (status, "transposed", "map 'w' to transpose(x)")
    assert query("diff $ref $act expect max_abs = 0", ref=ref, act=act).passed is False
    assert query(f"diff $ref ($act | {fix}) expect max_abs = 0", ref=ref, act=act).passed


def test_channels_last_memory_under_the_same_shape():
    ref, act = {"w": ar(2, 3, 2, 2)}, {"w": ar(2, 3, 2, 2).transpose(0, 2, 3, 1).reshape(2, 3, 2, 2)}
    columns = "max_abs, ref_min = act_min and ref_max = act_max and ref_l2 = act_l2 as agree"
    assert query(f"diff $ref $act select {columns}", ref=ref, act=act).rows == [{"max_abs": 6, "agree": True}]
    rows, fix = why(ref, act)
    assert causes(rows) == {"w": "layout"} and statuses(ref, act, fix) == {"w": "equal"}


def test_a_wrapper_prefix_is_one_rule():
    ref = {"stem.weight": ar(2, 2), "submodule.bias": ar(3)}
    act = {f"_orig_mod.module.{name}": array for name, array in ref.items()}
    rows, fix = why(ref, act)
    assert causes(rows) == dict.fromkeys([*ref, *act], "renamed")
    assert fix == "rename '_orig_mod.module.*' to '*'"
    assert statuses(ref, act, fix) == dict.fromkeys(ref, "equal")
    act["stem.weight"] = ar(2, 2)
    with pytest.raises(tql.TensorQLError, match="both be named 'stem.weight'"):
        statuses(ref, act, fix)
    assert statuses(ref, act, why(ref, act)[1]) == dict.fromkeys(ref, "equal")


def test_a_rename_of_gamma_spares_the_tensor_that_is_really_called_gamma():
    ref = {"ln.gamma": f32(2, 3), "block.gamma": f32(0.5, 0.25, -0.5, 2)}
    act = {"ln.weight": f32(2, 3), "block.gamma": f32(*[1e-6] * 4)}
    rows, fix = why(ref, act)
    assert causes(rows) == {"ln.gamma": "renamed", "ln.weight": "renamed", "block.gamma": "constant"}
    assert statuses(ref, act, fix) == {"ln.gamma": "equal", "block.gamma": "differs"}


def test_a_tie_is_suggested_only_if_it_is_true():
    ref, act = {"embed.weight": ar(4, 2), "lm_head.weight": ar(4, 2)}, {"embed.weight": ar(4, 2)}
    rows, fix = why(ref, act)
    assert causes(rows) == {"lm_head.weight": "tied"}
    assert statuses(ref, act, fix) == dict.fromkeys(ref, "equal")
    rows, fix = why(ref | {"lm_head.weight": ar(4, 2) + 0.5}, act)
    assert causes(rows) == {"lm_head.weight": "unknown"} and fix is None


@pytest.mark.parametrize(("padding", "expression"), [((0, 3), "x[:5]"), ((3, 0), "x[3:]")])
def test_padding_gets_the_right_slice(padding, expression):
    rows, fix = why({"w": ar(5, 2)}, {"w": np.pad(ar(5, 2), (padding, (0, 0)))})
    assert (rows["w"]["cause"], rows["w"]["residual"], fix) == ("padded", 0, f"map 'w' to {expression}")


def test_norm_weights_plus_one_pass_a_cosine_gate():
    ref, act = {"norm": f32(8, 9, 10, 11)}, {"norm": f32(9, 10, 11, 12)}
    assert query("diff $ref $act", ref=ref, act=act).rows[0]["cosine"] == pytest.approx(0.999939, abs=1e-6)
    assert query("diff $ref $act expect cosine > 0.9999", ref=ref, act=act).passed
    rows, fix = why(ref, act)
    assert (causes(rows), fix) == ({"norm": "offset"}, "map 'norm' to x - 1")


def test_block_scales_that_a_converter_dropped():
    codes = np.tile(f32(16, 32, 64, 128), (4, 1))
    ref = {"w": codes.astype(ml_dtypes.float8_e4m3fn), "w_scale": 2 ** f32([-8, -7], [-6, -5])}
    act = {"w": codes.astype(ml_dtypes.bfloat16)}
    scaled = "($ref | map 'w' to dequantize(x, tensor('w_scale'), block=[2, 2]) | skip '*_scale')"
    db = tql.connect("no-store")
    db.execute(f"let scaled = {scaled}", ref=ref)
    assert db["scaled"]["w"][0].tolist() == [0.0625, 0.125, 0.5, 1]
    assert db.query("diff scaled $act", act=act).rows[0]["max_abs"] == 127


def test_fused_shards_match_only_when_split_before_gathering(tmp_path):
    fused = ar(12, 2)
    for rank, rows in enumerate([[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]):
        save_file({"qkv": fused[rows]}, tmp_path / f"rank{rank}.safetensors")
    shards, ref = str(tmp_path / "rank{rank}.safetensors"), dict(zip("qkv", np.split(fused, 3)))
    split = " | ".join(
        f"derive '{name}' from tensor('qkv')[{2 * at}:{2 * at + 2}]" for at, name in enumerate("qkv")
    )
    assert statuses(ref, shards, f"{split} | skip 'qkv' | gather '*' axis 0") == dict.fromkeys("qkv", "equal")
    assert statuses({"qkv": fused}, shards, "gather 'qkv' axis 0") == {"qkv": "differs"}


@pytest.mark.parametrize("filler", [0, np.nan])
def test_padding_tokens_under_a_mask(filler):
    ref = {"h": np.full((2, 4, 2), 0.5, np.float16), "mask": np.array([[1, 1, 0, 0], [1, 1, 1, 1]])}
    act = {name: array.copy() for name, array in ref.items()}
    act["h"][0, 2:] = filler
    text = "diff $ref $act where name = 'h' with mask='mask' select status, n_compared, n_masked, max_abs"
    assert list(query(text, ref=ref, act=act).rows[0].values()) == ["equal", 12, 4, 0]
    act["h"][1, 3, 0] = 0.75
    assert query(text, ref=ref, act=act).rows[0]["max_abs"] == 0.25
    assert why(ref, act, "with mask='mask'")[0]["h"]["detail"] == "only the element at [1, 3, 0]"


def test_an_output_and_its_residual_captured_apart():
    hidden, residual = np.random.default_rng(0).standard_normal((2, 2, 2), np.float32)
    ref, act = {"layer.out": (hidden + residual)[None]}, {"layer.hidden": hidden, "layer.residual": residual}
    summed = "derive '*.out' from tensor('*.hidden') + tensor('*.residual') | keep '*.out'"
    assert statuses(ref, act, summed) == {"layer.out": "shape"}
    assert statuses(ref, act, summed, "with shapes='squeeze'") == {"layer.out": "equal"}


def test_float16_overflow_is_found_where_it_starts(tmp_path):
    ref = {"ff.wi": f32(1, 2), "ff.wo": f32(1, 66246), "block.norm": f32(0, 1.4)}
    act = {
        "ff.wi": np.float16([1, 2]),
        "ff.wo": np.float16([1, np.inf]),
        "block.norm": np.float16([0, np.nan]),
    }
    result = captured(tmp_path, ref=ref, act=act).query("why ref act")
    assert [(row["name"], row["cause"]) for row in result.rows] == [
        ("ff.wo", "overflow"),
        ("block.norm", "inherited"),
    ]
    assert result.summary["first"] == "ff.wo" and "65504" in result.rows[0]["detail"]


def test_the_tanh_gelu_is_the_origin_and_the_next_layer_inherits(tmp_path):
    x = np.arange(-3.0, 4)
    exact = x / 2 * (1 + np.array([math.erf(value / math.sqrt(2)) for value in x]))
    tanh = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ref, act = ({"fc1": f32(*x), "gelu": f32(*gelu), "fc2": f32(*100 * gelu)} for gelu in (exact, tanh))
    db = captured(tmp_path, ref=ref, act=act)
    diff = db.query("diff ref act")
    assert diff.summary["origins"][0] == "gelu"
    assert [row["max_abs"] for row in diff.rows] == pytest.approx([0, 4.1e-4, 0.041], rel=0.01)
    rows = db.query("why ref act").rows
    assert [(row["name"], row["cause"]) for row in rows] == [("gelu", "unknown"), ("fc2", "inherited")]
    assert "'gelu'" in rows[1]["detail"]
