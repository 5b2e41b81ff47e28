"""`include` and `exclude` choose the steps to judge. Any other's error shows in the next that is judged."""

from __future__ import annotations

from tensorql.capture.names import ROOT
from tensorql.capture.recorder import warn
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.runtimes.runtime import Runtime
from tensorql.runtimes.torch.selection import Choice, NameFilter


class Selection:
    def __init__(self, include: Choice, exclude: Choice) -> None:
        self._include = NameFilter("include", include)
        self._exclude = NameFilter("exclude", exclude)

    def excludes(self, result: str) -> bool:
        """A result is left out only if `exclude` names it."""
        return self._exclude.matches(result, result, None)

    def chooses_module(self, path: str, reference: Runtime | None) -> bool:
        return self._chooses(path or ROOT, path or ROOT, reference)

    def left_out(self, trace: Snapshot, reference: Runtime | None) -> set[str]:
        nodes = trace.catalog.column("node")
        names = {
            name for name, node in zip(trace.catalog.name, nodes) if not self._chooses(name, node, reference)
        }
        for chosen in (self._include, self._exclude):
            if unused := chosen.unused():
                warn(f"{chosen.option} matched nothing with {some_of(unused)}")
        return names

    def _chooses(self, name: str, node: str | None, reference: Runtime | None) -> bool:
        module = reference.module(node) if reference and node else None
        is_included = self._include.matches(name, node or name, module) or not self._include.given
        return not self._exclude.matches(name, node or name, module) and is_included
