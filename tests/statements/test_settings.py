"""Settings fail a gate by default, and provenance does not."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

import tensorql as tql

W = {"w": np.arange(4.0)}
OLD = {"transformers_version": "4.40.0"}
NEW = {"transformers_version": "5.1.0"}
GATE = "status in ('equal', 'close')"


def folder(name, **files):
    """Each keyword is the stem of a JSON file."""
    Path(name).mkdir()
    save_file(W, f"{name}/model.safetensors")
    for stem, content in files.items():
        Path(name, f"{stem}.json").write_text(json.dumps(content))
    return name


def failures(ref, act, **options):
    """The names that fail, which must be the same in place and after an ingest of either side."""
    db = tql.connect("store.zarr")
    db.ingest(ref, "stored_ref", replace=True)
    db.ingest(act, "stored_act", replace=True)
    clauses = "".join(f" {key} {value}" for key, value in options.items())
    found = []
    for sides in ((ref, act), ("stored_ref", act), (ref, "stored_act")):
        result = db.query(f"diff $ref $act expect {GATE}{clauses}", ref=sides[0], act=sides[1])
        found.append([row["name"] for row in result.rows])
        assert result.passed == (not found[-1])
    assert found[0] == found[1] == found[2]
    return found[0]


@pytest.mark.parametrize(
    ("ref", "act", "failing"),
    [
        ({"eps": 1e-5}, {"eps": float(np.float32(1e-5))}, []),
        ({"theta": 10000}, {"theta": 1e4}, []),
        ({"eps": 1e-50}, {"eps": 1e-60}, ["eps"]),
        ({"size": 2**24}, {"size": 2**24 + 1}, ["size"]),
        ({"prompt": "a few words"}, {"prompt": "other words"}, ["prompt"]),
        ({"max_time": 1, "drop_path": 0.1}, {"max_time": 2, "drop_path": 0.2}, ["max_time", "drop_path"]),
        ({"q": {"version": "gemm"}}, {"q": {"version": "gemv"}}, ["q.version"]),
        ({"window": 8}, {}, ["window"]),
        ({"window": 8} | OLD, NEW, ["window"]),
        ({"window": None}, {}, []),
        ({}, {"window": 8}, ["window"]),
        (OLD, {"head_dim": 8} | NEW, []),
        (OLD, {"quantization_config": {"bits": 4}} | NEW, ["quantization_config.bits"]),
        ({"scaling": None} | OLD, {"scaling": {"factor": 2}} | NEW, ["scaling.factor"]),
        ({"rope_theta": 1e4}, {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}, []),
        ({"rope_theta": 1e4} | OLD, {"rope_parameters": {"rope_theta": 5e5}} | NEW, ["rope_theta"]),
        (OLD, {"rope_parameters": {"rope_type": "yarn"}} | NEW, ["rope_parameters.rope_type"]),
        ({"rotary_pct": 0.25} | OLD, {"rope_parameters": {"partial_rotary_factor": 0.25}} | NEW, []),
        ({"text_config": {"eps": 1}} | OLD, {"vision_config": {"eps": 1}} | NEW, ["text_config.eps"]),
        (
            {"rope_parameters": {"theta": 1}},
            {"rope_paramters": {"theta": 1}},
            ["rope_parameters.theta", "rope_paramters.theta"],
        ),
        ({"rope_scaling": {"factor": 2}}, {"rope_parameters": {"factor": 2}}, []),
        (OLD, {"window": 8, "transformers_version": "4.40.2"}, ["window"]),
        ({"text_config": {"id2label": {"0": "LABEL_0"}}} | OLD, NEW, []),
        ({"window": 8} | OLD, {"length": 8} | NEW, ["window"]),
        ({"torch_dtype": "float32", "use_cache": True}, {"dtype": "bfloat16", "use_cache": False}, []),
        ({"_name_or_path": "a", "_commit_hash": "1f"} | OLD, {"_name_or_path": "b"} | NEW, []),
    ],
)
def test_a_config(ref, act, failing):
    sides = folder("a", config={"layers": 2} | ref), folder("b", config={"layers": 2} | act)
    assert failures(*sides) == [f"config.{name}" for name in failing]


def test_a_key_may_move_to_another_file_but_a_file_may_not_vanish():
    ref = folder("a", config={"eos": 2, "max_length": 9}, generation_config={"eos": 2})
    moved = folder("b", config={"eos": 2}, generation_config={"eos": 2, "max_length": 9})
    assert failures(ref, moved) == []
    assert failures(ref, folder("c", config={"eos": 2, "max_length": 9})) == ["generation_config.eos"]


@pytest.mark.parametrize(
    ("ref", "act", "failing"),
    [
        ({"config": {"a": 1}}, {"model_config": {"a": 1}}, "config.a"),
        (
            {"generation_config": {"top_k": 5}, "config": {}},
            {"config": {"top_k": 5}},
            "generation_config.top_k",
        ),
        ({"config": OLD}, {"config": NEW, "generation_config": {"top_k": 5}}, "generation_config.top_k"),
        ({"config": {"top_k": 5}}, {"config": {"top_k": 5}, "generation_config": {"top_k": 5}}, None),
        ({"config": {"a": 1}}, {"config": {"a": 1}, "adapter_config": {"r": 8}}, "adapter_config.r"),
        ({"config": {"a": 1}}, {"config": {"a": 1}, "quantize_config": {"bits": 4}}, "quantize_config.bits"),
        (
            {"tokenizer_config": {"a": 1}},
            {"tokenizer_config": {"a": 1, "padding_side": "left"}},
            "tokenizer_config.padding_side",
        ),
        (
            {"tokenizer_config": {"a": 1}},
            {"tokenizer_config": {"a": 1, "stride": 0, "padding_side": "right"}},
            None,
        ),
        (
            {"tokenizer_config": {"eos_token": "</s>"}},
            {"tokenizer_config": {"eos_token": "</s>"}, "special_tokens_map": {"eos_token": "<s>"}},
            "special_tokens_map.eos_token",
        ),
    ],
)
def test_a_key_counts_only_where_a_loader_would_find_it(ref, act, failing):
    assert failures(folder("a", **ref), folder("b", **act))[:1] == ([failing] if failing else [])


def test_a_renamed_weights_file_is_lost_to_its_library():
    folder("a", config=NEW), folder("b", config=NEW)
    Path("b/model.safetensors").rename("b/weights.safetensors")
    assert (failures("a", "b"), failures("b", "b")) == (["model.safetensors"], [])


def test_a_long_clause_covers_no_setting_that_is_sound():
    lost = dict.fromkeys("abcdef", 1)
    folder("a", config={"text": lost | {"act": "silu"}, "vision": lost})
    folder("b", config={"text": {"act": "silu"}})
    folder("c", config={"text": {"act": "relu"}})
    clause = str(tql.diff("a", "b", expect=GATE)).partition("add: ")[2].partition("\n")[0]
    assert "'config.vision.*'" in clause
    assert [tensorql("diff", "a", act, "--allow", clause).code for act in "bc"] == [0, 1]


def test_a_config_in_a_subfolder_and_a_set_in_any_order():
    for name, mean, targets in (("a", True, "qv"), ("b", False, "vq"), ("c", True, "vk")):
        folder(name, adapter_config={"target_modules": list(targets)})
        Path(name, "1_Pooling").mkdir()
        Path(name, "1_Pooling", "config.json").write_text(json.dumps({"mean": mean}))
    assert failures("a", "b") == ["1_Pooling.config.mean"]
    assert failures("a", "c") == ["adapter_config.target_modules.0"]


def test_only_a_source_of_the_same_kind_can_have_lost_a_setting():
    ref = folder("a", config={"theta": 1e4})
    np.savez("w.npz", **W)
    for other in ("a/model.safetensors", "w.npz", W):
        assert failures(ref, other) == failures(other, ref) == []
    assert failures(ref, folder("b")) == ["config.theta"]


def test_a_checkpoint():
    torch = pytest.importorskip("torch")
    saved = {"w": torch.ones(2), "epoch": 3, "ema": True, "args": {"act": "gelu", "output_dir": "/a"}}
    saved |= {"note": "first try", "tag": "a", "saved_at": 1.7e9, "train_time": 12.5, "torch_version": "2.1"}
    torch.save(saved, "a.pt")
    provenance = {"note": "second", "tag": "b", "saved_at": 1.8e9, "train_time": 99.0, "torch_version": "2.2"}
    for changes, failing in [
        (provenance | {"args": {"act": "gelu", "output_dir": "/b"}}, []),
        ({"epoch": 4, "ema": False}, ["epoch", "ema"]),
        ({"args": {"act": "relu", "output_dir": "/a"}}, ["args.act"]),
        ({"train_time": float("nan")}, ["train_time"]),
    ]:
        torch.save(saved | changes, "b.pt")
        assert failures("a.pt", "b.pt") == failing
    torch.save({"w": saved["w"], "epoch": 3}, "small.pt")
    assert tql.diff("small.pt", {"w": saved["w"], "epoch": 3}, expect="max_abs = 0").passed
    assert not tql.diff("small.pt", {"w": saved["w"], "epoch": 4}, expect="max_abs < 9").passed


def test_metadata_counts_if_it_holds_data():
    save_file(W, "a.safetensors", {"format": "pt", "alpha": "16", "title": "mine"})
    save_file(W, "b.safetensors", {"format": "np", "alpha": "16", "title": "yours"})
    save_file(W, "c.safetensors", {"alpha": "32"})
    save_file(W, "d.safetensors")
    assert failures("a.safetensors", "b.safetensors") == []
    assert failures("a.safetensors", "c.safetensors") == ["metadata.alpha"]
    assert failures("a.safetensors", "d.safetensors") == ["metadata.alpha"]


def test_a_gguf_file():
    gguf = pytest.importorskip("gguf")

    def write(path, name="a", base=1e4, template="{{ x }} and y", last_word="z"):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_name(name)
        writer.add_file_type(len(name))
        writer.add_rope_freq_base(base)
        writer.add_chat_template(template)
        writer.add_token_list([*map(str, range(2000)), last_word])
        writer.add_tensor("w", np.ones(4, np.float32))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
        writer.close()
        return path

    ref = write("a.gguf")
    assert failures(ref, write("b.gguf", name="other")) == []
    assert failures(ref, write("c.gguf", base=5e5)) == ["metadata.llama.rope.freq_base"]
    assert failures(ref, write("d.gguf", template="{{ x }} or y")) == ["metadata.tokenizer.chat_template"]
    assert failures(ref, write("e.gguf", last_word="y")) == ["metadata.tokenizer.ggml.tokens"]


def test_text_among_live_outputs():
    for key in ("text", "description"):
        with pytest.raises(AssertionError, match=f"{key} \\('a cat' against 'a dog'\\)"):
            tql.assert_close(W | {key: "a dog"}, W | {key: "a cat"})
    assert not tql.diff(W | {"text": "cat"}, W, expect=GATE).passed
    tql.assert_close(W | {"text": "dog"}, W | {"text": "cat"}, allow="value like 'text'")


def tokenizer(words="abc", merges=("a b",), lowercase=False):
    model = {"type": "BPE", "vocab": {word: at for at, word in enumerate(words)}, "merges": list(merges)}
    return {"normalizer": {"lowercase": lowercase}, "added_tokens": [], "model": model}


def test_a_tokenizer_is_compared_by_what_it_says():
    ref = folder("a", tokenizer=tokenizer(), tokenizer_config={"chat_template": "{{ x }}\n"})
    respelled = folder("b", tokenizer_config={"is_local": True})
    content = tokenizer(merges=[["a", "b"]])
    content["model"]["vocab"] = dict(reversed(content["model"]["vocab"].items()))
    Path("b/tokenizer.json").write_text(json.dumps(content, indent=2), "utf-8-sig", newline="\r\n")
    Path("b/chat_template.jinja").write_bytes(b"{{ x }}\r\n")
    assert failures(ref, respelled) == []
    Path("b/chat_template.jinja").write_text("{{ y }}\n")
    assert failures(ref, respelled) == ["tokenizer_config.chat_template"]
    for at, (changed, name) in enumerate(
        [
            (tokenizer(words="bac"), "vocabulary"),
            (tokenizer(merges=["b a"]), "merges"),
            (tokenizer(lowercase=True), "rules.normalizer.lowercase"),
        ]
    ):
        act = folder(f"c{at}", tokenizer=changed, tokenizer_config={"chat_template": "{{ x }}\n"})
        assert failures(ref, act) == [f"tokenizer.json/{name}"]


def test_the_printed_clause_accepts_the_difference_and_no_other():
    folder("a", config={"it's": 1, "b": 1, "c": 1})
    folder("b", config={"it's": 2, "c": 1})
    folder("c", config={"it's": 2, "c": 2})
    code, out, _ = tensorql("diff", "a", "b")
    clause = " ".join(out.split()).partition("to accept such settings, add: ")[2].partition(" worst is")[0]
    assert (code, clause) == (1, "allow value like 'config.it''s', value like 'config.b'")
    assert tensorql("-c", f"diff 'a' 'b' expect bitwise {clause}").code == 0
    assert tensorql("-c", f"diff 'a' 'c' expect bitwise {clause}").code == 1
    assert tensorql("diff", "a", "c", "--allow", "value").code == 0
    assert failures("a", "b", allow="missing, extra, shape") == ["config.it's", "config.b"]


def test_provenance_is_shown_once():
    folder("a", config=OLD), folder("b", config=NEW)
    code, out, err = tensorql("diff", "a", "b")
    assert (code, (out + err).count("transformers_version")) == (0, 1)


def test_a_gate_that_selects_tensors_judges_those_alone():
    folder("a", config={"theta": 1}), folder("b", config={"theta": 2})
    result = tql.diff("a", "b", where="ndim < 2", expect="bitwise")
    assert result.passed and "config.theta (1 against 2)" in result.warnings[0]
    assert tql.connect().query("diff 'a'['w'] 'b'['w'] expect bitwise").passed


@pytest.mark.parametrize(
    ("script", "passed"),
    [
        ("from (diff 'a' 'b') expect max_abs = 0", False),
        ("let r = diff 'a' 'b'; let s = from r; from s group by () expect max_abs = 0", False),
        ("let r = diff 'a' 'b' allow value; from r expect max_abs = 0", True),
        ("let r = diff 'a' 'b'; from r where name = 'w' expect max_abs = 0", True),
        ("let r = diff 'a' 'a'; from r expect max_abs = 0", True),
        ("diff 'a' 'b' against 'a' allow value expect error_ratio < 2", True),
        ("diff ('a', 'b') across run expect bitwise", False),
    ],
)
def test_gates_on_results_and_runs(script, passed):
    folder("a", config={"theta": 1}), folder("b", config={"theta": 2})
    assert tql.connect().execute(script)[-1].passed is passed


@pytest.mark.parametrize("step", range(3))
def test_a_nan_fails_wherever_it_is_and_cannot_be_allowed(step):
    for at in range(3):
        folder(f"sound-{at}", config={"loss": at})
        folder(f"run-{at}", config={"loss": float("nan") if at == step else at})
    db = tql.connect()
    for gate in (
        "diff '{}-{{step}}' across step allow value expect true",
        "diff '{0}-{{step}}' '{0}-{{step}}' allow value like '*' expect true",
        "diff 'sound-0/model.safetensors' '{}-{{step}}' allow extra like '*' expect true",
        "diff '{}-{{step}}' 'sound-{{step}}' allow value expect true",
        "stats '{}-{{step}}' expect absmax < 9",
    ):
        assert [db.query(gate.format(name)).passed for name in ("sound", "run")] == [True, False], gate
