import os
import shutil

import numpy as np
import pytest
from support.stores import (  # noqa: F401
    assert_holds,
    assert_tidy,
    files_under,
    group_of,
    names_in,
    record_path,
    sample,
    small_chunks,
)

import tensorql as tql

pytestmark = pytest.mark.usefixtures("small_chunks")

QUERIES = (
    "list victim",
    "stats victim select name, min, mean, std, digest",
    "diff victim other",
    "set shortcuts = false; stats victim",
    "peek victim 'weight'[:, 100000:100004]",
    "diff (victim | map 'weight' to transpose(x)) (other | map 'weight' to transpose(x))",
    "ingest victim as copy replace; stats copy select name, digest",
)
HARMS = ("flip", "flip", "truncate", "delete", "zero", "swap", "append")


def harmed(data, harm, rng, twin):
    at = int(rng.integers(len(data)))
    match harm:
        case "flip":
            return data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :]
        case "truncate":
            return data[:at]
        case "zero":
            return data[:at] + bytes(len(data[at : at + 4096])) + data[at + 4096 :]
        case "swap":
            return twin.read_bytes()
        case "append":
            return data + rng.bytes(9)
    return None


def answers(store, script):
    return tql.connect(store, workers=1).execute(script)[-1].rows


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_seeded_corruptions_give_an_error_or_the_right_answer(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    store, tensors = tmp_path / "store", sample(0)
    script = "ingest $a as victim with codec=$codec; ingest $b as other with codec=$codec"
    tql.connect(store).execute(script, a=tensors, b=sample(1), codec=codec)
    right = {query: answers(store, query) for query in QUERIES}
    group, other = group_of(store, "victim"), group_of(store, "other")
    twins = {path: other / path.relative_to(group) for path in files_under(group)}
    twins[record_path(store, "victim")] = record_path(store, "other")
    # The files that queries read get most of the blows.
    targets = [path for path in twins if path.name != "zarr.json" or path.parent == group] * 3 + list(twins)
    noticed = 0
    for seed in range(100):
        rng = np.random.default_rng([seed, codec == "zstd"])
        path, harm = targets[rng.integers(len(targets))], HARMS[seed % len(HARMS)]
        original = path.read_bytes()
        data = harmed(original, harm, rng, twins[path])
        path.unlink() if data is None else path.write_bytes(data)
        refused = []
        for query in ("verify victim", *QUERIES):
            try:
                rows = answers(store, query)
            except tql.TensorQLError as error:
                assert "'victim'" in error.message, (path, harm, query)
                refused.append(query)
            else:
                assert query not in right or rows == right[query], (path, harm, query)
        if refused:
            assert "verify victim" in refused, (path, harm)
            noticed += 1
        else:  # The blow fell on padding, or changed nothing.
            assert_holds(tql.connect(store), "victim", tensors)
        path.write_bytes(original)
    assert noticed >= 75
    assert_holds(tql.connect(store), "other", sample(1))


@pytest.fixture
def db(tmp_path):
    db = tql.connect(tmp_path / "store")
    db.execute("ingest $a as victim; ingest $b as other", a=sample(0), b=sample(1))
    return db


def test_a_missing_chunk_is_never_read_as_zeros(db, tmp_path):
    (group_of(tmp_path / "store", "victim") / "values/float32/c.1").unlink()
    with pytest.raises(tql.TensorQLError, match="snapshot 'victim' is damaged: .*c.1' is missing"):
        np.asarray(db["victim"]["weight"])


def test_verify_sees_damage_done_since_the_last_verify(db, tmp_path):
    db.execute("verify victim")
    with open(group_of(tmp_path / "store", "victim") / "values/float32/c.0", "r+b") as chunk:
        chunk.write(b"oops")
    with pytest.raises(tql.TensorQLError, match="snapshot 'victim' is damaged: values in .* were altered"):
        db.execute("verify victim")


def test_a_record_in_another_blocks_place_is_refused(db, tmp_path):
    path = group_of(tmp_path / "store", "victim") / "blocks/c.0.0"
    n_blocks = db.query("verify victim").rows[0]["blocks"]
    np.fromfile(path, np.uint64).reshape(n_blocks, -1)[::-1].tofile(path)
    with pytest.raises(tql.TensorQLError, match="snapshot 'victim' is damaged: a record"):
        db.execute("stats victim")


@pytest.mark.parametrize("cure", ["drop victim", "ingest other as victim replace"])
def test_vacuum_deletes_nothing_while_a_name_record_is_damaged(db, tmp_path, cure):
    store = tmp_path / "store"
    group = group_of(store, "victim")
    record_path(store, "victim").write_text("{")
    assert [row["source"] for row in db.query("show snapshots").rows] == ["a Python dict", "(damaged)"]
    with pytest.raises(tql.TensorQLError, match="vacuum cannot tell .* 'victim' is damaged"):
        db.execute("vacuum")
    assert group.exists()
    db.execute(f"{cure}; vacuum")
    assert_tidy(store, names_in(db))
    assert_holds(db, "other", sample(1))


def test_a_snapshot_whose_files_are_all_gone_can_be_dropped(db, tmp_path):
    shutil.rmtree(group_of(tmp_path / "store", "victim"))
    with pytest.raises(tql.TensorQLError, match="snapshot 'victim' is damaged"):
        db.execute("list victim")
    db.execute("drop victim")
    assert names_in(db) == ["other"]


def test_a_damaged_root_is_reported_with_the_snapshot(db, tmp_path):
    (tmp_path / "store/zarr.json").write_text("")
    with pytest.raises(tql.TensorQLError, match="cannot open snapshot 'victim'.*zarr.json is damaged"):
        db.execute("list victim")
