"""Small stand-ins for faults that people have reported, each with its right answer."""

import ml_dtypes
import numpy as np
import pytest
from support import conversions
from support.why import causes, query, statuses, why

import tensorql as tql


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def only_row(ref, act):
    return why({"w": ref}, {"w": act})[0]["w"]


def convolutions(blocks):
    tensors = {}
    for n in range(blocks):
        tensors[f"layer1.{n}.conv1.weight"] = normal(24, 8, 3, 3, seed=n)
        for at, part in enumerate(("weight", "bias", "running_mean", "running_var")):
            tensors[f"layer1.{n}.bn1.{part}"] = np.exp(normal(24, seed=4 * n + at) / 2)
    return tensors


@pytest.mark.parametrize("blocks", [1, 4])
def test_folded_batch_norms(blocks):
    ref = convolutions(blocks)
    act = {conversions.beside_its_convolution(name): w for name, w in conversions.folded(ref).items()}
    rows, fix = why(ref, act)
    weight = rows["layer1.0.conv1.weight"]
    assert set(causes(rows).values()) == {"channel_scaled"} and not any(r["exception"] for r in rows.values())
    assert "'layer1.0.bn1'" in weight["detail"] and "tensor('layer1.0.bn1.running_var'" in weight["fix"]
    assert fix.count(" | ") == 2 and statuses(ref, act, fix)["layer1.0.conv1.weight"] == "close"


def test_folded_int8_convolutions_with_channels_last():
    ref = convolutions(6)
    for n in range(3, 6):  # Their first axis will have one index, and so one scale.
        ref[f"layer1.{n}.conv1.weight"] = normal(24, 64, 1, 1, seed=n)
        ref[f"layer1.{n}.bn1.weight"] = np.exp(2 * normal(24, seed=n))
    ref |= {f"layer1.{n}.conv1.weight": normal(24, 64, 3, 3, seed=n) for n in range(3)}
    ref |= {f"layer1.{n}.bn1.weight": np.ones(24, np.float32) for n in range(3)}
    act = conversions.channels_last(conversions.folded(ref))
    for name in [name for name in act if "conv" in name]:
        act |= conversions.int8(name, act[name])
    rows = tql.why(ref, act).rows
    assert [row["name"] for row in rows if row["cause"] == "unknown"] == []


def test_a_fold_with_the_wrong_epsilon_in_one_layer():
    ref = convolutions(4)
    wrong = ref | {"layer1.2.bn1.running_var": ref["layer1.2.bn1.running_var"] + np.float32(0.01)}
    summary = tql.why(ref, conversions.folded(wrong)).summary
    assert summary["exceptions"] == ["layer1.2.bn1.bias", "layer1.2.conv1.weight"]


def test_a_norm_folded_into_the_next_layer():
    ref = {
        f"{n}.{part}": normal(*shape, seed=n)
        for n in range(3)
        for part, shape in (("norm", [16]), ("fc", [8, 16]))
    }
    act = {name: w * ref[name[0] + ".norm"] if "fc" in name else np.ones_like(w) for name, w in ref.items()}
    rows, fix = why(ref, act)
    assert set(causes(rows).values()) == {"channel_scaled"} and not any(r["exception"] for r in rows.values())
    assert fix == "map '{n}.fc' to x / tensor('{n}.norm', snapshot='$ref')"


def test_factors_and_signs_that_nothing_supplies_have_no_fix():
    w = normal(32, 24)
    row = only_row(w, w * np.linspace(0.5, 2, 32, dtype=np.float32)[:, None])
    assert (row["cause"], row["fix"]) == ("channel_scaled", None) and "axis 0, from 0.5 to 2" in row["detail"]
    assert (
        only_row(w, w * np.float32([1, -1] * 12))["detail"]
        == "12 of the 24 indices of axis 1 have the other sign"
    )


def test_a_transposed_convolutions_kernel_is_mirrored():
    w = normal(16, 16, 4, 4)
    rows, _ = why({"up.weight": w}, {"up.kernel": w.transpose(2, 3, 0, 1)[::-1, ::-1].copy()})
    assert (rows["up.weight"]["cause"], rows["up.weight"]["residual"]) == ("flipped", 0)


