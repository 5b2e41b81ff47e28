"""Sources on a model hub, behind signed addresses, and on FTP and SFTP. Every server is on this machine."""

import io
import json
import os
import pickle
import re
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from support.formats import assert_reads_as, read_all

import tensorql as tql
from tensorql.core.resources import Resources
from tensorql.io import clients, remote


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        status, body, headers = self.server.answer(unquote(path), query)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 200 and (wanted := re.findall(r"\d+", self.headers.get("Range", ""))):
            status, body = 206, body[int(wanted[0]) : int(wanted[1]) + 1]
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def model(value, n_shards=2):
    arrays = {f"t{at}": np.full(2, value, "float32") for at in range(n_shards)}
    files = {f"{name}.safetensors": safetensors.numpy.save({name: arrays[name]}) for name in arrays}
    index = {"weight_map": {name: f"{name}.safetensors" for name in arrays}}
    return arrays, {**files, "model.safetensors.index.json": json.dumps(index).encode()}


class Hub:
    """The endpoints of Hugging Face that its file system uses. The last commit is the branch's."""

    def __init__(self):
        self.commits, self.calls, self.refusals, self.on_read = [], Counter(), [], lambda: None

    def answer(self, path, query):
        match = re.fullmatch(r"(?:/api/models)?/org/m(?:/(resolve|tree|revision)/(\w+)/?(.*))?", path)
        if match is None:
            return 404, {"error": "no such endpoint"}, {}
        number = len(self.commits) - 1 if match[2] in (None, "main") else int(match[2], 16)
        files = self.commits[number]
        self.calls[match[1] or "revision"] += 1
        if match[1] == "resolve":
            self.on_read()
            return 200, files[match[3]], {}
        if self.refusals:
            return 429, {"error": "too many requests"}, self.refusals.pop()
        if match[1] == "tree":
            return (
                200,
                [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files],
                {},
            )
        return 200, {"id": "org/m", "sha": f"{number:040x}"}, {}


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    import fsspec.config

    with serving((hub := Hub()).answer) as url:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": url, "token": False})
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)

        def resolve_only_the_server(host, port, *arguments, resolve=socket.getaddrinfo, **options):
            if f"http://{host}:{port}" != url:
                pytest.fail(f"a request for {host}:{port} would have left the test's server")
            return resolve(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_server)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub
    pickle.loads(pickle.dumps(Resources())).close()  # Pickled handles share one client for the process.


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(
        clients, "time", SimpleNamespace(**vars(clients.time) | {"sleep": (waits := []).append})
    )
    return waits


def test_a_push_is_seen_by_the_next_statement(hub):
    db = tql.connect()
    for n_shards in (1, 2):
        arrays, files = model(n_shards, n_shards)
        hub.commits.append(files)
        assert db.query("diff 'hf://org/m' $arrays expect bitwise", arrays=arrays).passed
    assert list(read_all("hf://org/m/t1.safetensors")) == ["t1"]


def test_a_push_during_the_opening_does_not_mix_commits(hub):
    hub.commits.append(model(1)[1])
    hub.on_read = lambda: hub.commits.append(model(2)[1])
    assert_reads_as("hf://org/m", model(1)[0])


def test_the_calls_of_the_api_do_not_grow_with_the_shards(hub):
    hub.commits.append(model(1, 20)[1])
    assert len(tql.connect().query("stats 'hf://org/m'").rows) == 20
    assert hub.calls["tree"] == 1
    assert hub.calls["revision"] <= 3


@pytest.mark.parametrize(
    ("headers", "wait"), [({"RateLimit": '"api";r=0;t=80'}, 81), ({"Retry-After": "7"}, 7)]
)
def test_a_rate_limit_is_waited_out(hub, waits, headers, wait):
    hub.commits.append(model(1)[1])
    hub.refusals = [headers]
    assert_reads_as("hf://org/m", model(1)[0])
    assert waits == [wait]


