"""This is what the `tensor_regression` fixture gives a test."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from tensorql.answer.answer import Answer
from tensorql.connection import diff, why
from tensorql.core.catalog import objects
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.formats.source import open_source
from tensorql.io.location import Location, locate
from tensorql.language.values import quoted
from tensorql.output.formats import render
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.regression.baseline import Baseline, CompactBaseline, read_baseline, write_baseline
from tensorql.regression.compact import check_options, compact_diff
from tensorql.regression.names import SUFFIX, BaselineFolders, shown
from tensorql.regression.narrowing import narrowed, states_tolerance
from tensorql.regression.stale import Usage
from tensorql.statements.call import DEFAULT_GATE, statement_of_call
from tensorql.testing import failure_text, warn_of_unseen

_MOST_DIAGNOSED = 200
_TO_UPDATE = "If the change is intended, run pytest with --tensorql-update."


class TensorRegression:
    def __init__(
        self, item: pytest.Item, folders: BaselineFolders, usage: Usage, temporary: pytest.TempPathFactory
    ) -> None:
        self._item = item
        self._folders = folders
        self._usage = usage
        self._temporary = temporary
        self._paths: set[str] = set()
        self._n_unnamed = 0

    def check(
        self,
        actual: object,
        *,
        name: str | None = None,
        expect: str | None = None,
        against: object = None,
        compact: bool = False,
        **options: Any,
    ) -> None:
        """Fail unless `actual` matches this test's baseline, as `assert_close` judges it.

        `name` tells one test's checks apart. `against` is a run that is known to be good, for `error_ratio`.
        A `compact` baseline keeps 4 KiB of each tensor, from which `rel_l2` is estimated.
        """
        __tracebackhide__ = True
        path = self._claim(name)
        options = {key: value for key, value in {**options, "against": against}.items() if value is not None}
        with closing(Resources()) as resources:
            values = _named_once(open_source(actual, resources=resources))
            if against is not None:
                options["against"] = _named_once(open_source(against, resources=resources))
            comparison = _Comparison(values, DEFAULT_GATE if expect is None else expect, compact, options)
            failure = self._failure(comparison, locate(path, resources), path)
        if failure is not None:
            raise AssertionError(failure)

    def _claim(self, name: str | None) -> str:
        """Return the path of this check's baseline. Checks with no name are numbered from the second on."""
        if name is None:
            self._n_unnamed += 1
            name = str(self._n_unnamed) if self._n_unnamed > 1 else None
        path = self._folders.baseline(self._item, None if name is None else str(name))
        if path in self._paths:
            raise TensorQLError(f"this test has two checks named '{name}'", hints=["give each its own name"])
        self._paths.add(path)
        self._usage.used.add(path)
        return path

    def _failure(self, comparison: _Comparison, location: Location, path: str) -> str | None:
        config = self._item.config
        update = config.getoption("tensorql_update")
        title = shown(path, config)
        if not location.is_file():
            if update or config.getoption("tensorql_update_new"):
                return self._record(comparison, location, path)
            return f"there is no baseline at {title}\nTo record it, run pytest with --tensorql-update-new."
        try:
            baseline = comparison.read(location)
        except TensorQLError as error:
            if update:
                return self._record(comparison, location, path)
            return f"{error}\nTo record it anew, run pytest with --tensorql-update."
        verdict = comparison.with_baseline(baseline)
        if update and (not verdict.passed or verdict.has_other_values):
            return self._record(comparison, location, path)
        if verdict.passed:
            verdict.warn()
            return None
        parts = verdict.failures(f"differ from their baseline, {title}")
        if not verdict.tensors.passed:
            parts += comparison.causes(baseline, verdict.tensors)
        return "\n\n".join([*parts, f"{self._keep(comparison.values, location)}\n{_TO_UPDATE}"])

    def _record(self, comparison: _Comparison, location: Location, path: str) -> str | None:
        verdict = comparison.with_baseline(comparison.actual)
        if not verdict.passed:
            return "\n\n".join(verdict.failures("fail against themselves, so nothing was recorded"))
        write_baseline(comparison.actual, location)
        self._usage.written.add(path)
        verdict.warn()
        return None

    def _keep(self, values: Snapshot, baseline: Location) -> str:
        path = self._temporary.mktemp("tensorql") / f"{baseline.stem}.obtained{SUFFIX}"
        try:
            write_baseline(values, Location(str(path)))
        except TensorQLError as error:
            return f"The obtained values could not be kept: {error.message}"
        return f"The obtained values are in {path}"