@pytest.mark.parametrize(("edge", "fix"), [(0, "map 'w' to roll(x, 1, axis=1)"), (-9, None)])
def test_log_probabilities_one_position_early(edge, fix):
    ref = -np.exp(normal(4, 128))
    ref[:, 0] = 0
    act = np.full_like(ref, edge)
    act[:, :-1] = ref[:, 1:] + normal(4, 127) / 50
    row = only_row(ref, act)
    assert (row["cause"], row["fix"]) == ("shifted", fix) and "act[:, :-1] is ref[:, 1:]" in row["detail"]


@pytest.mark.parametrize(
    ("ref", "act", "fix"),
    [
        (-np.exp(normal(32)), normal(32), "map 'w' to -exp(x)"),
        (normal(32), -np.exp(normal(32)), "map 'w' to log(-x)"),
        (normal(40, 40), np.abs(normal(40, 40)), None),
        (normal(40, 40), normal(40, 40).clip(-1, 1), None),
    ],
    ids=["exp", "log", "abs", "clamp"],
)
def test_a_function_of_each_value(ref, act, fix):
    row = only_row(ref, act)
    assert (row["cause"], row["fix"]) == ("mapped", fix)


def test_a_weight_and_its_bias_get_the_same_swap_of_halves():
    ref = {"a.weight": normal(6144, 8), "a.bias": normal(6144)}
    ref = {name: w.astype(ml_dtypes.bfloat16) for name, w in ref.items()}
    _, fix = why(ref, {name.replace("a.", "b."): np.roll(w, 3072, 0) for name, w in ref.items()})
    assert fix.endswith("to concat(x[3072:6144], x[0:3072], axis=0)") and len(fix) < 160


def points(count):
    rng = np.random.default_rng(count)
    coords = np.stack(np.unravel_index(rng.choice(64**3, count, replace=False), [64] * 3), 1).astype(np.int32)
    return {"coords": coords, "feats": normal(count, 8)}, rng.permutation(count), rng.permutation(count)


@pytest.mark.parametrize("count", [500, 100_000])
def test_points_in_another_order_take_one_sort(count):
    ref, order, _ = points(count)
    act = {"coords": ref["coords"][order], "feats": ref["feats"][order] + normal(count, 8, seed=1) * 2e-7}
    rows, fix = why(ref, act)
    assert causes(rows) == dict.fromkeys(ref, "permuted_rows")
    assert fix == "sort 'coords', 'feats' by 'coords' like '$ref'"
    assert statuses(ref, act, fix) == {"coords": "equal", "feats": "close"}


def test_features_shuffled_apart_from_their_points_are_not_mended():
    ref, order, other = points(500)
    act = {"coords": ref["coords"][order], "feats": ref["feats"][other]}
    rows, fix = why(ref, act)
    assert (rows["feats"]["exception"], rows["feats"]["fix"], rows["coords"]["exception"]) == (
        True,
        None,
        False,
    )
    assert statuses(ref, act, fix)["feats"] == "differs"
    assert tql.diff(ref, act, align=True, expect="rel_l2 < 0.01").passed is False


def test_the_order_of_packed_codes_is_not_called_rotary():
    w, name = normal(64, 128), "blk.0.ffn_down.weight"
    row = why({name: w}, {name: w.reshape(64, 4, 2, 16).swapaxes(2, 3).reshape(64, 128)})[0][name]
    assert (row["cause"], row["residual"]) == ("permuted_rows", 0) and "within blocks of 32" in row["detail"]


def test_an_unknown_error_is_described():
    ref, rng = -np.exp(normal(4, 256)), np.random.default_rng(0)
    kept = np.log(rng.uniform(0.8, 1, ref.shape)).astype(np.float32)
    assert f"one sign, with a mean of {kept.mean():.2g}" in only_row(ref, ref + kept)["detail"]
    drift = normal(4, 256, seed=1) * np.linspace(0, 0.1, 256, dtype=np.float32)
    assert "grows along axis 1" in only_row(ref, ref + drift)["detail"]
    w = normal(64, 64)
    assert "half a step of 4-bit" in only_row(w, conversions.rounded_to_4_bits("w", w)["w"])["detail"]
    plain = only_row(w, w + normal(64, 64, seed=1) / 10)["detail"]
    assert "4,096 of 4,096 elements differ" in plain
    assert not any(claim in plain for claim in ("sign", "grows", "step"))


def test_bfloat16_is_not_taken_for_quantisation():
    w = normal(8, 2048)
    moved = (w + normal(8, 2048, seed=1) / 10).astype(ml_dtypes.bfloat16)
    for act in (moved, moved.astype(np.float32)):
        assert "step" not in only_row(w, act)["detail"]