def test_a_wait_of_hours_is_an_error(hub, waits):
    hub.commits.append(model(1)[1])
    hub.refusals = [{"Retry-After": "36000"}]
    with pytest.raises(tql.TensorQLError, match="429"):
        read_all("hf://org/m")
    assert waits == []


@pytest.mark.parametrize(
    "query", ["key=ci%40a.b.com%2F1&sig=SECRET", "sig=a/SECRET/", "sig=SECRET&name=x.npy"]
)
def test_a_signature_is_no_part_of_a_name_and_covers_the_shards(query):
    pytest.importorskip("aiohttp")
    arrays, files = model(1)
    np.save(stream := io.BytesIO(), np.ones(3))
    files["my w.npy"] = stream.getvalue()
    with serving(lambda path, query: (200 if "SECRET" in query else 403, files[path[1:]], {})) as url:
        assert_reads_as(f"{url}/my%20w.npy?{query}", {"my w": np.ones(3)})
        assert_reads_as(f"{url}/model.safetensors.index.json?{query}", arrays)


def assert_a_folder_reads(url, folder, monkeypatch):
    """In many requests at once."""
    monkeypatch.setattr(remote, "_LONGEST_REQUEST", 200_000)
    arrays = {name: np.random.default_rng(0).random(200_000) for name in "ab"}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    assert tql.diff(url, arrays, expect="bitwise").passed
    with pytest.raises(tql.TensorQLError, match="no such file") as caught:
        read_all(f"{url}/absent.npy")
    assert "dummy" not in str(caught.value)


@pytest.mark.heavy
def test_ftp(tmp_path, monkeypatch):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, servers

    (folder := tmp_path / "data").mkdir()
    (authorizer := authorizers.DummyAuthorizer()).add_user("me", "dummy", str(tmp_path))
    server = servers.FTPServer(
        ("127.0.0.1", 0), type("Handler", (handlers.FTPHandler,), {"authorizer": authorizer})
    )
    stopped = threading.Event()

    def serve():
        while not stopped.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    threading.Thread(target=serve).start()
    try:
        assert_a_folder_reads(f"ftp://me:dummy@127.0.0.1:{server.address[1]}/data", folder, monkeypatch)
    finally:
        stopped.set()


@pytest.mark.heavy
def test_sftp(tmp_path, monkeypatch):
    paramiko = pytest.importorskip("paramiko")
    monkeypatch.setenv("HOME", str(tmp_path))  # Away from the user's keys.
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    attributes, key, transports = paramiko.SFTPAttributes.from_stat, paramiko.ECDSAKey.generate(), []
    (folder := tmp_path / "data").mkdir()

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, *given):
            return paramiko.AUTH_SUCCESSFUL if given == ("me", "dummy") else paramiko.AUTH_FAILED

        def check_channel_request(self, *_):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def list_folder(self, path):
            return [attributes(entry.stat(), entry.name) for entry in os.scandir(f"{tmp_path}{path}")]

        def stat(self, path):
            exists = os.path.exists(f"{tmp_path}{path}")
            return attributes(os.stat(f"{tmp_path}{path}")) if exists else paramiko.SFTP_NO_SUCH_FILE

        def open(self, path, *_):
            handle = paramiko.SFTPHandle()
            handle.readfile = open(f"{tmp_path}{path}", "rb")  # noqa: SIM115
            return handle

    def serve(listener):
        while listener.fileno() >= 0:
            try:
                transports.append(transport := paramiko.Transport(listener.accept()[0]))
            except OSError:
                continue
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
            transport.start_server(threading.Event(), Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.05)
        threading.Thread(target=serve, args=(listener,)).start()
        try:
            assert_a_folder_reads(
                f"sftp://me:dummy@127.0.0.1:{listener.getsockname()[1]}/data", folder, monkeypatch
            )
        finally:
            for transport in transports:
                transport.close()
