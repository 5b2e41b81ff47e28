"""Draw the answer of `why`: the verdict, the exceptions, and a line for each pattern."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.answer.summary import Diagnosis, FoldedPattern
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import STATUS_STYLES, Screen, padded, width_of

Row = dict[str, Any]

_EXCEPTION_LINES = 18
_PATTERN_LINES = 18
_MOST_UNFOLDED = 3


def has_causes(answer: Answer) -> bool:
    """It has none to draw once `select` has picked the columns."""
    needed = {"name", "status", "cause", "detail", "fix", "residual", "exception"}
    diagnosis = answer.summary.diagnosis
    return (
        answer.statement == "why" and bool(diagnosis and diagnosis.causes) and needed <= answer.table.keys()
    )


def draw_causes(answer: Answer, screen: Screen) -> list[str]:
    diagnosis = answer.summary.diagnosis
    assert diagnosis is not None
    rows = answer.rows()
    exceptions = [row for row in rows if row["exception"]]
    patterns = _shown_patterns(diagnosis, rows)
    lines = [screen.paint(line, "bold") for line in screen.wrap(_headline(diagnosis))]
    lines.append("")
    if exceptions:
        lines += [screen.paint("Exceptions", "alarm"), *_exceptions(diagnosis, exceptions, screen), ""]
    for title, is_convention in (("Other differences", False), ("Conventions", True)):
        if own := [pattern for pattern in patterns if pattern.convention == is_convention]:
            room = _PATTERN_LINES - min(len(patterns) - len(own), _PATTERN_LINES // 2)
            lines += [
                screen.paint(title, "bold"),
                *_patterns(own, room, "select name, cause, detail", screen),
                "",
            ]
    return lines


def _among(patterns: Sequence[FoldedPattern], rows: Sequence[Row]) -> list[FoldedPattern]:
    shown = {row["name"] for row in rows}
    kept = (replace(pattern, names=[name for name in pattern.names if name in shown]) for pattern in patterns)
    return [pattern for pattern in kept if pattern.names]


def _shown_patterns(diagnosis: Diagnosis, rows: Sequence[Row]) -> list[FoldedPattern]:
    patterns = _among(diagnosis.patterns, rows)
    if len(rows) < sum(diagnosis.causes.values()):
        # A clause chose the rows, so each is wanted, also the second of a renamed tensor.
        folded = {name for pattern in patterns for name in pattern.names}
        patterns += [_alone(row) for row in rows if not row["exception"] and row["name"] not in folded]
    return patterns


def _alone(row: Row) -> FoldedPattern:
    return FoldedPattern(row["name"], row["status"], row["cause"], False, row["detail"], None, [row["name"]])


def _headline(diagnosis: Diagnosis) -> str:
    """It tells of all that was found, whichever rows are shown."""
    conventions = [pattern for pattern in diagnosis.patterns if pattern.convention]
    n_exceptions = _count(diagnosis.exception_patterns)
    n_usual = _count(conventions)
    n_others = _count(diagnosis.patterns) - n_usual
    sentences = []
    if n_exceptions:
        likely = "the likely bug" if n_exceptions == 1 else "the likely bugs"
        sentences.append(f"{counted(n_exceptions, 'exception')}, {likely}.")
    elif not n_others:
        sentences.append("No exceptions.")
    if n_usual:
        left = max(pattern.max_rel_l2 or 0 for pattern in conventions)
        remains = f", which leaves {_error(left, n_usual)}" if left else ""
        sentences.append(f"{_differ(n_usual)} by a convention{remains}.")
    if not n_others:
        return " ".join(sentences)
    others = _differ(n_others) + (" otherwise" if sentences else "")
    if n_outliers := len(diagnosis.outliers):
        others += f", of which {n_outliers:,} {'is an outlier' if n_outliers == 1 else 'are outliers'}"
    elif n_others > 1 and not sentences:
        others += ", and none stands out"
    return " ".join([*sentences, f"{others}."])


def _count(patterns: Sequence[FoldedPattern]) -> int:
    return sum(len(pattern.names) for pattern in patterns)


def _differ(count: int) -> str:
    return f"{counted(count, 'tensor')} {'differs' if count == 1 else 'differ'}"


def _error(largest: float, count: int) -> str:
    return f"rel_l2 up to {largest:.2g}" if count > 1 else f"rel_l2 {largest:.2g}"


def _exceptions(diagnosis: Diagnosis, rows: Sequence[Row], screen: Screen) -> list[str]:
    """A fault that recurs is one finding. A few each get their own lines."""
    patterns = _among(diagnosis.exception_patterns, rows)
    if all(len(pattern.names) <= _MOST_UNFOLDED for pattern in patterns):
        lines = _each_exception(rows, screen)
        if len(lines) <= _EXCEPTION_LINES or len(rows) == 1:
            return lines
    return _patterns(patterns, _EXCEPTION_LINES, "having exception select name, detail", screen)


def _each_exception(rows: Sequence[Row], screen: Screen) -> list[str]:
    names = [cell(row["name"]) + _coordinates(row) for row in rows]
    if screen.width is not None:
        names = shortened(names, max(12, screen.width - 20))
    lines = []
    for row, name in zip(rows, names):
        lines.append(f"  {name}  {screen.paint(cell(row['cause']), 'yellow')}")
        lines += screen.wrap(cell(row["detail"]), 4)
    return lines


def _more(count: int, clauses: str, screen: Screen) -> list[str]:
    return [
        screen.paint(line, "dim") for line in screen.wrap(f"and {count:,} more; '{clauses}' lists all", 2)
    ]


def _patterns(patterns: Sequence[FoldedPattern], room: int, clauses: str, screen: Screen) -> list[str]:
    """Give each finding a line. If they are many, join those of one form, and then those of one cause."""
    for key in (_as_one_finding, attrgetter("cause", "status", "form"), attrgetter("cause")):
        blocks = _blocks(_merged(patterns, key), screen)
        if sum(map(len, blocks)) <= room:
            break
    lines: list[str] = []
    for count, block in enumerate(blocks):
        if count and len(lines) + len(block) > room:
            return [*lines, *_more(len(blocks) - count, clauses, screen)]
        lines += block
    return lines


def _as_one_finding(pattern: FoldedPattern) -> Hashable:
    """One factor or offset on several patterns has one cause."""
    is_constant = pattern.cause in ("scaled", "offset")
    return (pattern.cause, pattern.status, pattern.detail) if is_constant else id(pattern)


def _merged(
    patterns: Sequence[FoldedPattern], key: Callable[[FoldedPattern], Hashable]
) -> list[FoldedPattern]:
    groups: dict[Hashable, list[FoldedPattern]] = {}
    for pattern in patterns:
        groups.setdefault(key(pattern), []).append(pattern)
    return [own[0] if len(own) == 1 else _together(own) for own in groups.values()]


def _together(patterns: Sequence[FoldedPattern]) -> FoldedPattern:
    first = max(patterns, key=lambda pattern: len(pattern.names))
    others = list(dict.fromkeys(each.pattern for each in patterns if each.pattern != first.pattern))
    detail = first.detail
    if detail and any(pattern.detail != detail for pattern in patterns):
        detail = f"e.g. {detail.removeprefix('e.g. ')}"
    elif detail and 0 < len(others) <= _MOST_UNFOLDED:
        detail += f"; so too {', '.join(others)}"
    has_one_status = all(pattern.status == first.status for pattern in patterns)
    return replace(
        first,
        pattern=f"{first.pattern} and {len(others):,} more" if others else first.pattern,
        names=[name for pattern in patterns for name in pattern.names],
        detail=detail,
        status=first.status if has_one_status else None,
        max_rel_l2=max(pattern.max_rel_l2 or 0 for pattern in patterns),
    )


def _blocks(patterns: Sequence[FoldedPattern], screen: Screen) -> list[list[str]]:
    names = [cell(pattern.pattern) for pattern in patterns]
    counts = [f"×{len(pattern.names):,}" if len(pattern.names) > 1 else "" for pattern in patterns]
    if screen.width is not None:
        names = shortened(names, max(12, screen.width - 26))
    name_width = max(map(width_of, names))
    count_width = max(map(len, counts))
    blocks = []
    for pattern, name, count in zip(patterns, names, counts):
        cause = pattern.cause
        detail = printable(pattern.detail)
        error = pattern.max_rel_l2
        style = None if pattern.convention else "yellow"
        if cause == "unknown" and pattern.status and pattern.status != "differs" and not error:
            cause = pattern.status
            style = STATUS_STYLES.get(pattern.status)
        if error:
            size = _error(error, len(pattern.names))
            # The size is of what the repairs leave, so it follows them.
            leads = cause == "unknown" and not pattern.form
            detail = "; ".join(filter(None, [size, detail] if leads else [detail, size]))
        head = f"  {padded(name, name_width)}  "
        if count_width:
            head += f"{count:>{count_width}}  "
        line = head + screen.paint(cause, style) + (":" if detail else "")
        if screen.width is None or width_of(f"{head}{cause}: {detail}") <= screen.width:
            blocks.append([f"{line} {detail}".rstrip()])
        else:
            blocks.append([line, *(screen.wrap(detail, 4) if detail else [])])
    return blocks


def _coordinates(row: Row) -> str:
    pins = [f"{key}={row[key]}" for key in ("run", "step", "rank", "graph") if row.get(key) is not None]
    return f" [{', '.join(pins)}]" if pins else ""
