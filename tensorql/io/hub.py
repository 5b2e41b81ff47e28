"""An hf:// URL is read at one commit."""

from __future__ import annotations

import re
from typing import Any

_AT_COMMIT = re.compile(r"hf://([^/@]+/){0,2}[^/@]+@[0-9a-f]{40}(/.*)?", re.DOTALL)


def is_at_commit(url: str) -> bool:
    return _AT_COMMIT.fullmatch(url) is not None


def at_commit(client: Any, url: str) -> str:
    """Return the URL at the commit that its branch is on now.

    The client may keep what it lists there for good.
    """
    from huggingface_hub import HfApi

    place = client.resolve_path(url)
    if not hasattr(place, "repo_id"):
        client.invalidate_cache()  # A bucket has no commits.
        return url
    api = HfApi(endpoint=client.endpoint, token=client.token)
    commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"hf://{kind}{place.repo_id}@{commit}/{place.path_in_repo}".rstrip("/")
