"""URLs as text."""

import re

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?']*)\?[^\s']*")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def scheme_of(url: str) -> str:
    return url.partition("://")[0]


def without_secrets(text: str) -> str:
    """`text` without the passwords and signed queries of any URL in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("://", text))
