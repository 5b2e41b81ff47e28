"""A real S3 server on loopback: SeaweedFS, from PATH or TENSORQL_TEST_WEED."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

BUCKET = "s3://tensors"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [opened.getsockname()[1] for opened in sockets]


class Seaweed:
    def __init__(self, folder):
        s3fs = pytest.importorskip("s3fs")
        weed = os.environ.get("TENSORQL_TEST_WEED") or shutil.which("weed")
        if not weed:
            pytest.skip("needs SeaweedFS: put 'weed' on PATH, or set TENSORQL_TEST_WEED")
        flags = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags))))
        self.port = ports["-s3.port"]
        command = [
            *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=64", *(f"{flag}={port}" for flag, port in ports.items())),
        ]
        with open(folder / "log", "wb") as log:
            environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **CREDENTIALS}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)
        try:
            self._wait_for_port()
            with pointed_at(self.port):
                self.fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
                self.fs.mkdir(BUCKET)
                self.fs.pipe_file(f"{BUCKET}/first", b"The first write waits for a volume.")
        except BaseException:
            self.stop()
            raise

    def _wait_for_port(self):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
                return
            time.sleep(0.2)
        raise RuntimeError("SeaweedFS did not start")

    def stop(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


@contextmanager
def pointed_at(port):
    """S3 clients made inside this block use dummy credentials, and only this port of this machine."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        settings = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull, **CREDENTIALS}
        for name, value in {**settings, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}.items():
            patch.setenv(name, value)
        pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
        yield
