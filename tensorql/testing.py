"""An assertion for test suites."""

from __future__ import annotations

import warnings
from typing import Any

from tensorql.connection import diff
from tensorql.output.formats import render

__all__ = ["assert_close"]

DEFAULT_GATE = "status in ('equal', 'close')"


def assert_close(actual: object, expected: object, *, expect: str | None = None, **options: Any) -> None:
    """Raise an `AssertionError` that lists every tensor of `actual` that fails against `expected`.

    Each side is a tensor, a dict or list of tensors, a torch module or a path. Every tensor must be `equal`
    or `close`, unless `expect` gives another condition. `options` are `where` and those of the `with` clause,
    such as `atol` and `rtol`. Comparing nothing fails. A pass that leaves something unseen, such as a plain
    value that differs, gives a `UserWarning`; `strict=True` makes that a failure.
    """
    __tracebackhide__ = True
    result = diff(expected, actual, expect=DEFAULT_GATE if expect is None else expect, **options)
    if not result.passed:
        lines = ["actual is not close to expected", "", render(result._answer, "table")]
        raise AssertionError("\n".join(lines + [f"warning: {warning}" for warning in result.warnings]))
    answer = result._answer
    for unseen in (*answer.notes, *(answer.gate.warnings if answer.gate else ())):
        warnings.warn(unseen, stacklevel=2)