def test_counts_are_true_when_one_element_is_beyond_the_tolerance():
    ref = normal(64, 128)
    act = np.nextafter(ref, np.float32(9))
    act[0, :13], act[8, 19] = ref[0, :13], ref[8, 19] + 1e-3
    assert (
        only_row(ref, act)["detail"]
        == "8,179 of 8,192 elements differ; 1 is beyond the tolerance, at [8, 19]"
    )


@pytest.mark.parametrize("noise", [0, 3e-6])
def test_seven_norms_share_one_factor(noise):
    names = ["norm", *(f"layers.{n}.{part}" for n in range(3) for part in ("norm_a", "norm_b"))]
    ref = {name: 1 + normal(64, seed=at) / 8 for at, name in enumerate(names)}
    act = {
        name: w * np.float32(0.9995) + normal(64, seed=len(name) + at) * np.float32(noise)
        for at, (name, w) in enumerate(ref.items())
    }
    rows, fix = why(ref, act)
    assert fix == "map '*' to x / 0.9995" and not any(row["exception"] for row in rows.values())


def run(length, fault=None):
    """Four layers, each recording its product before the bias, after it, and again after a dropout."""
    x, values = normal(length, 32), {}
    for n in range(4):
        product = x @ normal(32, 32, seed=n) / 6 + (normal(length, 32, seed=9) / 2 if n == fault else 0)
        dense = product + normal(32, seed=n) / 8
        x = np.tanh(x + dense)
        values[n] = {"product": product, "dense": dense, "out": x}
    return values


def traces(tmp_path, length, fault=None):
    db = tql.connect(tmp_path / f"{length}.zarr")
    with db.writer("ref") as writer:
        for n, values in run(length).items():
            for name, key in (("dense", "dense"), ("dropout", "dense"), ("output", "out")):
                writer.add(f"encoder.layer.{n}.{name}", values[key][None])
    theirs = {"product": "matmul", "dense": "add", "out": "h"}
    return db, {
        f"blk{n}/{theirs[key]}": w for n, values in run(length, fault).items() for key, w in values.items()
    }


def test_equal_tensors_share_a_partner_and_the_view_holds_for_another_length(tmp_path):
    db, act = traces(tmp_path, 12)
    result = db.query("why ref $act", act=act)
    assert result.summary["exceptions"] == [] and "12" not in result.summary["view"]
    assert {row["residual"] for row in result.rows if row["status"] == "missing"} == {0}
    db, act = traces(tmp_path, 20)
    assert db.query(f"diff ref ($act | {result.summary['view']}) allow extra expect bitwise", act=act).passed


@pytest.mark.parametrize("fault", [0, 2])
def test_an_early_fault_does_not_spoil_the_pairing_of_what_follows(tmp_path, fault):
    db, right = traces(tmp_path, 12)
    act = traces(tmp_path / "faulty", 12, fault)[1]
    views = [db.query("diff ref $act with align = true", act=own).summary["view"] for own in (right, act)]
    assert sorted(views[0].split(" | ")) == sorted(views[1].split(" | "))
    assert db.query("why ref $act", act=act).summary["exceptions"] == [f"encoder.layer.{fault}.dense"]


@pytest.mark.models
@pytest.mark.heavy
def test_int8_onnx_weights_with_their_scales_in_the_file():
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    pytest.importorskip("onnx")
    ref = download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    result = query(
        "why $ref $act", ref=ref, act=download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    )
    weights = [row for row in result.rows if row["cause"] == "quantized" and row["status"] == "missing"]
    assert len(weights) >= 36 and result.summary["exceptions"] == []
    assert max(row["residual"] for row in result.rows if row["fix"] and row["residual"]) < 0.2


def test_step_counts_are_the_exceptions_of_a_run_resumed_without_its_optimiser():
    ref = {f"model.{n}.bias": normal(size) / 50 for n, size in enumerate((32, 32, 32, 1))}
    act = {name: w + normal(w.size, seed=1) / 1000 + (w.size == 1) / 10 for name, w in ref.items()}
    steps = [f"optimizer.state.{n}.step" for n in range(4)]
    ref, act = (side | dict.fromkeys(steps, np.float32(count)) for side, count in ((ref, 31), (act, 1)))
    result = tql.why(ref, act)
    assert result.summary["exceptions"] == steps
    assert {row["detail"] for row in result.rows if row["exception"]} == {"1 where the reference has 31"}
