"""Pairing tensors across names, and joining their fixes into patterns."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.why import causes, query, statuses, why

import tensorql as tql
from tensorql.execution.executors.executor import run_task


def model(layers=3, seed=0):
    rng = np.random.default_rng(seed)
    tensors = {"embed.weight": rng.standard_normal((40, 16), np.float32)}
    for n in range(layers):
        tensors |= {f"layers.{n}.{part}.weight": rng.standard_normal((16, 16), np.float32) for part in "qkv"}
        tensors |= {f"layers.{n}.{part}.bias": np.zeros(16, np.float32) for part in "qkv"}
    return tensors


def renamed(tensors, change):
    return {change(name): array for name, array in tensors.items()}


def fixed(ref, act):
    rows, fix = why(ref, act)
    assert statuses(ref, act, fix) == dict.fromkeys(ref, "equal"), fix
    return rows, fix.split(" | ")


def test_rules_from_weights_also_pair_the_identical_biases():
    ref = model()
    act = renamed(ref, lambda name: name.replace("layers", "blk").replace(".q", ".a").replace(".k", ".b"))
    assert fixed(ref, act)[1] == [
        "rename 'blk.{n}.b.*' to 'layers.{n}.k.*'",
        "rename 'blk.{n}.a.*' to 'layers.{n}.q.*'",
        "rename 'blk.*' to 'layers.*'",
    ]


def test_a_rule_never_touches_a_tensor_that_is_right():
    ref = renamed(model(), lambda name: f"model.{name}") | {"head.weight": np.float32([1, 2])}
    act = renamed(ref, lambda name: name.removeprefix("model."))
    assert fixed(ref, act)[1] == [
        "rename 'layers.*' to 'model.layers.*'",
        "rename 'embed.weight' to 'model.embed.weight'",
    ]


def test_a_pattern_is_not_used_if_one_layer_is_right():
    ref = model()
    act = ref | {name: ref[name].T for name in ("layers.0.q.weight", "layers.2.q.weight")}
    assert fixed(ref, act)[1] == [f"map 'layers.{n}.q.weight' to transpose(x)" for n in (0, 2)]


def test_swapped_names():
    ref = model()
    swap = {"k.weight": "v.weight", "v.weight": "k.weight"}
    rows, steps = fixed(ref, renamed(ref, lambda name: name[:-8] + swap.get(name[-8:], name[-8:])))
    assert set(causes(rows).values()) == {"renamed"} and len(rows) == 6 and len(steps) == 3


def test_layers_counted_from_one():
    ref = {name: array for name, array in model().items() if name.endswith("q.weight")}
    fixed(ref, {f"layers.{n + 1}.q.weight": array for n, array in enumerate(ref.values())})


def test_one_value_under_two_names_is_not_a_swap():
    w = model()["embed.weight"]
    noisy = w + model(seed=1)["embed.weight"] / 200
    noisy *= np.linalg.norm(w) / np.linalg.norm(noisy)
    rows, fix = why({"proj": w, "dropout": w}, {"proj": noisy, "dropout": noisy})
    assert (set(causes(rows).values()), fix) == ({"unknown"}, None)


def test_a_tensor_overwritten_by_another_is_not_a_rename():
    ref = model()
    rows, fix = why(ref, ref | {"layers.0.k.weight": ref["layers.0.v.weight"]})
    assert (causes(rows), fix) == ({"layers.0.k.weight": "unknown"}, None)


def test_a_confirmed_rule_pairs_a_tensor_that_also_differs():
    ref = model()
    act = renamed(ref | {"embed.weight": model(seed=1)["embed.weight"]}, lambda name: f"module.{name}")
    rows, fix = why(ref, act)
    assert fix == "rename 'module.*' to '*'"
    assert rows["embed.weight"]["residual"] > 1 and "values differ too" in rows["embed.weight"]["detail"]


def test_unrelated_models_get_no_fix():
    ref = {name: array for name, array in model().items() if "weight" in name}
    act = {f"var{at}": array for at, array in enumerate(model(seed=1).values())}
    rows, fix = why(ref, act)
    assert set(causes(rows).values()) == {"unknown"} and fix is None


def test_equal_constants_are_neither_tied_nor_renamed():
    zeros = np.zeros(16, np.float32)
    rows, fix = why({"a.bias": zeros, "b.bias": zeros}, {"a.bias": zeros, "moment": zeros})
    assert (causes(rows), fix) == ({"b.bias": "unknown", "moment": "unknown"}, None)


def test_a_tie_follows_its_twins_fix():
    embed = model()["embed.weight"]
    rows, steps = fixed({"embed": embed, "head": embed.T}, {"token_embd": np.pad(embed, ((0, 8), (0, 0)))})
    assert causes(rows) == {"embed": "renamed", "head": "tied", "token_embd": "renamed"}
    assert steps[-1] == "derive 'head' from transpose(tensor('embed'))"


def test_a_copy_that_only_the_actual_stores():
    embed = model()["embed.weight"]
    rows, steps = fixed({"embed": embed}, {"embed": embed, "head": embed})
    assert (causes(rows), steps) == ({"head": "tied"}, ["skip 'head'"])


@pytest.mark.parametrize("name", ["it's", "a*b", "{n}.w", "a | b", "x", "~a", "a\nb", "dense/kernel:0"])
def test_any_name_survives_the_paste(name):
    first, second = model()["layers.0.q.weight"], model()["layers.0.k.weight"]
    fixed({name: first, f"{name}2": second, f"{name}3": first}, {f"{name}!": first.T, f"{name}2": second * 2})


def test_many_anonymous_tensors_under_rounding():
    rng = np.random.default_rng(0)
    ref = {f"layers.{n}.w": rng.standard_normal((24, 24), np.float32) for n in range(150)}
    act = {f"var_{n}": w.T.astype(ml_dtypes.bfloat16) for n, w in zip(rng.permutation(150), ref.values())}
    assert statuses(ref, act, why(ref, act)[1]) == dict.fromkeys(ref, "close")


def test_where_and_allow_choose_rows_but_not_partners():
    ref = model()
    act = {f"var{at}": array for at, array in enumerate(ref.values())}
    rows, fix = why(ref, act, "where name = 'layers.0.q.weight'")
    assert (list(rows), fix) == (["layers.0.q.weight"], "rename 'var1' to 'layers.0.q.weight'")
    assert {row["status"] for row in why(ref, act, "allow extra")[0].values()} == {"missing"}


def test_having_and_limit_leave_the_joined_fix_whole():
    ref = model(1)
    act = ref | {"embed.weight": ref["embed.weight"].T, "layers.0.q.weight": ref["layers.0.q.weight"] * 2}
    result = query("why $ref $act having cause = 'scaled' select name, residual limit 1", ref=ref, act=act)
    assert result.rows == [{"name": "layers.0.q.weight", "residual": 0}]
    assert result.summary["causes"] == {"transposed": 1, "scaled": 1}
    assert set(statuses(ref, act, result.summary["fix"]).values()) == {"equal"}


def test_a_fix_must_suit_every_step(tmp_path):
    w = model()["layers.0.q.weight"]
    for step in (0, 1):
        save_file({"a": w + step, "b": w}, tmp_path / f"ref{step}.safetensors")
        save_file({"c": (w + step) * 2, "b": w.T.copy() if step else w}, tmp_path / f"act{step}.safetensors")
    ref, act = (str(tmp_path / f"{side}{{step}}.safetensors") for side in ("ref", "act"))
    result = query("why $ref $act where name != 'c'", ref=ref, act=act)
    found = [(row["name"], row["step"], row["cause"]) for row in result.rows]
    assert found == [("a", 0, "renamed"), ("a", 1, "renamed"), ("b", 1, "transposed")]
    assert result.summary["fix"] == "rename 'c' to 'a' | map 'a' to x / 2"
    assert "leaves out 'b'" in result.warnings[0]


def test_nothing_to_explain_and_nothing_to_read():
    assert why(model(), model()) == ({}, None)
    rows, _ = why(
        {"text": np.array(["a"]), "gone": np.zeros(0)}, {"text": np.array(["a"]), "new": np.array(["b"])}
    )
    assert causes(rows) == dict.fromkeys(["gone", "text", "new"], "unknown")


def test_ingested_snapshots_give_the_same_answer(tmp_path):
    ref = model()
    act = renamed({name: array.T for name, array in ref.items()}, lambda name: f"module.{name}")
    db = tql.connect(tmp_path / "store.zarr")
    db.ingest(ref, "ref")
    db.ingest(act, "act")
    result = db.query("why ref act")
    assert result.rows == query("why $ref $act", ref=ref, act=act).rows
    assert result.summary["fix"] == "rename 'module.*' to '*' | map '*.weight' to transpose(x)"


@pytest.mark.models
def test_an_onnx_export_is_paired_unaided():
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    pytest.importorskip("onnx")
    ref = download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    act = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = query("why $ref $act", ref=ref, act=act)
    paired = [row for row in result.rows if (row["status"], row["cause"]) == ("missing", "renamed")]
    assert len(paired) == 36 and all("transpose(x)" in row["fix"] for row in paired)
    after = statuses(ref, act, result.summary["fix"])
    others = {name: status for name, status in after.items() if status != "equal"}
    assert len(after) == 104 and others == {"pooler.dense.bias": "missing", "pooler.dense.weight": "missing"}


def test_the_tasks_and_their_results_pickle_as_a_cluster_needs(monkeypatch):
    def run_elsewhere(task, kernel, cancelled):
        return pickle.loads(pickle.dumps(run_task(pickle.loads(pickle.dumps(task)), kernel)))

    monkeypatch.setattr("tensorql.execution.executors.executor.run_task", run_elsewhere)
    ref = model(1)
    changes = {"embed.weight": ref["embed.weight"][::-1], "layers.0.q.weight": np.ones((16, 16), np.float32)}
    assert causes(why(ref, ref | changes)[0]) == {
        "embed.weight": "permuted_rows",
        "layers.0.q.weight": "constant",
    }
