"""This says where a test's baselines are kept, and what they are called."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

import pytest

from tensorql.core.records import dataclass

FOLDER = "__tensors__"
SUFFIX = ".safetensors"
NAME_MARK = "@"
"""`NAME_MARK` stands between a test's name and that of one of its checks."""

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+\[\]-]|^\.")
_LONGEST = 90


@dataclass(frozen=True)
class BaselineFolders:
    root: str | None
    """`root` is the ini option `tensorql_baselines`, as an absolute path or a URL."""
    project: Path

    @staticmethod
    def of(config: pytest.Config) -> BaselineFolders:
        root = config.getini("tensorql_baselines").removeprefix("file://")
        if root and "://" not in root:
            start = config.inipath.parent if config.inipath else config.rootpath
            root = os.path.abspath(start / os.path.expanduser(root))
        return BaselineFolders(root.rstrip("/") or None, config.rootpath)

    @property
    def remote(self) -> bool:
        return self.root is not None and "://" in self.root

    def folder(self, module: Path) -> str:
        if self.root is None:
            return str(module.parent / FOLDER / module.stem)
        # The module's whole path, since two folders may each have a test_model.py.
        parts = Path(os.path.relpath(module.with_suffix(""), self.project)).parts
        return "/".join([self.root, *("__" if part == ".." else part for part in parts)])

    def baseline(self, item: pytest.Item, check: str | None) -> str:
        stem = stem_of(item) if check is None else stem_of(item) + NAME_MARK + _file_name(check, check)
        return f"{self.folder(item.path)}/{stem}{SUFFIX}"


def stem_of(item: pytest.Item) -> str:
    """Return a test's name for its files, such as `TestEncoder.test_output[float32]`."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return _file_name(".".join([*classes, item.name]), item.name.partition("[")[2])


def shown(path: str, config: pytest.Config) -> str:
    """Return the path as seen from where pytest was started, and with no password."""
    if "://" not in path:
        return path.removeprefix(f"{config.invocation_params.dir}/")
    from tensorql.core.secrets import without_secrets

    return without_secrets(path)


def _file_name(text: str, chosen: str) -> str:
    """Different texts stay different, also on a disk that ignores the case of their `chosen` part."""
    safe = _UNSAFE.sub("_", text)[:_LONGEST]
    if safe == text and chosen == chosen.lower():
        return text
    return f"{safe}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:8]}"
