"""What is kept between reads belongs to a connection, and `close` frees it."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from support import forking
from support.stores import assert_holds, sample

import tensorql as tql
from tensorql.formats.source import open_source
from tensorql.io import clients, zips
from tensorql.store.leases import Pins
from tensorql.store.store import Store
from tensorql.store.values import StoredValues


def counting(monkeypatch, owner, name):
    """A list that grows by one with each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or real(*given))
    return calls


@pytest.fixture
def location(tmp_path):
    with tql.connect(tmp_path / "store") as db:
        db.ingest(sample(0), "x", codec="zstd")
    return str(tmp_path / "store")


@pytest.fixture
def archive(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.arange(1 << 19) // 1000)
    return tmp_path / "a.npz"


def test_a_block_is_checked_once_until_its_store_closes(location, monkeypatch):
    store, other = Store(location), Store(location)
    checks, tensor = counting(monkeypatch, StoredValues, "check"), store.open("x").tensor(0)
    tensor.read_flat(0, 4)
    other.close()
    tensor.read_flat(4, 8)
    assert len(checks) == 1
    store.close()
    assert np.array_equal(tensor.read_flat(0, 4), sample(0)["bias"][:4])
    assert len(checks) == 2


def test_a_connection_has_one_client_for_a_host_and_lets_go_of_it(tmp_path, monkeypatch):
    made, connect = [], clients._connect

    def noting(url):
        made.append(weakref.ref(client := connect(url)))
        return client

    tql.connect(url := f"memory://{tmp_path.name}/store").ingest(sample(0), "x")
    monkeypatch.setattr(clients, "_connect", noting)
    db = tql.connect(url)
    db.execute("verify x; stats x")
    assert [client() is not None for client in made] == [True]
    db.close()
    gc.collect()
    assert made[0]() is None
    assert_holds(db, "x", sample(0))


def test_close_frees_the_bookmarks_of_a_source(tmp_path, archive):
    def cursors():
        gc.collect()
        return sum(type(found) is zips._Cursor for found in gc.get_objects())

    db, before = tql.connect(tmp_path / "store"), cursors()
    tensor = db[str(archive)]["w"]
    assert np.asarray(tensor)[-1] == 524
    assert cursors() > before
    db.close()
    assert cursors() == before


def test_close_lets_another_process_delete_what_was_open(location):
    def elsewhere():
        Pins._in_process.clear()  # A fork shares this process's locks, and must not release them.
        other = tql.connect(location)
        return 10 + other.execute("drop x; vacuum" if "x" in other else "vacuum")[-1].rows[0]["in_use"]

    db = tql.connect(location)
    snapshot = db["x"]
    assert forking.finish(forking.start(elsewhere)) == 11
    db.close()
    assert forking.finish(forking.start(elsewhere)) == 10
    assert "weight" in snapshot


def test_another_connection_of_this_process_does_not_hold_up_a_drop(location):
    snapshot = tql.connect(location)["x"]
    gc.collect()
    assert tql.connect(location).query("drop x").rows[0]["nbytes"] > 0
    assert "weight" in snapshot


def test_handles_travel_without_their_caches_and_share_those_of_the_worker(location, archive, monkeypatch):
    tensors = Store(location).open("x").tensor(0), open_source(archive).tensor(0)
    expected = [tensor.read_flat(0, tensor.numel) for tensor in tensors]
    checks = counting(monkeypatch, StoredValues, "check")
    for tensor, values in zip(tensors, expected):
        assert len(message := pickle.dumps(tensor)) < 4096
        for _ in range(2):
            assert np.array_equal(pickle.loads(message).read_flat(0, 4), values[:4])
    assert len(checks) == 1
