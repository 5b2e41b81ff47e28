"""A model folder's other parts are read, and what stays unread fails if it is damaged or has changed."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql

W = {"w": np.arange(4.0)}
NAN = {"w": np.full(4, np.nan)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def folder(name, files=()):
    """A dict is saved as safetensors, and bytes as they are."""
    for path, content in {"model.safetensors": W, "config.json": b"{}", **dict(files)}.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            save_file(content, Path(name, path))
        else:
            Path(name, path).write_bytes(content)
    return name


def failures(ref, act, clauses=""):
    """The rows that fail, which must be the same in place and once the sources are ingested and gone."""
    db = tql.connect("store.zarr")
    query = f"diff $ref $act expect bitwise {clauses} select name, status"
    in_place = db.query(query, ref=ref, act=act)
    found = {row["name"]: row["status"] for row in in_place.rows}
    for path, name in ((ref, "stored_ref"), (act, "stored_act")):
        copy = shutil.copytree(path, "copy") if Path(path).is_dir() else shutil.copy(path, "copy.file")
        db.ingest(copy, name, replace=True)
        shutil.rmtree("copy", ignore_errors=True)
        Path("copy.file").unlink(missing_ok=True)
    stored = db.query(query, ref="stored_ref", act="stored_act")
    assert (stored.rows, stored.passed) == (in_place.rows, not found)
    return found


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("2_Dense/model.safetensors", "2_Dense.w"),
        ("heads/a/value.safetensors", "heads.a.value.w"),
        ("adapter_model.safetensors", "adapter_model.w"),
        ("model_head.safetensors", "model_head.w"),
    ],
)
def test_other_weights_are_read(path, name):
    ref = folder("a", {path: W})
    assert failures(ref, folder("b", {path: NAN})) == {name: "nonfinite"}
    assert failures(ref, folder("c")) == {name: "missing"}
    assert failures("c", ref) == {name: "extra"}


@pytest.mark.parametrize(
    "path", ["model.fp16.safetensors", "checkpoint-5/model.safetensors", "onnx/model.fp16.safetensors"]
)
def test_another_form_of_the_model_may_be_left_out_but_not_changed(path):
    ref = folder("a", {path: W})
    assert failures(ref, folder("b")) == failures(ref, folder("c", {path: W})) == {}
    assert failures(ref, folder("d", {path: NAN})) == {path: "unchecked"}
    assert failures(ref, "d", f"allow value like '{path}'") == {}


@pytest.mark.parametrize(
    ("path", "fails"),
    [
        *((path, True) for path in ("labels.txt", "engine.plan", "utils.py", "assets/table.dat")),
        *((path, False) for path in ("train.log", "NOTES.txt", "card.png", "runs/events.out.tfevents.1")),
    ],
)
def test_other_bytes_fail_unless_the_file_is_for_people(path, fails):
    found = failures(folder("a", {path: b"one"}), folder("b", {path: b"two"}))
    assert found == ({path: "unchecked"} if fails else {})


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("config.json", b'{"theta": 1'),
        ("generation_config.json", b""),
        ("tokenizer.json", b'{"model": {"vocab": {"a'),
        *((path, LFS_POINTER) for path in ("tokenizer.json", "spiece.model", "pytorch_model.bin", "x.dat")),
        ("2_Dense/model.safetensors", LFS_POINTER),
        ("optimizer.pt", b"PK\x03\x04 cut short"),
        ("model.fp16.safetensors", b"\xff" * 9),
    ],
)
def test_damage_fails_on_either_side_and_cannot_be_allowed(path, content):
    sound, damaged = folder("a"), folder("b", {path: content})
    for sides in ((sound, damaged), (damaged, sound), (damaged, damaged)):
        ((name, status),) = failures(*sides, "allow value, missing, extra").items()
        assert path.startswith(name) and status == "unchecked"
    assert tql.connect().query("stats 'b' expect n_nan = 0").passed is False


def test_a_shard_index():
    shards = {f"model-0000{at}-of-00002.safetensors": {name: np.ones(2)} for at, name in ((1, "a"), (2, "b"))}
    first, second = shards

    def sharded(name, weight_map):
        index = {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}
        Path(folder(name, shards | (index if weight_map else {})), "model.safetensors").unlink()
        return name

    ref = sharded("a", {"a": first, "b": second})
    whole = folder("whole", {"model.safetensors": shards[first] | shards[second]})
    assert failures(ref, whole) == failures(whole, ref) == {}
    lost = {"model.safetensors.index.json": "unchecked"}
    assert failures(ref, sharded("b", None)) == failures(whole, "b") == lost
    assert list(failures(ref, sharded("c", {"a": second, "b": first})).values()) == ["unchecked"]


def test_parts_within_a_file():
    torch = pytest.importorskip("torch")
    for name, data in (("a", b"\0\1"), ("b", b"\0\2")):
        np.savez(f"{name}.npz", **W)
        with zipfile.ZipFile(f"{name}.npz", "a") as archive:
            archive.writestr("table", data)
        torch.save({"w": torch.ones(1), "state": data}, f"{name}.pt")
    assert failures("a.npz", "a.npz") == failures("a.pt", "a.pt") == {}
    assert failures("a.npz", "b.npz") == {"table": "unchecked"}
    assert failures("a.pt", "b.pt") == {"state": "unchecked"}


@pytest.mark.heavy
def test_a_trainer_checkpoint_is_kept_whole():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    batches = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    for name, rate in (("a", 1e-3), ("b", 1e-3), ("c", 2e-3)):
        transformers.set_seed(0)
        options = {"max_steps": 2, "save_steps": 2, "logging_steps": 1, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(name, learning_rate=rate, **options)
        transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=batches).train()
    db = tql.connect()
    assert db.ingest("a/checkpoint-2", "kept").warnings == []
    moment = torch.load("a/checkpoint-2/optimizer.pt")["state"][0]["exp_avg"]
    assert np.array_equal(db["kept"]["optimizer.state.0.exp_avg"], moment)
    random_state = torch.load("a/checkpoint-2/rng_state.pth", weights_only=False)["cpu"]
    assert np.array_equal(db["kept"]["rng_state.cpu"], random_state)
    assert db.query("diff kept 'b/checkpoint-2' expect bitwise").passed
    other = db.query("diff kept 'c/checkpoint-2' expect true")
    assert {"scheduler.base_lrs.0", "training_args.learning_rate"} <= {row["name"] for row in other.rows}
