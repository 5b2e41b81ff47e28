import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from support.relay import Relay
from support.seaweed import BUCKET, Seaweed, pointed_at
from support.stores import assert_holds, names_in, read_with_zarr, sample, small_chunks  # noqa: F401

import tensorql as tql
from tensorql.core.units import MIB
from tensorql.store import leases as locks

REF = {"big": np.random.default_rng(0).standard_normal((2048, 2048), np.float32), "small": np.arange(5)}
ACT = {"big": REF["big"] * np.float32(1.01), "small": np.arange(5)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        for name, tensors in (("ref", REF), ("act", ACT)):
            server.fs.pipe_file(f"{BUCKET}/{name}.safetensors", safetensors.numpy.save(tensors))
        yield server
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def relay(server):
    with closing(Relay(server.port)) as relay, pointed_at(relay.port):
        yield relay


@pytest.fixture
def url():
    return f"{BUCKET}/{os.urandom(4).hex()}"


def diff_rows(db, ref, act):
    return db.query("diff $ref $act select name, status, max_abs, rel_l2", ref=ref, act=act).rows


def test_files_and_folders_read_as_they_do_from_disk(server, url, tmp_path):
    db = tql.connect(tmp_path / "store")
    assert diff_rows(db, f"{BUCKET}/ref.safetensors", f"{BUCKET}/act.safetensors") == diff_rows(db, REF, ACT)
    for step in (1, 2):
        np.savez(tmp_path / "part.npz", w=np.full(3, step))
        server.fs.put_file(tmp_path / "part.npz", f"{url}/ckpt-{step}/in::part é.npz")
    rows = db.query("stats $series", series=url + "/ckpt-{step}/").rows
    assert [(row["step"], row["max"]) for row in rows] == [(1, 1), (2, 2)]
    db.ingest(f"{BUCKET}/ref.safetensors", "ref")
    assert_holds(db, "ref", REF)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_store_from_first_ingest_to_last_drop(server, url, codec):
    db = tql.connect(url)
    assert names_in(db) == []
    db.execute("ingest $t as x with codec=$codec", t=sample(0), codec=codec)
    with db.writer("x", replace=True, codec=codec) as writer:
        for name, values in sample(1).items():
            writer.add(name, values)
    db.execute("verify x")
    assert_holds(tql.connect(url), "x", sample(1))
    assert np.array_equal(read_with_zarr(url, "x", "weight"), sample(1)["weight"])
    assert db.query("stats x").summary["bytes_read"] == 0
    assert db.query("vacuum").rows == [{"removed": 0, "nbytes": 0, "in_use": 0}]
    db.execute("drop x")
    assert [path.rpartition("/")[2] for path in server.fs.find(url)] == ["zarr.json"] * 3


@pytest.mark.parametrize("codec", ["in place", "none", "zstd"])
def test_a_peek_of_8_values_fetches_at_most_2_mib(relay, url, codec):
    source = f"{BUCKET}/ref.safetensors"
    if codec != "in place":
        tql.connect(url).execute(
            "ingest $t as x with codec=$codec", t={"a": np.ones(9, "f4"), **REF}, codec=codec
        )
    relay.received = 0
    rows = tql.connect(url).query("peek $s 'big'[1000, :8]", s=source if codec == "in place" else "x").rows
    assert [row["value"] for row in rows] == REF["big"][1000, :8].tolist()
    assert 0 < relay.received <= 2 * MIB


def test_of_two_writers_of_one_name_exactly_one_wins(server, url):
    def write(name, value, ready):
        try:
            with tql.connect(url).writer(name) as writer:
                writer.add("t", np.array(value))
                ready.wait(60)
        except tql.TensorQLError as error:
            assert "already a snapshot" in error.message
            return False
        return True

    for name in "abcde":
        with ThreadPoolExecutor(2) as pool:
            won = list(pool.map(write, [name] * 2, range(2), [threading.Barrier(2)] * 2))
        assert sorted(won) == [False, True]
        assert_holds(tql.connect(url), name, {"t": np.array(won.index(True))})
    assert len({path.split("/")[3] for path in server.fs.find(f"{url}/snapshots")} - {"zarr.json"}) == 5


def test_a_commit_whose_reply_is_lost_still_counts(url, monkeypatch):
    from s3fs import S3FileSystem

    upload = S3FileSystem._pipe_file

    async def unacknowledged(self, path, data, **options):
        await upload(self, path, data, **options)
        if b"x".hex() + "/zarr.json" in path:
            raise OSError("connection reset")

    monkeypatch.setattr(S3FileSystem, "_pipe_file", unacknowledged)
    tql.connect(url).ingest({"t": np.ones(2)}, "x")
    assert_holds(tql.connect(url), "x", {"t": np.ones(2)})


def test_vacuum_waits_for_a_lease_to_expire(server, url, monkeypatch):
    db = tql.connect(url)
    with pytest.raises(tql.TensorQLError, match="a vacuum cleared its files"), db.writer("x") as writer:
        writer.add("t", np.ones(2))
        assert db.query("vacuum").rows[0]["in_use"] == 1
        monkeypatch.setattr(locks, "LEASE_SECONDS", -5)
        assert db.query("vacuum").rows[0]["in_use"] == 0
    assert names_in(db) == []
    assert len(server.fs.find(url)) == 3


def test_damage_and_foreign_objects(server, url):
    db = tql.connect(url)
    db.ingest(sample(0), "x")
    [chunk] = server.fs.glob(f"{url}/snapshots/*/values/float32/c.0")
    for harm in (lambda: server.fs.pipe_file(chunk, bytes(2 * MIB)), lambda: server.fs.rm_file(chunk)):
        harm()
        with pytest.raises(tql.TensorQLError, match="snapshot 'x'"):
            db.execute("verify x")
    with pytest.raises(tql.TensorQLError, match="is not a TensorQL store"):
        tql.connect(BUCKET).ingest(sample(0), "x")


def test_mistakes_are_named(monkeypatch, tmp_path):
    db = tql.connect(tmp_path / "store")
    with pytest.raises(tql.TensorQLError, match="(?s)no such file.*did you mean 'ref.safetensors'"):
        db.execute(f"list '{BUCKET}/ref.safetensor'")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(tql.TensorQLError, match="set AWS_ACCESS_KEY_ID"):
        db.execute("list 's3://other/ref.safetensors'")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testsecret")
    with pytest.raises(tql.TensorQLError, match="no such file"):
        db.execute("list 's3://other/ref.safetensors'")


def test_a_file_that_is_overwritten_mid_query_is_an_error(server, url, tmp_path):
    server.fs.pipe_file(url, safetensors.numpy.save({"t": np.zeros(9)}))
    result = tql.connect(tmp_path / "store").query("stats $url", url=url)
    server.fs.pipe_file(url, safetensors.numpy.save({"t": np.ones(9)}))
    with pytest.raises(tql.TensorQLError, match="changed while it was being read"):
        _ = result.rows
    assert tql.connect(tmp_path / "store").query("stats $url", url=url).rows[0]["max"] == 1


def test_broken_connections_are_retried(relay, tmp_path):
    db = tql.connect(tmp_path / "store")
    relay.limit, relay.on_limit = 10 * MIB, relay.cut
    assert diff_rows(db, f"{BUCKET}/ref.safetensors", f"{BUCKET}/act.safetensors") == diff_rows(db, REF, ACT)
    assert relay.limit is None


def test_a_server_that_stops_mid_query_is_an_error(relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # Spares the test botocore's pauses.
    relay.limit, relay.on_limit = 10 * MIB, relay.close
    with pytest.raises(tql.TensorQLError, match=f"cannot read '{BUCKET}/(ref|act).safetensors'"):
        diff_rows(tql.connect(tmp_path / "store"), f"{BUCKET}/ref.safetensors", f"{BUCKET}/act.safetensors")
    assert relay.limit is None


def test_a_version_of_an_object_is_that_version(server):
    server.fs.mkdir(bucket := f"versions-{os.urandom(4).hex()}")
    server.fs.call_s3("put_bucket_versioning", Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    urls = {}
    for value in (1, 5):
        np.save(stream := io.BytesIO(), np.full(2, value))
        version = server.fs.call_s3("put_object", Bucket=bucket, Key="w.npy", Body=stream.getvalue())[
            "VersionId"
        ]
        urls[f"s3://{bucket}/w.npy?versionId={version}"] = value
    db = tql.connect()
    for url, value in {f"s3://{bucket}/w.npy": 5, **urls}.items():
        assert db.query("stats $url select name, max", url=url).rows == [{"name": "w", "max": value}]


def test_a_zarr_array_overwritten_while_it_is_read(server, url, tmp_path):
    import zarr

    def upload(value):
        zarr.create_array(tmp_path / "z", data=np.full(4, value), chunks=(2,), overwrite=True)
        for file in filter(lambda path: path.is_file(), (tmp_path / "z").rglob("*")):
            server.fs.put_file(file, f"{url}/{file.relative_to(tmp_path)}")

    upload(1)
    tensor = tql.connect()[f"{url}/z"]["z"]
    assert tensor[:2].tolist() == [1, 1]
    upload(2)
    with pytest.raises(tql.TensorQLError, match="changed while it was being read"):
        tensor[2:]
