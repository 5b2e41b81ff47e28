import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from support.stores import assert_holds, names_in, sample

import tensorql as tql
from tensorql.core.units import KIB, MIB
from tensorql.io import clients
from tensorql.io.location import locate

TENSORS = {"w": np.random.default_rng(0).standard_normal((1536, 2048), np.float32)}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.respond(with_body=False)

    def do_GET(self):
        self.respond(with_body=True)

    def respond(self, with_body):
        server, body = self.server, self.server.content
        status = server.failures.pop(0) if server.failures else 404 if "absent" in self.path else 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if status == 200 and wanted and server.honours_ranges:
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            server.ranges.append((int(wanted[1]), len(body)))
        body = body if status < 300 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", server.etag)
        self.end_headers()
        self.wfile.write(body if with_body else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(clients, "_PAUSES", (0.01,) * 3)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.etag = safetensors.numpy.save(TENSORS), "1"
        server.ranges, server.failures, server.honours_ranges = [], [], True
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/model.safetensors"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_file_over_http_equals_its_source(server):
    assert [row["status"] for row in tql.diff(server.url, TENSORS).rows] == ["equal"]
    assert sum(length for _, length in server.ranges) < len(server.content) + 64 * KIB


def test_near_reads_share_a_request_and_long_ones_are_split(server):
    blob = locate(server.url).blob()
    reads = [(5000, 10), (100, 50), (120, 50), (2 * MIB, 9 * MIB), (MIB, 0)]
    buffers = [memoryview(bytearray(length)) for _, length in reads]
    blob.read_many([offset for offset, _ in reads], buffers)
    assert [bytes(b) for b in buffers] == [server.content[at : at + length] for at, length in reads]
    assert sorted(server.ranges) == [(100, 4910), (2 * MIB, 4 * MIB), (6 * MIB, 4 * MIB), (10 * MIB, MIB)]


def test_passing_failures_are_retried_and_lasting_ones_reported(server):
    blob = locate(server.url).blob()
    server.failures = [503, 500]
    assert blob.read(3, 9) == server.content[3:12]
    server.failures = [503] * 99
    with pytest.raises(tql.TensorQLError, match="cannot read 'http://.*': 503"):
        tql.diff(server.url, TENSORS)


def test_a_change_is_noticed(server):
    blob = locate(server.url).blob()
    server.etag = "2"
    assert locate(server.url).blob().identity != blob.identity
    with pytest.raises(tql.TensorQLError, match="changed while it was being read"):
        blob.read(0, 8)


def test_a_server_that_ignores_ranges_is_an_error(server):
    server.honours_ranges = False
    with pytest.raises(tql.TensorQLError, match="range requests"):
        _ = tql.diff(server.url, TENSORS).rows


def test_a_missing_file(server):
    with pytest.raises(tql.TensorQLError, match="no such file"):
        tql.diff(server.url.replace("model", "absent"), TENSORS)


def test_a_signed_url_is_not_kept_in_the_store(server, tmp_path):
    db = tql.connect(tmp_path / "store")
    db.ingest(server.url + "?signature=secret", "x")
    assert db.query("show snapshots").rows[0]["source"] == server.url


@pytest.mark.parametrize(
    ("url", "message"),
    [("nope://a/b", "Protocol not known"), ("s3://", "not the URL"), ("zip://a::memory://b", "not the URL")],
)
def test_bad_urls(url, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.diff(url, TENSORS)


def test_a_store_on_another_file_system(tmp_path):
    db = tql.connect(f"memory://{tmp_path.name}/store")
    db.execute("ingest $a as x; ingest $b as x replace with codec='zstd'; verify x", a=sample(0), b=sample(1))
    assert_holds(db, "x", sample(1))
    db.execute("drop x; vacuum")
    assert names_in(db) == []


@pytest.mark.models
def test_a_hugging_face_model_is_read_by_range(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    local = hub.hf_hub_download(model, "model.safetensors")
    result = tql.diff(f"hf://{model}", local, where="name like 'encoder.layer.3.attention.*'")
    assert [row["status"] for row in result.rows] == ["equal"] * 10


@pytest.mark.parametrize("relative", ["../x", "%2e%2e/x", "a/%2E%2E%2F..%2Fx", "/x", "http://127.0.0.1/x"])
def test_an_index_cannot_lead_out_of_its_folder(relative):
    with pytest.raises(tql.TensorQLError, match="leaves the folder"):
        locate("http://127.0.0.1/model").child(relative)
