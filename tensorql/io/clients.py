"""This wraps fsspec's clients with retries, and with errors that a user can act on."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tensorql.core.errors import TensorQLError, require
from tensorql.core.secrets import without_echoes, without_secrets
from tensorql.io.urls import names_version, scheme_of

T = TypeVar("T")
R = TypeVar("R")

__tracebackhide__ = True  # pytest would print these functions' arguments, and URLs are among them.

CONCURRENCY = 8
_PAUSES = (0.2, 1.0, 3.0)
_PATIENCE = 20.0  # Seconds after which no further attempt starts.
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, ValueError, TypeError)
_LONGEST_WAIT = 330.0  # Hugging Face counts requests over five minutes.
_MAX_WAITS = 3
_ONE_AT_A_TIME = ("ftp", "sftp", "ssh")  # Their clients have one channel, which threads cannot share.
_LOG = logging.getLogger("tensorql")
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}


class Clients:
    """`Clients` holds one fsspec file system for each host or bucket, connected on first use."""

    def __init__(self) -> None:
        self._connected: dict[Hashable, Any] = {}
        self._turns: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()

    def request(self, url: str, action: str, call: Callable[[Any], T]) -> T:
        """Run `call` on the client that serves `url`. It must be safe to repeat."""
        pauses = iter(_PAUSES)
        started = time.monotonic()
        waits = 0
        while True:
            try:
                return self._attempt(url, call)
            except TensorQLError:
                raise
            except Exception as error:  # Each client has error types of its own.
                asked = _wait_asked(error)
                if asked is not None and asked <= _LONGEST_WAIT and (waits := waits + 1) <= _MAX_WAITS:
                    _LOG.warning("waiting %.0f s, as the server of '%s' asks", asked, without_secrets(url))
                    time.sleep(asked)
                    started = time.monotonic()
                    continue
                lasting = (
                    asked is not None or isinstance(error, _FINAL) or time.monotonic() - started > _PATIENCE
                )
                if lasting or (pause := next(pauses, None)) is None:
                    self._connected.pop(_client_key(url), None)  # So that corrected credentials are used.
                    raise _failure(url, action, error) from _cause_to_show(error)
            time.sleep(pause)

    def _attempt(self, url: str, call: Callable[[Any], T]) -> T:
        if scheme_of(url) not in _ONE_AT_A_TIME:
            return call(self._client(url))
        with self._turns.setdefault(_client_key(url), threading.Lock()):
            try:
                return call(self._client(url))
            except BaseException:
                self._connected.pop(_client_key(url), None)  # It may be closed, or owe a reply.
                raise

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
                client = _connect(url)
                self._connected[_client_key(url)] = client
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
    """Return the part that chooses the client.

    Given the path, fsspec would chain file systems at a `::` in it.
    """
    return "/".join(url.split("/")[:3]) + "/"


def _client_key(url: str) -> Hashable:
    """Return a key that holds the process, since a forked one cannot use its parent's connections."""
    return os.getpid(), _root(url), names_version(url)


def _connect(url: str) -> Any:
    import fsspec

    if (scheme := scheme_of(url)) in _EXTRAS:
        require(*_EXTRAS[scheme], f"reading {scheme}:// URLs")
    options = {"version_aware": True} if names_version(url) else {}  # Or s3fs reads the latest, in silence.
    try:
        client = fsspec.url_to_fs(_root(url), skip_instance_cache=True, **options)[0]
    except Exception as error:
        raise _failure(url, "open", error) from _cause_to_show(error)
    if scheme != "hf":
        # A cached listing would hide what other processes commit. As an argument, this would reach paramiko.
        client.dircache.use_listings_cache = False
    if scheme.startswith("s3"):
        client.retries = 1  # s3fs nests two loops around botocore's: half an hour for a server that hangs.
    return client


def _wait_asked(error: BaseException) -> float | None:
    """Return the seconds for which a server that limits requests wants to be left alone."""
    response = getattr(error, "response", error)  # huggingface_hub's errors have one; aiohttp's are one.
    if getattr(response, "status_code", getattr(response, "status", None)) not in (429, 503):
        return _wait_asked(error.__cause__) if error.__cause__ else None
    from email.utils import mktime_tz, parsedate_tz

    headers = getattr(response, "headers", None) or {}
    if reset := re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", "")):
        return int(reset[1]) + 1  # It is rounded down.
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    return max(0, mktime_tz(date) - time.time()) if (date := parsedate_tz(after)) else None


def _cause_to_show(error: Exception) -> Exception | None:
    """A traceback would print a client's own error with the request's credentials. Absence is still told."""
    return FileNotFoundError() if isinstance(error, FileNotFoundError) else None


def _failure(url: str, action: str, error: Exception) -> TensorQLError:
    reply = str(error).strip().partition("\n")[0]
    reason = without_echoes(reply, url)[:300] or type(error).__name__
    if isinstance(error, FileNotFoundError) and "bucket" not in reason:
        reason = "no such file"
    refused = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
    hints = ["set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=true for a public bucket"]
    message = f"cannot {action} '{url}': {reason}"
    return TensorQLError(message, hints=hints if refused and scheme_of(url).startswith("s3") else ())
