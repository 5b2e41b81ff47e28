"""`assert_close` is an assertion for test suites."""

from __future__ import annotations

import warnings
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.connection import diff
from tensorql.output.formats import render
from tensorql.statements.call import DEFAULT_GATE

__all__ = ["assert_close"]


def assert_close(actual: object, expected: object, *, expect: str | None = None, **options: Any) -> None:
    """Raise an `AssertionError` that lists every tensor of `actual` that fails against `expected`.

    Each side is a tensor, a dict or list of tensors, a torch module or a path. Every tensor must be `equal`
    or `close`, unless `expect` gives another condition. `options` are `where` and those of the `with` clause,
    such as `atol` and `rtol`. Comparing nothing fails. So does a setting that differs, unless
    `allow="value"` accepts it. A pass that leaves something unjudged, such as an unread file, gives a
    `UserWarning`.
    """
    __tracebackhide__ = True
    result = diff(expected, actual, expect=DEFAULT_GATE if expect is None else expect, **options)
    if not result.passed:
        raise AssertionError(failure_text("actual is not close to expected", result._answer))
    warn_of_unseen(result._answer)


def failure_text(heading: str, answer: Answer) -> str:
    return "\n".join(
        [heading, "", render(answer, "table"), *(f"warning: {text}" for text in answer.warnings)]
    )


def warn_of_unseen(passed: Answer) -> None:
    for unseen in passed.gate.warnings if passed.gate else ():
        warnings.warn(unseen, stacklevel=3)
