"""The pytest plugin has options, the `tensor_regression` fixture, and a summary at the end of a run."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tensorql.regression.names import BaselineFolders, shown, stem_of
from tensorql.regression.stale import Usage, stale_baselines

if TYPE_CHECKING:
    from tensorql.regression.fixture import TensorRegression

_NAME = "tensorql-baselines"
_PARTIAL_RUN_OPTIONS = ("keyword", "lf", "collectonly", "setuponly", "setupplan")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tensorql")
    group.addoption(
        "--tensorql-update", action="store_true", help="rewrite the tensor baselines that fail or are absent"
    )
    group.addoption(
        "--tensorql-update-new", action="store_true", help="record only the tensor baselines that are absent"
    )
    parser.addini("tensorql_baselines", "a folder or URL for tensor baselines, in place of __tensors__")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(BaselineTracker(config), _NAME)


@pytest.fixture
def tensor_regression(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> TensorRegression:
    """Compare tensors with a baseline: `tensor_regression.check(outputs, expect="rel_l2 < 1e-5")`."""
    from tensorql.regression.fixture import TensorRegression

    tracker = request.config.pluginmanager.get_plugin(_NAME)
    assert isinstance(tracker, BaselineTracker)
    return TensorRegression(request.node, tracker.folders, tracker.usage, tmp_path_factory)


class BaselineTracker:
    """A `BaselineTracker` follows a run.

    Under xdist each worker has one, and the controller's adds up theirs.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.folders = BaselineFolders.of(config)
        self.usage = Usage()
        self._targets = [Path(os.path.abspath(config.invocation_params.dir / arg)) for arg in config.args]
        self._modules: dict[Path, str] = {}
        self._stopped_early = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        path = collector.path
        if isinstance(collector, pytest.Module):
            self._modules[path] = self.folders.folder(path)
            self.usage.folders.add(self._modules[path])
        elif path.is_dir() and any(map(path.is_relative_to, self._targets)):
            self.usage.directories.add(str(path))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if collector.path in self._modules and (outcome.excinfo or not outcome.get_result().passed):
            self.usage.incomplete.add(self._modules[collector.path])

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.usage.collected.add(self._test(item))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        if outcome.excinfo or not outcome.get_result().passed:
            self.usage.not_passed.add(self._test(item))
        elif outcome.get_result().when == "call":
            self.usage.passed.add(self._test(item))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        is_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
        self._stopped_early = bool(is_interrupted or session.shouldfail or session.shouldstop)
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[_NAME] = vars(self.usage)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """A worker that crashed sends nothing, so none of its tests counts as passed."""
        for key, paths in getattr(node, "workeroutput", {}).get(_NAME, {}).items():
            getattr(self.usage, key).update(paths)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [f"recorded {shown(path, self.config)}" for path in sorted(self.usage.written)]
        if self._is_whole_run() and (self.usage.used or not self.folders.remote):
            lines += self._stale_lines()
        if lines:
            terminalreporter.section("tensor baselines")
            terminalreporter.write_line("\n".join(lines))

    def _stale_lines(self) -> list[str]:
        from tensorql.core.errors import TensorQLError

        try:
            stale = [shown(path, self.config) for path in stale_baselines(self.usage, self.folders)]
        except TensorQLError as error:
            return [f"the baselines could not be listed: {error.message}"]
        advice = ["No test uses these any more, so you can delete them."] if stale else []
        return [f"stale {path}" for path in stale] + advice

    def _is_whole_run(self) -> bool:
        is_narrowed = any(self.config.getoption(option, None) for option in _PARTIAL_RUN_OPTIONS)
        return not (is_narrowed or self._stopped_early or any("::" in arg for arg in self.config.args))

    def _test(self, item: pytest.Item) -> str:
        return f"{self._modules.get(item.path)}/{stem_of(item)}"
