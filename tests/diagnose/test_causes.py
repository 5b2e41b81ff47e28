"""Each cause on seeded values, alone and combined, and the inputs on which none may be named."""

import ml_dtypes
import numpy as np
import pytest
from support.faults import FAULTS, ROUNDINGS, decoys, plant, score, stored
from support.views import ar
from support.why import causes, query, statuses, why

import tensorql as tql
from tensorql.answer.causes import CAUSES

BFLOAT16 = ml_dtypes.bfloat16


def weights(*shape, seed=0):
    return 0.05 * np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def changed(array, key, value):
    array = array.copy()
    array[key] = value
    return array


def only_row(ref, act, clauses=""):
    rows, _ = why({"w": ref}, {"w": act}, clauses)
    return rows["w"]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_named_and_fixed(kind, rounding):
    rng = np.random.default_rng([list(FAULTS).index(kind), ROUNDINGS.index(rounding)])
    shapes = [(192,), (96, 48), (192, 192), (48, 576)]
    for _ in range(2):
        case = plant(kind, rounding, lambda: weights(*shapes[rng.integers(4)], seed=rng.integers(99)), rng)
        cause, fix_works, row = score(case)
        assert (cause, fix_works) == (case.cause, True), row


@pytest.mark.parametrize("shape", [(3,), (4,), (2, 3), (16,), (4, 4), (576,), (5000,), (300, 2), (96, 96)])
def test_noise_and_chance_have_no_cause(shape):
    rng = np.random.default_rng(shape)
    for base in (weights(*shape), 1 + weights(*shape)):
        for ref, act in decoys(base, rng):
            for row in query("why $ref $act", ref=ref, act=act).rows:
                # Among a handful of values, chance alone leaves some in place or close by.
                allowed = ("unknown", "localized") if base.size <= 16 else ("unknown",)
                if row["cause"] == "rounded":  # The noise was too small to survive the rounding.
                    assert np.array_equal(act["w"], stored(ref["w"], ROUNDINGS[2]))
                    continue
                assert row["cause"] in allowed and row["fix"] is None, row


W = weights(96, 64)
HEADS = np.arange(96).reshape(3, 2, 16).swapaxes(1, 2).reshape(-1)
FUSED = np.arange(96).reshape(3, 4, 8).swapaxes(0, 1).reshape(-1)


