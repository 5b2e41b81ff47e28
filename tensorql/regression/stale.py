"""This finds the baselines that no test uses any more."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field
from pathlib import Path

from tensorql.core.records import dataclass
from tensorql.regression.names import FOLDER, NAME_MARK, SUFFIX, BaselineFolders

_NO_PARAMETERS = "[NOTSET"  # How pytest names the one skipped test of an empty parameter list.


@dataclass
class Usage:
    """`Usage` is what a run has seen, as sets of paths that xdist can send. A test is `FOLDER/STEM`."""

    directories: set[str] = field(default_factory=set)
    """`directories` holds those that were collected whole."""
    folders: set[str] = field(default_factory=set)
    """`folders` holds the baseline folders of the modules that were collected."""
    incomplete: set[str] = field(default_factory=set)
    """`incomplete` holds the folders of modules whose collection was skipped or failed, even in part."""
    collected: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    not_passed: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


def stale_baselines(usage: Usage, folders: BaselineFolders) -> list[str]:
    """Return the baselines whose module or test is gone, or whose test passed without them."""
    undecided = usage.collected - (usage.passed - usage.not_passed)
    unlisted = {test.partition(_NO_PARAMETERS)[0] + "[" for test in undecided if _NO_PARAMETERS in test}
    stale = []
    for path, module in _stored(usage, folders):
        folder, _, file = path.rpartition("/")
        if folder in usage.folders:
            test = f"{folder}/{file.removesuffix(SUFFIX).partition(NAME_MARK)[0]}"
            is_unknown = folder in usage.incomplete or test in undecided or test.startswith(tuple(unlisted))
        else:
            is_covered = any(module.is_relative_to(directory) for directory in usage.directories)
            is_unknown = module.exists() or not is_covered
        if not is_unknown and path not in usage.used:
            stale.append(path)
    return sorted(stale)


def _stored(usage: Usage, folders: BaselineFolders) -> Iterator[tuple[str, Path]]:
    """Yield each baseline, with the module that it would belong to."""
    if folders.root is None:
        parents = {Path(folder).parent for folder in usage.folders}
        for parent in parents | {Path(directory, FOLDER) for directory in usage.directories}:
            for path in parent.glob(f"*/*{SUFFIX}"):
                yield str(path), parent.parent / f"{path.parent.name}.py"
        return
    for inside in _files_under(folders.root, folders.remote):
        folder = inside.rpartition("/")[0]
        if folder and inside.endswith(SUFFIX):
            yield f"{folders.root}/{inside}", folders.project / f"{folder}.py"


def _files_under(root: str, remote: bool) -> list[str]:
    if not remote:
        return [str(path.relative_to(root)) for path in Path(root).rglob("*")]
    from tensorql.io.location import locate

    location = locate(root)
    return list(location.filesystem.files(location.path))
