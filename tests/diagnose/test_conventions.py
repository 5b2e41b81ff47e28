"""Whole conversions: what holds for each name pattern, and the tensors that break it."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import conversions as c
from support.why import causes, query, statuses, why

import tensorql as tql
from tensorql.output.formats import render
from tensorql.shell.cli import exit_code

SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
}


def decoder(layers=4, seed=0, biases=None):
    rng = np.random.default_rng(seed)
    tensors = {"model.embed.weight": rng.standard_normal((40, 64), np.float32)}
    for n in range(layers):
        tensors[f"model.layers.{n}.norm.weight"] = 1 + rng.standard_normal(64, np.float32) / 8
        for part, shape in SHAPES.items():
            tensors[f"model.layers.{n}.{part}.weight"] = rng.standard_normal(shape, np.float32) / 50
            if biases is not None:
                tensors[f"model.layers.{n}.{part}.bias"] = biases * rng.standard_normal(shape[0], np.float32)
    return tensors


def name(layer, part):
    return f"model.layers.{layer}.{next(key for key in SHAPES if part in key)}.weight"


def swapped(tensors, *pairs):
    return tensors | {a: tensors[b] for pair in pairs for a, b in (pair, pair[::-1])}


def differing(ref, act):
    rows = query("diff $ref $act with align = true", ref=ref, act=act).rows
    return {row["name"] for row in rows if row["status"] not in ("equal", "close")}


def sound(ref, act):
    """The rows and the steps of a conversion that has no fault."""
    rows, fix = why(ref, act)
    summary = tql.why(ref, act).summary
    assert (summary["exceptions"], summary["view"]) == ([], fix)
    assert statuses(ref, act, fix) == dict.fromkeys(ref, "equal"), fix
    return rows, fix.split(" | ")


@pytest.mark.parametrize(("groups", "words"), [(1, ""), (2, " groups 2"), (32, " groups 32")])
def test_fused_weights_take_one_step_for_each_pattern(groups, words):
    ref = decoder()
    rows, steps = sound(ref, c.fused(ref, groups)[0])
    assert set(causes(rows).values()) == {"fused"}
    parts = ", ".join(f"'model.layers.{{n}}.self_attn.{part}_proj.weight'" for part in "qkv")
    qkv = (
        f"split 'model.layers.{{n}}.self_attn.qkv_proj.weight' into {parts} sizes [64, 32, 32]{words} axis 0"
    )
    assert len(steps) == 2 and qkv in steps


@pytest.mark.parametrize("biases", [0, 1])
@pytest.mark.parametrize("stacks", [False, True])
def test_fusion_composes_with_rotary_rows_transposes_stacks_and_names(biases, stacks):
    ref = decoder(3, biases=np.float32(biases))
    act = c.channels_last(c.fused(c.rotary(ref, 16), 2)[0])
    act = c.renamed(c.stacked(act) if stacks else act, "slashes", np.random.default_rng(0))
    assert len(sound(ref, act)[1]) <= 3 * 14


@pytest.mark.parametrize("stacks", [False, True])
def test_the_reference_may_be_the_fused_one(stacks):
    act = decoder(3)
    ref = c.channels_last(c.fused(c.rotary(act, 16), 2)[0])
    rows, _ = sound(c.stacked(ref) if stacks else ref, act)
    assert rows[f"model.layers.{'' if stacks else '1.'}self_attn.qkv_proj.weight"]["cause"] == "split"


def test_parts_that_change_places_in_one_layer_are_the_exceptions():
    ref, pairs = decoder(5), [(name(1, "k_proj"), name(1, "v_proj")), (name(3, "gate"), name(3, "up"))]
    act, planted = c.fused(swapped(ref, *pairs), 1)[0], {*pairs[0], *pairs[1]}
    result = tql.why(ref, act)
    assert set(result.summary["exceptions"]) == planted == {r["name"] for r in result.rows if r["exception"]}
    assert result.summary["view"] == tql.why(ref, c.fused(ref, 1)[0]).summary["view"]
    assert differing(ref, act) == planted
    assert set(statuses(ref, act, why(ref, act)[1]).values()) == {"equal"}


def test_layers_stacked_in_text_order_are_misplaced_though_they_are_the_majority():
    ref = {key: w for key, w in decoder(12).items() if "o_proj" in key or "norm" in key}
    alike = np.linspace(0, 9, 64, dtype=np.float32)  # As trained norms are, from layer to layer.
    ref = {key: w + alike if "norm" in key else w for key, w in ref.items()}
    assert set(causes(sound(ref, c.stacked(c.channels_last(ref)))[0]).values()) == {"fused"}
    act = c.stacked(c.channels_last(ref), lambda layers: sorted(layers, key=str))
    misplaced = {key for key in ref if key.split(".")[2] not in ("0", "1")}
    assert set(tql.why(ref, act).summary["exceptions"]) == misplaced == differing(ref, act)


def test_experts_stacked_inside_stacked_layers():
    w = np.random.default_rng(0).standard_normal((3, 4, 2, 24, 16), np.float32)
    ref = {f"layers.{n}.experts.{e}.{p}": w[n, e, at] for n, e, at in np.ndindex(3, 4, 2) for p in ["ab"[at]]}
    assert len(sound(ref, {"moe": w.reshape(3, 4, 48, 16).swapaxes(2, 3).copy()})[1]) == 4


def test_a_tensor_that_missed_the_conversion_is_an_exception_though_it_is_equal():
    ref = decoder()
    act = ref | {name(n, "o_proj"): ref[name(n, "o_proj")].T for n in (0, 1, 3)}
    [row] = query("why $ref $act having exception", ref=ref, act=act).rows
    assert (row["name"], row["status"], row["fix"]) == (name(2, "o_proj"), "equal", None)
    assert differing(ref, act) == {name(2, "o_proj")}


@pytest.mark.parametrize("kind", c.FAULTS)
def test_each_kind_of_fault_stands_out_of_a_conversion(kind):
    ref, rng, faulty = decoder(), np.random.default_rng(0), name(0, "q_proj")
    act = c.fused(ref | {faulty: c.FAULTS[kind](ref[faulty].copy(), rng)}, 2)[0]
    rows = tql.why(ref, c.renamed(c.channels_last(act), "words", rng)).rows
    [row] = [row for row in rows if row["exception"]]
    assert row["name"] == faulty and (row["fix"] is None or row["residual"] < 1e-6)


@pytest.mark.parametrize("scheme", [c.int8, c.float8, c.awq])
def test_quantised_layers_without_a_config(scheme):
    ref, faulty = decoder(), name(2, "up")
    act = {}
    for key, w in c.fused(ref | {faulty: ref[faulty] * 2}, 1)[0].items():
        act |= scheme(key, w) if c.is_linear(key, w) else {key: w}
    rows, _ = why(ref, act)
    assert [key for key, row in rows.items() if row["exception"]] == [faulty]
    assert rows[name(0, "o_proj")]["cause"] == "quantized" and rows[name(0, "o_proj")]["residual"] < 0.11
    assert "unknown" not in causes(rows).values()


def test_fusion_is_proven_under_4_bit_noise():
    ref = {key: w for key, w in decoder(2).items() if "mlp" in key}
    rows, _ = why(ref, {key: c.rounded_to_4_bits(key, w)[key] for key, w in c.fused(ref, 1)[0].items()})
    assert all(row["cause"] == "fused" and row["fix"] and not row["exception"] for row in rows.values())


def test_align_never_applies_a_scale_or_an_offset():
    ref = decoder()
    act = {f"module.{key}": w + 1 if "norm" in key else w for key, w in ref.items()}
    assert (
        tql.why(ref, act).summary["view"]
        == "rename 'module.*' to '*' | map 'model.layers.{n}.norm.weight' to x - 1"
    )
    result = tql.diff(ref, act, align=True, expect="max_abs = 0")
    assert (result.passed, result.summary["view"]) == (False, "rename 'module.*' to '*'")
    assert {row["name"] for row in result.rows} == {key for key in ref if "norm" in key}
    assert "| rename 'module.*' to '*'" in str(result)


@pytest.mark.parametrize("verb", ["worst", "hist", "heatmap", "why"])
def test_every_statement_on_two_snapshots_aligns(verb):
    w = decoder(1)[name(0, "k_proj")]
    result = query(f"{verb} $ref $act with align = true", ref={"w": w}, act={"kernel": w.T})
    assert result.summary["view"] == "rename 'kernel' to 'w' | map 'w' to transpose(x)"
    with pytest.raises(tql.TensorQLError, match="align needs two snapshots"):
        query("stats $ref with align = true", ref={"w": w})


def test_what_is_left_out_is_an_exception_only_if_its_kin_are_there():
    ref = decoder() | {
        "pooler.weight": np.float32([[1, 2]]),
        "pooler.bias": np.float32([3]),
        "count": np.array(7),
    }
    gone = ["model.embed.weight", name(1, "up")]
    act = {key: w for key, w in ref.items() if key.startswith("model") and key not in gone}
    assert tql.why(ref, act).summary["exceptions"] == gone


def test_a_fine_tune_has_no_exception():
    ref, noise = decoder(), decoder(seed=1)
    act = {key: w + (noise[key] - noise[key].mean()) / 30 for key, w in ref.items()}
    summary = tql.why(ref, act).summary
    assert (summary["exceptions"], summary["view"], set(summary["causes"])) == ([], None, {"unknown"})


def test_against_is_the_noise_floor():
    ref, rng = decoder(2), np.random.default_rng(1)
    good, act = (
        {k: w * (1 + rng.standard_normal(w.shape, np.float32) / 100) for k, w in ref.items()} for _ in "12"
    )
    faulty = [name(n, "up") for n in range(2)]
    act |= {key: act[key] + rng.standard_normal((128, 64), np.float32) / 500 for key in faulty}
    assert tql.why(ref, act).summary["exceptions"] == []
    result = tql.why(ref, act, against=good)
    assert [row["name"] for row in result.rows] == result.summary["exceptions"] == faulty
    assert result.summary["within_noise"] == len(ref) - 2


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_an_adapter_merged_at_twice_its_strength(dtype):
    base, update = ({k: w for k, w in decoder(2, seed).items() if "q_proj" in k} for seed in (0, 1))
    base = {key: w.astype(dtype) for key, w in base.items()}
    ref, act = ({k: (w + update[k] * by).astype(dtype) for k, w in base.items()} for by in (0.02, 0.04))
    assert set(tql.why(ref, act).summary["causes"]) == {"unknown"}
    result = query("why $ref $act with base = $base", ref=ref, act=act, base=base)
    assert [(row["cause"], row["detail"].split(";")[0][-7:]) for row in result.rows] == [
        ("scaled", "times 2")
    ] * 2
    assert query(
        f"diff $ref ($act | {result.summary['fix']}) expect rel_l2 < 0.003", ref=ref, act=act, base=base
    ).passed
    assert "is the base" in tql.why(ref, base, base=base).rows[0]["detail"]


def test_the_command_prints_one_screen_and_a_statement_that_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ref, faulty = decoder(12, biases=np.float32(1)), name(7, "o_proj")
    act = c.renamed(c.fused(ref | {faulty: ref[faulty].T.copy()}, 1)[0], "slashes", np.random.default_rng(0))
    save_file(ref, "ref.safetensors")
    save_file(act, "act.safetensors")
    assert exit_code(["why", "ref.safetensors", "act.safetensors"]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 40 and faulty in text.splitlines()[3]
    result = tql.why("ref.safetensors", "act.safetensors", base="ref.safetensors", against="ref.safetensors")
    assert result.summary["exceptions"] == [faulty] and render(result._answer, "table", 80).count("\n") < 60
    assert [r["name"] for r in query(text.partition("paste:\n")[2]).rows if r["status"] != "equal"] == [
        faulty
    ]
    assert exit_code(["diff", "ref.safetensors", "act.safetensors", "--align"]) == 1
    assert exit_code(["diff", "ref.safetensors", "act.safetensors", "--align", "--where", "layer != 7"]) == 0
