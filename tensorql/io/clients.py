"""fsspec's clients, with retries and with errors that a user can act on."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tensorql.core.errors import TensorQLError, require
from tensorql.io.urls import scheme_of, without_secrets

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 8
_PAUSES = (0.2, 1.0, 3.0)
_PATIENCE = 20.0  # Seconds after which no further attempt starts.
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, ValueError, TypeError)
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}


class Clients:
    """One fsspec file system for each host or bucket, connected on first use."""

    def __init__(self) -> None:
        self._connected: dict[tuple[int, str], Any] = {}
        self._lock = threading.Lock()

    def request(self, url: str, action: str, call: Callable[[Any], T]) -> T:
        """`call` of the client that serves `url`. It must be safe to repeat."""
        pauses, started = iter(_PAUSES), time.monotonic()
        while True:
            client = self._client(url)
            try:
                return call(client)
            except TensorQLError:
                raise
            except Exception as error:  # Each client has error types of its own.
                lasting = isinstance(error, _FINAL) or time.monotonic() - started > _PATIENCE
                if lasting or (pause := next(pauses, None)) is None:
                    self._connected.pop(_client_key(url), None)  # So that corrected credentials are used.
                    raise _failure(url, action, error) from error
            time.sleep(pause)

    def request_if_there(self, url: str, action: str, call: Callable[[Any], T]) -> T | None:
        def tolerant(client: Any) -> T | None:
            try:
                return call(client)
            except FileNotFoundError as error:
                # The HTTP client says "not found" for every failure, and keeps the true one as the cause.
                cause = error.__cause__
                if scheme_of(url).startswith("http") and cause and getattr(cause, "status", None) != 404:
                    raise cause from None
                return None

        return self.request(url, action, tolerant)

    def _client(self, url: str) -> Any:
        with self._lock:
            if (client := self._connected.get(_client_key(url))) is None:
                client = self._connected[_client_key(url)] = _connect(url)
        return client


def concurrently(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [call(item) for item in items]
    pool = ThreadPoolExecutor(min(CONCURRENCY, len(items)), "tensorql")
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _root(url: str) -> str:
    """What chooses the client. The path is left out: fsspec would chain file systems at a `::` in it."""
    return "/".join(url.split("/")[:3]) + "/"


def _client_key(url: str) -> tuple[int, str]:
    """A forked process cannot use its parent's connections."""
    return os.getpid(), _root(url)


def _connect(url: str) -> Any:
    import fsspec

    if (scheme := scheme_of(url)) in _EXTRAS:
        require(*_EXTRAS[scheme], f"reading {scheme}:// URLs")
    try:
        # A cached listing would hide what other processes commit.
        client = fsspec.url_to_fs(_root(url), use_listings_cache=False, skip_instance_cache=True)[0]
    except Exception as error:
        raise _failure(url, "open", error) from error
    if scheme.startswith("s3"):
        client.retries = 1  # s3fs nests two loops around botocore's: half an hour for a server that hangs.
    return client


def _failure(url: str, action: str, error: Exception) -> TensorQLError:
    reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    if isinstance(error, FileNotFoundError) and "bucket" not in reason:
        reason = "no such file"
    refused = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
    hints = ["set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=true for a public bucket"]
    message = without_secrets(f"cannot {action} '{url}': {reason}")
    return TensorQLError(message, hints=hints if refused and scheme_of(url).startswith("s3") else ())