@pytest.mark.parametrize(
    ("act", "cause", "expression"),
    [
        (W * 8, "scaled", "x / 8"),
        (W / 255, "scaled", "x * 255"),
        (-W, "scaled", "-x"),
        (W * 2 + 0.5, "scaled", "(x - 0.5) / 2"),
        (W - 0.25, "offset", "x + 0.25"),
        (W[None], "reshaped", "squeeze(x)"),
        (W[::-1], "permuted_rows", "x[::-1]"),
        (np.roll(W, 32, 1), "permuted_rows", "concat(x[:, 32:64], x[:, 0:32], axis=1)"),
        (W[FUSED], "permuted_rows", "reshape(permute(reshape(x, [4, 3, 8, 64]), [1, 0, 2, 3]), [96, 64])"),
        (np.pad(W, ((1, 1), (0, 4))), "padded", "x[1:97, :64]"),
        (W[HEADS].T, "transposed", "deinterleave(transpose(x), heads=3)"),
        (W[::-1].T, "transposed", "transpose(x)[::-1]"),
        (np.pad(W, ((0, 4), (0, 0))).T, "transposed", "transpose(x)[:96]"),
        (stored(W, ROUNDINGS[2]), "rounded", "cast(x, 'bfloat16')"),
        (W.astype(np.float16).astype(np.float32).T, "transposed", "cast(transpose(x), 'float16')"),
        ((W * 3).astype(BFLOAT16), "scaled", "cast(x / 3, 'bfloat16')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fixes_are_written_as_a_person_would(act, cause, expression):
    row = only_row(W, act)
    assert (row["cause"], row["fix"]) == (cause, f"map 'w' to {expression}")
    assert statuses({"w": W}, {"w": act}, row["fix"])["w"] in ("equal", "close")


@pytest.mark.parametrize(
    ("ref", "act", "cause", "detail"),
    [
        (W, changed(W, (5, 7), 1), "localized", "only the element at [5, 7]"),
        (W, changed(W, 5, 0), "localized", "64 of 6,144 elements, all at index 5 of axis 0"),
        (W, changed(W, np.s_[:, 16:32], 0), "localized", "all at 16:32 of axis 1"),
        (W, changed(W, np.s_[[3, 90]], 0), "localized", "indices [3, 90] of axis 0"),
        (W, changed(W, 5, np.nan), "localized", "are NaN or inf, all at index 5"),
        (W, stored(changed(W, 5, 0), ROUNDINGS[1]), "localized", "index 5 of axis 0"),
        (W, stored(changed(W, (5, 7), 1), ROUNDINGS[2]), "localized", "[5, 7]"),
        (W, changed(W + weights(96, 64, seed=1) / 200, 5, 0), "localized", "index 5 of axis 0"),
        (changed(W, 0, 1e6), changed(W, 0, 2e6), "localized", "index 0 of axis 0"),
        (np.float32([0, 0, 0, 5]), np.float32([0, 0, 0, 7]), "localized", "[3]"),
        (W, np.zeros_like(W), "constant", "is 0"),
        (W * 1e-7, np.zeros_like(W), "constant", "is 0"),
        (W, W * np.nan, "constant", "is nan"),
        (W * 1e6, np.clip(W * 1e6, -65504, 65504).astype(np.float16), "overflow", "largest float16"),
        (W * 1e4, (W * 1e4).astype(ml_dtypes.float8_e4m3fn), "overflow", "448, the largest float8_e4m3fn"),
        (ar(300, dtype=np.int32), ar(300, dtype=np.uint8), "overflow", "44 values beyond 255"),
        (W, W.astype(ml_dtypes.float8_e4m3fn), "rounded", "rounded to float8_e4m3fn"),
        (np.pad(W, ((0, 4), (0, 0))), W, "padded", "map the reference to x[:96]"),
        (np.float32(2), np.float32(4), "unknown", "4 where the reference has 2"),
        (W, W[:50, :9].T, "unknown", "shape [9, 50], not [96, 64]"),
        (W, W[:0], "unknown", "shape [0, 64]"),
        (
            W,
            changed(W, np.s_[48:], W[48:] * 2) + weights(96, 64, seed=1),
            "unknown",
            "6,144 of 6,144 elements differ",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_causes_that_no_view_of_the_actual_undoes(ref, act, cause, detail):
    row = only_row(ref, act)
    assert (row["cause"], row["fix"], row["residual"]) == (cause, None, None), row
    assert detail in row["detail"]


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float64", "complex64", ml_dtypes.float8_e5m2])
def test_any_type_can_be_transposed(dtype):
    array = (W * 100).astype(dtype)
    assert only_row(array, array.T)["fix"] == "map 'w' to transpose(x)"


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_extreme_magnitudes(size):
    array = W.astype(float) * size
    assert only_row(array, array.T)["fix"] == "map 'w' to transpose(x)"
    assert only_row(array, array * 2)["fix"] == "map 'w' to x / 2"


@pytest.mark.parametrize("size", [4, 8, 16, 100])
def test_a_round_constant_stays_round_whatever_the_rounding(size):
    ref = {str(seed): 20 * weights(size, seed=seed) for seed in range(40)}
    for change, expression in ((lambda w: w + 1, "x - 1"), (lambda w: w * 3, "x / 3")):
        act = {name: change(array) for name, array in ref.items()}
        assert query("why $ref $act", ref=ref, act=act).summary["fix"] == f"map '{{n}}' to {expression}"


def test_real_values_beside_complex_ones():
    assert only_row(W, W.T.astype(np.complex64))["cause"] == "transposed"
    assert only_row(W * (1 + 1j), W)["cause"] == "unknown"


def test_faint_noise_on_a_narrow_reference_is_not_rounding():
    ref = stored(1 + W, ROUNDINGS[2])
    assert only_row(ref, ref + weights(96, 64, seed=1) / 500)["cause"] == "unknown"


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_shuffled_vector(rounding):
    ref = weights(384)
    row = only_row(ref, stored(np.random.default_rng(0).permutation(ref), rounding))
    assert row["cause"] == "permuted_rows" and row["residual"] < 0.002


def test_integers_stay_whole():
    assert only_row(np.arange(512), np.arange(512) + 2)["fix"] == "map 'w' to x - 2"


def test_a_transposed_mask_of_infinities():
    mask = np.triu(np.full((96, 96), -np.inf, np.float32), 1)
    row = only_row(mask, mask.T)
    assert (row["status"], row["cause"], row["residual"]) == ("nonfinite", "transposed", 0)


def test_duplicate_rows_do_not_hide_a_permutation():
    ref = changed(weights(3000, 24), np.s_[::3], 0)
    row = only_row(ref, ref[np.random.default_rng(0).permutation(3000)].astype(BFLOAT16))
    assert row["cause"] == "permuted_rows" and row["residual"] < 0.002


def test_a_repair_that_fits_the_sample_alone_is_not_offered():
    ref = weights(512, 512)
    act = ref * 2
    act[:40] = ref[:40] * 3
    act[0, 0] = ref[0, 0]
    assert only_row(ref, changed(act, (300, 300), 100))["fix"] is None


def test_a_rearrangement_under_quantisation_noise_states_what_remains():
    row = only_row(W, (np.round(W[HEADS] * 100) / 100))
    assert row["cause"] == "rotary" and 0.04 < row["residual"] < 0.07
    assert "unexplained difference remains" in row["detail"]


def test_several_causes_that_fit_are_all_mentioned():
    row = only_row(ar(1, 5), ar(5, 1))
    assert row["cause"] == "transposed" and "reshaped fits as well" in row["detail"]


def test_tolerances_and_shape_rules_apply():
    assert why({"w": W}, {"w": W * 1.01}, "with rtol=0.02") == ({}, None)
    assert only_row(W, W.astype(BFLOAT16), "with atol=0")["cause"] == "rounded"
    assert only_row(W, W[None] * 2, "with shapes='squeeze'")["cause"] == "scaled"


def test_what_follows_different_inputs_is_inherited(tmp_path):
    db = tql.connect(tmp_path / "store.zarr")
    for name, ids in (("ref", [1, 2, 3, 4]), ("act", [1, 2, 9, 4])):
        with db.writer(name) as writer:
            writer.add("input:ids", np.array(ids))
            writer.add("embed", W[ids])
    assert causes({row["name"]: row for row in db.query("why ref act").rows}) == {
        "input:ids": "inputs_differ",
        "embed": "inherited",
    }


def test_a_tensor_kept_in_another_order_passes_on_no_error(tmp_path):
    db = tql.connect(tmp_path / "store.zarr")
    for name, tensors in (("ref", (W, W)), ("act", (W.T, W + weights(96, 64, seed=1) / 10))):
        with db.writer(name) as writer:
            writer.add("first", tensors[0])
            writer.add("second", tensors[1])
    assert [row["cause"] for row in db.query("why ref act").rows] == ["transposed", "unknown"]


def test_the_registry_has_every_documented_cause():
    named = "renamed tied transposed permuted_axes layout rotary permuted_rows scaled offset padded rounded"
    assert {*named.split(), "constant", "overflow", "localized", "inputs_differ", "inherited"} < CAUSES.keys()