@dataclass(frozen=True)
class _Verdict:
    tensors: Answer
    plain_values: Answer
    """`plain_values` is their gate. With a full baseline, one gate judges both them and the tensors."""
    narrowed: list[str]
    has_other_values: bool
    """`has_other_values` says whether an update should record the plain values, even if they pass."""

    @property
    def passed(self) -> bool:
        return bool(self.tensors.passed and self.plain_values.passed and not self.narrowed)

    def warn(self) -> None:
        warn_of_unseen(self.tensors)
        if self.plain_values is not self.tensors:
            warn_of_unseen(self.plain_values)

    def failures(self, predicate: str) -> list[str]:
        """`predicate` ends a sentence about what failed."""
        parts = []
        if not self.tensors.passed:
            parts.append(failure_text(f"the tensors {predicate}", self.tensors))
        elif not self.plain_values.passed:
            parts.append(failure_text(f"the plain values {predicate}", self.plain_values))
        if self.narrowed:
            parts.append(
                f"the types {predicate}, and are narrower: {some_of(self.narrowed)}\n"
                "To accept that, give a tolerance, such as expect='rel_l2 < 1e-2'."
            )
        return parts


class _Comparison:
    """A `_Comparison` holds one check's values and conditions."""

    def __init__(self, values: Snapshot, expect: str, compact: bool, options: dict[str, Any]) -> None:
        self.values = values
        self._expect = expect
        self._options = options
        self._selection = {key: options.get(key) for key in ("where", "allow")}
        self._clauses = statement_of_call("diff", {**self._selection, "expect": expect})[0].clauses
        if compact:
            check_options(options)
            if "against" in options:
                options["against"] = CompactBaseline.of(options["against"])
        self.actual: Baseline = CompactBaseline.of(values) if compact else values

    def read(self, location: Location) -> Baseline:
        baseline = read_baseline(location)
        if type(baseline) is not type(self.actual):
            is_compact = isinstance(baseline, CompactBaseline)
            raise TensorQLError(f"the baseline '{location}' was recorded with compact={is_compact}")
        return baseline

    def with_baseline(self, baseline: Baseline) -> _Verdict:
        recorded = baseline if isinstance(baseline, Snapshot) else baseline.outline()
        # A baseline stands for the source that it was made from, so its text counts as that source's does.
        recorded = replace(recorded, source_kind=recorded.source_kind or self.values.source_kind)
        if isinstance(baseline, Snapshot):
            tensors = diff(recorded, self.values, expect=self._expect, **self._options)._answer
            plain_values = tensors
        else:
            assert isinstance(self.actual, CompactBaseline)
            against = self._options.get("against")
            equal_nan = self._options.get("equal_nan", False)
            tensors = compact_diff(baseline, self.actual, self._clauses, against, equal_nan)
            plain_values = self._plain_values_against(recorded)
        has_other_values = bool(plain_values.summary.values_differ) and not self._clauses.allow
        return _Verdict(tensors, plain_values, self._narrowed(recorded), has_other_values)

    def _plain_values_against(self, outline: Snapshot) -> Answer:
        """With the same tensors on both sides, the ordinary gate judges the plain values alone."""
        obtained = replace(outline, plain_values=self.values.plain_values, unread=self.values.unread)
        options = {**self._selection, "strict": self._options.get("strict")}
        return diff(outline, obtained, expect=DEFAULT_GATE, **options)._answer

    def _narrowed(self, recorded: Snapshot) -> list[str]:
        assert self._clauses.expect is not None
        if states_tolerance(self._clauses.expect, self._options):
            return []
        return narrowed(recorded, self.values, self._clauses.where, isinstance(self.actual, CompactBaseline))

    def causes(self, baseline: Baseline, failed: Answer) -> list[str]:
        """Return what `why` finds in the tensors that failed."""
        if isinstance(baseline, CompactBaseline):
            return ["The figures are estimates. To learn the cause, record a baseline without compact=True."]
        names = list(dict.fromkeys(failed.table.get("name", ())))
        options = {key: value for key, value in self._options.items() if key in DIFF_OPTIONS}
        where = f"name in ({', '.join(map(quoted, names[:_MOST_DIAGNOSED]))})" if names else None
        answer = why(baseline, self.values, where=where, **options)._answer
        scope = f" in the first {_MOST_DIAGNOSED}" if len(names) > _MOST_DIAGNOSED else ""
        return [f"What `why` found{scope}:\n{render(answer, 'table')}"] if answer.n_rows else []


def _named_once(snapshot: Snapshot) -> Snapshot:
    """Make any step or rank a part of the name, since a baseline has no coordinates."""
    catalog = snapshot.catalog
    if broken := np.flatnonzero(~catalog.readable).tolist():
        names = some_of([catalog.label(row) for row in broken])
        problem = catalog.column("problem")[broken[0]]
        raise TensorQLError(f"cannot check {names}: {problem}")
    if not catalog.coordinates:
        return snapshot
    labels = objects([catalog.label(row) for row in range(len(catalog))])
    flat = replace(catalog, name=labels).with_columns(**dict.fromkeys([*catalog.coordinates, "seq"]))
    return replace(snapshot, catalog=flat, identity=None)
