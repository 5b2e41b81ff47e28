"""These functions treat URLs as text."""

import re

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_WITH_QUERY = re.compile(r"(https?://[^?#]*)([?#].*)|(s3a?://.*)(\?versionId=[^/]+)", re.DOTALL)


def split_query(url: str) -> tuple[str, str]:
    """Return the path, and any query: a web address's, such as a signature, or an S3 object's version."""
    match = _WITH_QUERY.fullmatch(url)
    return (match[1] or match[3], match[2] or match[4]) if match else (url, "")


def names_version(url: str) -> bool:
    return url.startswith("s3") and bool(split_query(url)[1])


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def scheme_of(url: str) -> str:
    return url.partition("://")[0]
