import os
import signal
import time

import dask
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.seaweed import free_ports
from support.stores import assert_holds, assert_tidy, names_in, small_chunks  # noqa: F401

import tensorql as tql
from tensorql.core.units import MIB
from tensorql.execution.executors import cluster

pytestmark = pytest.mark.heavy

distributed = pytest.importorskip("distributed")

QUERIES = (
    "diff $ref $act select *",
    "stats $act select name, mean, std, digest, quantile(0.9)",
    "diff ($ref | map 'w1' to transpose(x)) ($act | map 'w1' to transpose(x)) group by ()",
    "worst $ref $act",
    "why $ref ($act | map 'w1' to transpose(x) | map 'w2' to 2 * x)",
)


def local_cluster(n_workers):
    return distributed.LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=50,
    )


@pytest.fixture(scope="module")
def client():
    # The scheduler tries for this long to fetch a result from a dead worker.
    patience = dask.config.set({"distributed.comm.timeouts.connect": "3s"})
    with patience, local_cluster(2) as started, distributed.Client(started, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def tensors():
    rng = np.random.default_rng(0)
    ref = {f"w{n}": rng.standard_normal((2048, 2048 + n), np.float32) for n in range(6)}
    ref["ids"] = np.arange(77)
    return ref, {name: values + (values > 2).astype(values.dtype) for name, values in ref.items()}


@pytest.fixture(scope="module")
def files(tensors, tmp_path_factory):
    paths = {side: tmp_path_factory.mktemp("in") / f"{side}.safetensors" for side in ("ref", "act")}
    for path, values in zip(paths.values(), tensors):
        save_file(values, path)
    return paths


@pytest.fixture
def db(client, tmp_path):
    client.wait_for_workers(2, timeout=60)
    db = tql.connect(tmp_path / "store", scheduler=client)
    yield db
    db.close()


@pytest.fixture
def threaded(tmp_path):
    return tql.connect(tmp_path / "store")


def executed(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def kill_a_busy_worker(db, client):
    """At the first report of progress, when the tasks have been sent. Returns the list of those killed."""
    pids, killed = client.run(os.getpid), []

    def progress(activity, done, total):
        deadline = time.monotonic() + 60
        while not killed:
            assert time.monotonic() < deadline
            busy = [worker for worker, keys in client.processing().items() if keys]
            if busy:
                os.kill(pids[busy[0]], signal.SIGKILL)
                killed.append(busy[0])

    db._state.executor.progress = progress
    return killed


@pytest.mark.parametrize("query", QUERIES)
def test_rows_equal_the_threaded_ones_to_the_bit(client, db, threaded, files, query):
    before = executed(client)
    assert repr(db.query(query, **files).rows) == repr(threaded.query(query, **files).rows)
    assert executed(client) > before


def test_a_worker_killed_during_a_scan(client, db, threaded, files):
    killed = kill_a_busy_worker(db, client)
    assert repr(db.query(QUERIES[0], **files).rows) == repr(threaded.query(QUERIES[0], **files).rows)
    assert killed


@pytest.mark.usefixtures("small_chunks")
def test_a_worker_killed_during_an_ingest(client, db, threaded, files, tensors, tmp_path):
    killed = kill_a_busy_worker(db, client)
    db.execute("ingest $act as far; verify far", **files)
    assert killed
    assert_tidy(tmp_path / "store", ["far"])
    assert_holds(threaded, "far", tensors[1])
    threaded.ingest(files["act"], "near")
    query = "diff $ref $stored select *"
    assert repr(db.query(query, stored="far", **files).rows) == repr(
        threaded.query(query, stored="near", **files).rows
    )


def test_export_runs_on_the_workers(client, db, files, tmp_path):
    before = executed(client)
    db.execute("export $ref to $out", out=tmp_path / "out.safetensors", **files)
    assert executed(client) > before
    assert tql.diff(files["ref"], tmp_path / "out.safetensors").summary["equal"] == 7


def test_values_in_memory_are_not_shipped(client, db, threaded, tensors, monkeypatch):
    sent, real = [], client.map
    monkeypatch.setattr(
        client, "map", lambda run, parcels, **k: sent.extend(parcels) or real(run, parcels, **k)
    )
    sources = dict(zip(("ref", "act"), tensors))
    assert repr(db.query(QUERIES[0], **sources).rows) == repr(threaded.query(QUERIES[0], **sources).rows)
    db.ingest(tensors[0], "x")
    assert_holds(threaded, "x", tensors[0])
    assert 0 < sum(map(len, sent)) < MIB


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs a path that differs between processes")
@pytest.mark.parametrize("hidden", ["source", "store", "stored values"])
def test_a_path_that_workers_cannot_see(client, files, tmp_path, hidden):
    os.symlink(files["ref"], tmp_path / "ref.safetensors")
    tql.connect(tmp_path / "store").ingest({"t": np.ones(3)}, "small")
    descriptor = os.open(tmp_path, os.O_RDONLY)
    private = f"/proc/self/fd/{descriptor}"
    script = {
        "source": f"stats '{private}/ref.safetensors'",
        "store": "ingest $ref as x",
        "stored values": "verify small",
    }[hidden]
    db = tql.connect(f"{private}/store", scheduler=client)
    try:
        with pytest.raises(tql.TensorQLError, match=f"(?s)the worker at tcp.*{private}.*same paths"):
            db.execute(script, **files)
        assert names_in(db) == ["small"]
    finally:
        os.close(descriptor)


def test_bad_data_gives_the_error_that_threads_give(db, tmp_path):
    db.ingest({"t": np.ones(3)}, "x")
    next((tmp_path / "store").rglob("float64/c.0")).write_bytes(bytes(24))
    with pytest.raises(tql.TensorQLError, match="^snapshot 'x' is damaged"):
        db.execute("verify x")


@pytest.mark.usefixtures("small_chunks")
def test_progress_rises_and_an_interrupt_cancels_the_rest(client, db, threaded, files):
    reports = []

    def progress(activity, done, total):
        reports.append(done / total)
        if len(reports) == 4:
            raise KeyboardInterrupt

    db._state.executor.progress, before = progress, executed(client)
    with pytest.raises(KeyboardInterrupt):
        db.ingest(files["ref"], "x")
    assert reports == sorted(set(reports))
    deadline = time.monotonic() + 30
    while any(client.processing().values()):
        assert time.monotonic() < deadline
    assert executed(client) - before < 25  # Of about 50.
    assert names_in(threaded) == []


def test_an_address_is_connected_on_first_use_and_a_given_client_stays_open(client, files, tmp_path):
    for scheduler in (client.scheduler.address, client):
        db = tql.connect(tmp_path / "store", scheduler=scheduler)
        assert db.query("stats $ref where name='ids'", **files).rows[0]["max"] == 76
        db.close()
    assert client.status == "running"


def test_clusters_that_cannot_work(files, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    monkeypatch.setattr(cluster, "WORKER_WAIT_SECONDS", 0.3)
    with local_cluster(0) as empty:
        closed = f"tcp://127.0.0.1:{free_ports(1)[0]}"
        for scheduler, message in [
            (closed, "cannot reach"),
            (empty.scheduler_address, "no workers"),
            (3, "not a int"),
        ]:
            with (
                pytest.raises(tql.TensorQLError, match=message),
                tql.connect(tmp_path / "s", scheduler=scheduler) as db,
            ):
                db.execute("stats $ref", **files)


def test_a_worker_with_another_version_is_refused(db, files, monkeypatch):
    monkeypatch.setattr(tql, "__version__", "0.0.0")
    with pytest.raises(tql.TensorQLError, match="install TensorQL 0.0.0 on every worker"):
        db.execute("stats $ref where name='ids'", **files)
