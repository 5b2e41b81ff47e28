"""Credentials, and how text is shown without them."""

from __future__ import annotations

import re

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(r"(?:^|[._-])(?:hub_token|api_key|password|secret)$", re.IGNORECASE)


def redacted_value(name: str, text: str) -> str:
    """What a snapshot keeps of a plain value that is text."""
    return REDACTED if _SECRET_NAME.search(name) else text
