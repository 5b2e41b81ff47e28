"""A secret is planted wherever one can enter, and looked for in all that comes out."""

import argparse
import base64
import json
import os
import re
import socket
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.commands import tensorql

import tensorql as tql
from tensorql.io import clients
from tensorql.shell.prompt import open_history

pytest.importorskip("aiohttp")

SECRET = "Zq7Xw9Kv"
TENSORS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}
REPORTS = [part for kind in ("html", "xml", "json", "csv", "md") for part in ("--report", f"out/r.{kind}")]
URLS = [
    f"http://me:{SECRET}@HOST/PATH",
    f"http://{SECRET}@HOST/PATH",
    f"http://me:{SECRET}%2F%40!{SECRET}@HOST/PATH",
    f"http://HOST/PATH?sig={SECRET}&then={SECRET * 20}",
    f"http://HOST/PATH#{SECRET}.x",
]


class Handler(BaseHTTPRequestHandler):
    """`/ok` is a model and `/moved` leads to a refusal, which repeats all that it was sent."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if path.startswith("/ok"):
            content = safetensors.numpy.save({"w": TENSORS["w"] + 1})
            wanted = [int(number) for number in re.findall(r"\d+", self.headers.get("Range", ""))]
            self.reply(206 if wanted else 200, content[wanted[0] : wanted[1] + 1] if wanted else content)
        elif path.startswith("/moved"):
            self.reply(302, b"", Location=f"/refused?ticket={SECRET}")
        elif path.startswith("/absent"):
            self.reply(404, b"")
        else:
            login = self.headers.get("Authorization", "")
            plain = base64.b64decode(login[6:]).decode() if login.startswith("Basic") else ""
            signature = re.findall(r"sig=(\w+)", self.path)
            echo = f"refused {login[:80]} {plain} {signature} {self.headers.get('X-Amz-Security-Token')}"
            body = f"<Error><Code>AccessDenied</Code><Message>{echo}</Message></Error>"
            self.reply(403, body.encode(), reason=echo)

    do_HEAD = do_PUT = do_GET

    def reply(self, status, body, reason=None, **headers):
        self.send_response(status, reason)
        for key, value in {"Content-Length": len(body), "ETag": "1", **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(clients, "_PAUSES", ())
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    safetensors.numpy.save_file(TENSORS, "a.safetensors")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def url_of(template, host, path):
    return template.replace("HOST", host).replace("PATH", path)


def assert_clean(*texts):
    """Also of the files under `out`. Half of the secret is looked for, since text may be cut."""
    written = [path.read_bytes().decode("latin-1") for path in Path("out").rglob("*") if path.is_file()]
    login = base64.b64encode(f"me:{SECRET}".encode()).decode()[:12]
    for text in [*map(str, texts), *written]:
        assert SECRET[:4] not in text and SECRET[4:] not in text and login not in text


def run_clean(*arguments, code):
    outcome = tensorql("--store", "out/store", *arguments, *REPORTS)
    assert outcome.code == code, outcome.err
    assert "bug in TensorQL" not in outcome.err
    assert_clean(outcome.out, outcome.err)
    return outcome


def assert_raises_clean(call):
    with pytest.raises(tql.TensorQLError) as caught:
        call()
    error = caught.value
    assert_clean(repr(error), error.message, error.hints, "".join(traceback.format_exception(error)))


@pytest.mark.parametrize("template", URLS)
def test_a_url_that_can_be_read(host, template):
    url = url_of(template, host, "ok")
    assert f"http://{host}/ok" in run_clean("-c", f"explain diff '{url}' 'a.safetensors'", code=0).out
    run_clean("diff", url, "a.safetensors", code=1)
    assert f"http://{host}/ok" in Path("out/r.html").read_text()
    script = f"""
        let x = '{url}'; let y = ($url | rename 'w' to 'v'); let r = stats '{url}';
        diff '{url}' 'a.safetensors' expect bitwise label '{url}';
        why 'a.safetensors' $url with base = '{url}';
        diff '{url}', 'a.safetensors' across run expect run = '{url}';
        plot stats $url, 'a.safetensors' group by run;
        hist '{url}'; heatmap x 'a.safetensors'; from r select '{url}';
        ingest '{url}' as one; ingest $url, 'a.safetensors' as two; ingest ('{url}' | keep 'w') as three;
        export $url to 'out/x.zarr'; export x to 'out/x.safetensors';
        explain analyze stats x into 'out/into.html'; show snapshots; list two
    """
    run_clean("-c", script, "--param", f"url={url}", code=1)


@pytest.mark.parametrize("path", ["absent", "refused", "moved"])
@pytest.mark.parametrize("template", URLS)
def test_a_url_that_cannot_be_read(host, template, path):
    url = url_of(template, host, path)
    assert f"http://{host}/{path}" in run_clean("diff", url, "a.safetensors", code=2).err
    run_clean("-c", f"let x = '{url}'", code=2)
    assert_raises_clean(lambda: tql.diff(url, TENSORS))


@pytest.mark.parametrize("template", [*URLS, f"http://me:{SECRET * 9}@HOST/PATH"])
def test_a_mistake_beside_a_url(host, template):
    url = url_of(template, host, "ok")
    for script in [
        f"list '{url}' wher x",
        f"list '{url}' where nme = 1",
        f"list a limit 1 '{url}'",
        f"list '{url}",
        f"list {url}",
        f"list `{url}`",
        f"select * from '{url}' limit",
        f"list 'a.safetensors' into '{url}'",
        f"export 'a.safetensors' to '{url}'",
    ]:
        run_clean("-c", script, code=2)
    run_clean(url, code=2)
    run_clean("run", url, code=2)
    run_clean("-c", "list $a", "--param", url, code=2)
    assert_raises_clean(lambda: tql.diff(Path(url), TENSORS))


@pytest.mark.parametrize("odd", ["/", "?", "#", " ", "'", "@", "[", "::"])
@pytest.mark.parametrize("scheme", ["http", "ftp", "unknown", "simplecache::http"])
def test_a_password_that_breaks_its_url(host, scheme, odd, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)  # A client may take any part of it for the host.
    monkeypatch.setattr(socket.socket, "connect", refuse)
    url = f"{scheme}://me:{SECRET}{odd}{SECRET}@{host}/absent"
    run_clean("diff", url, "a.safetensors", code=2)
    run_clean("-c", "list '" + url.replace("'", "''") + "'", code=2)
    assert_raises_clean(lambda: tql.diff(url, TENSORS))


def test_results_in_python(host):
    url = url_of(URLS[0], host, "ok")
    result = tql.connect().query(f"diff '{url}', $a across run expect bitwise", a=TENSORS)
    assert_clean(repr(result), result.explain())
    assert_clean(repr(result), result.rows, result.summary, result.warnings, result._repr_html_())
    with pytest.raises(AssertionError) as caught:
        tql.assert_close(url, TENSORS)
    assert_clean(caught.value)
    if find_spec("pyarrow"):
        import pyarrow.parquet

        tensorql("-c", f"list '{url}'; list '{url}', 'a.safetensors'", "--report", "r.parquet")
        assert_clean(pyarrow.parquet.read_table("r.parquet").to_pylist())


@pytest.mark.parametrize("template", URLS)
def test_a_store(host, template):
    store = url_of(template, host, "refused")
    for script in ("show settings", "show snapshots", "ingest 'a.safetensors' as a", "list a", "vacuum"):
        outcome = tensorql("--store", store, "-c", script, *REPORTS)
        assert "127.0.0.1" in outcome.out + outcome.err
        assert_clean(outcome.out, outcome.err)
    assert_clean(repr(tql.connect(store)))


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["tcp://", "", "unknown://"])
def test_a_scheduler(host, scheme, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("tensorql.execution.executors.cluster.CONNECT_SECONDS", 0.2)

    def refuse(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)  # dask takes the user for a part of the host.
    address = f"{scheme}me:{SECRET}@{host}"
    assert "scheduler" in run_clean("--scheduler", address, "-c", "stats 'a.safetensors'", code=2).err
    assert_raises_clean(lambda: tql.connect(scheduler=address).execute("stats 'a.safetensors'"))


@pytest.mark.heavy
def test_credentials_from_the_environment(host, monkeypatch):
    pytest.importorskip("s3fs")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, f"{SECRET}{len(name)}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    run_clean("diff", "s3://bucket/a", "a.safetensors", code=2)
    with pytest.raises(tql.TensorQLError, match="refused.*<redacted>"):
        tql.connect("s3://bucket/store").execute("show snapshots")
    assert_raises_clean(lambda: tql.connect("s3://bucket/store").execute("show snapshots"))


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["ok", "absent", "refused"])
def test_the_baselines_of_pytest(host, path):
    Path("test_model.py").write_text(
        "import numpy as np\ndef test(tensor_regression):\n    tensor_regression.check({'w': np.ones(1)})\n"
    )
    options = ["-p", "tensorql.regression.hooks", "-o", f"tensorql_baselines={url_of(URLS[0], host, path)}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--junitxml", "out/r.xml", "test_model.py"],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and host in done.stdout
    assert_clean(done.stdout, done.stderr)


def test_the_history(host, monkeypatch):
    monkeypatch.setenv("TENSORQL_HISTORY", "out/history")
    history = open_history()
    history.append_string(f"list '{url_of(URLS[0], host, 'ok')}'")
    assert SECRET in history.get_strings()[0]
    assert list(open_history().load_history_strings()) == [f"list 'http://{host}/ok'"]


def write_safetensors(path, notes):
    safetensors.numpy.save_file(TENSORS, path, notes)


def write_config(path, notes):
    Path(path).mkdir()
    safetensors.numpy.save_file(TENSORS, f"{path}/model.safetensors")
    Path(path, "config.json").write_text(json.dumps({"logging": notes}))


def write_training_args(path, notes):
    Path(path).mkdir()
    safetensors.numpy.save_file(TENSORS, f"{path}/weights.safetensors")
    pytest.importorskip("torch").save(argparse.Namespace(**notes), f"{path}/training_args.bin")


def write_gguf(path, notes):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "llama")
    for key, text in notes.items():
        writer.add_string(f"training.{key}", text)
    writer.add_tensor("w", TENSORS["w"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path, notes):
    onnx = pytest.importorskip("onnx")
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(TENSORS["w"], "w")])
    model = onnx.helper.make_model(graph)
    onnx.helper.set_model_props(model, notes)
    onnx.save(model, path)


@pytest.mark.parametrize(
    "write",
    [
        write_safetensors,
        write_config,
        write_gguf,
        write_onnx,
        pytest.param(write_training_args, marks=pytest.mark.heavy),
    ],
)
def test_metadata(write):
    for path, rate in (("ref", 1), ("act", 2)):
        secret = f"{SECRET}{rate}"
        notes = {
            "hub_token": secret,
            "data": f"s3://id:{secret}@b/a",
            "run": f"x --api-key {secret} -r {rate}",
        }
        write(path, notes)
    script = """
        ingest 'ref' as ref; export 'ref' to 'out/x.safetensors'; export ref to 'out/x.zarr';
        list ref with strict = true select *; diff ref 'act' with strict = true expect bitwise
    """
    assert "-r 2" in run_clean("-c", script, code=1).out
