"""Draw the answer of `why`: the verdict, the exceptions, and a line for each pattern."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.answer.summary import FoldedPattern
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import STATUS_STYLES, Screen, padded, width_of

Row = dict[str, Any]

_EXCEPTION_LINES = 18
_PATTERN_LINES = 18
_PARTICULARS = re.compile(r"(?<!\w)'[^']*'|[0-9][0-9.,:e-]*")


def has_causes(answer: Answer) -> bool:
    """It has none to draw once `select` has picked the columns."""
    needed = {"name", "status", "cause", "detail", "fix", "residual", "exception"}
    return answer.statement == "why" and answer.n_rows > 0 and needed <= answer.table.keys()


def draw_causes(answer: Answer, screen: Screen) -> list[str]:
    rows = answer.rows()
    exceptions = [row for row in rows if row["exception"]]
    patterns = _shown_patterns(answer, rows)
    conventions = [pattern for pattern in patterns if pattern.convention]
    others = [pattern for pattern in patterns if not pattern.convention]
    verdict = _verdict(len(exceptions), conventions, others)
    lines = [screen.paint(line, "bold") for line in screen.wrap(verdict)]
    lines.append("")
    if exceptions:
        lines += [screen.paint("Exceptions", "alarm"), *_exceptions(exceptions, screen), ""]
    for title, own in (("Other differences", others), ("Conventions", conventions)):
        if own:
            room = _PATTERN_LINES - min(len(patterns) - len(own), _PATTERN_LINES // 2)
            lines += [screen.paint(title, "bold"), *_patterns(own, room, screen), ""]
    return lines


def _shown_patterns(answer: Answer, rows: Sequence[Row]) -> list[FoldedPattern]:
    diagnosis = answer.summary.diagnosis
    assert diagnosis is not None
    shown = {row["name"] for row in rows}
    patterns = []
    for pattern in diagnosis.patterns:
        if names := [name for name in pattern.names if name in shown]:
            patterns.append(replace(pattern, names=names))
    if len(rows) < sum(diagnosis.causes.values()):
        # A clause chose the rows, so each is wanted, also the second of a renamed tensor.
        folded = {name for pattern in patterns for name in pattern.names}
        patterns += [_alone(row) for row in rows if not row["exception"] and row["name"] not in folded]
    return patterns


def _alone(row: Row) -> FoldedPattern:
    return FoldedPattern(row["name"], row["status"], row["cause"], False, row["detail"], None, [row["name"]])


def _verdict(n_exceptions: int, conventions: Sequence[FoldedPattern], others: Sequence[FoldedPattern]) -> str:
    n_usual = sum(len(pattern.names) for pattern in conventions)
    n_others = sum(len(pattern.names) for pattern in others)
    sentences = []
    if n_exceptions:
        likely = "the likely bug" if n_exceptions == 1 else "the likely bugs"
        sentences.append(f"{counted(n_exceptions, 'exception')}, {likely}.")
    elif not others:
        sentences.append("No exceptions.")
    if n_usual:
        left = max(pattern.max_rel_l2 or 0 for pattern in conventions)
        remains = f", which leaves {_error(left, n_usual)}" if left else ""
        sentences.append(f"{_differ(n_usual)} by a convention{remains}.")
    if n_others and (n_exceptions or conventions):
        sentences.append(f"{_differ(n_others)} otherwise.")
    elif n_others:
        sentences.append(_differ(n_others) + (", and none stands out." if n_others > 1 else "."))
    return " ".join(sentences)


def _differ(count: int) -> str:
    return f"{counted(count, 'tensor')} {'differs' if count == 1 else 'differ'}"


def _error(largest: float, count: int) -> str:
    return f"rel_l2 up to {largest:.2g}" if count > 1 else f"rel_l2 {largest:.2g}"


def _exceptions(rows: Sequence[Row], screen: Screen) -> list[str]:
    names = [cell(row["name"]) + _coordinates(row) for row in rows]
    if screen.width is not None:
        names = shortened(names, max(12, screen.width - 20))
    lines: list[str] = []
    for count, (row, name) in enumerate(zip(rows, names)):
        own = [
            f"  {name}  {screen.paint(cell(row['cause']), 'yellow')}",
            *screen.wrap(cell(row["detail"]), 4),
        ]
        if count and len(lines) + len(own) > _EXCEPTION_LINES:
            return [*lines, *_more(len(rows) - count, "having exception select name, detail", screen)]
        lines += own
    return lines


def _more(count: int, clauses: str, screen: Screen) -> list[str]:
    return [
        screen.paint(line, "dim") for line in screen.wrap(f"and {count:,} more; '{clauses}' lists all", 2)
    ]


def _patterns(patterns: Sequence[FoldedPattern], room: int, screen: Screen) -> list[str]:
    """Give each pattern a line. If they are many, join those that differ only in names, or share a cause."""
    for keys in (None, ("cause", "status", "detail"), ("cause",)):
        groups = patterns if keys is None else _merged(patterns, keys)
        blocks = _blocks(groups, screen)
        if sum(map(len, blocks)) <= room:
            break
    lines: list[str] = []
    for count, block in enumerate(blocks):
        if count and len(lines) + len(block) > room:
            return [*lines, *_more(len(blocks) - count, "select name, cause, detail", screen)]
        lines += block
    return lines


def _merged(patterns: Sequence[FoldedPattern], keys: Sequence[str]) -> list[FoldedPattern]:
    groups: dict[tuple[str, ...], list[FoldedPattern]] = {}
    for pattern in patterns:
        general = replace(pattern, detail=_PARTICULARS.sub("", pattern.detail))
        groups.setdefault(tuple(getattr(general, key) for key in keys), []).append(pattern)
    return [own[0] if len(own) == 1 else _together(own) for own in groups.values()]


def _together(patterns: Sequence[FoldedPattern]) -> FoldedPattern:
    first = max(patterns, key=lambda pattern: len(pattern.names))
    has_one_detail = all(pattern.detail == first.detail for pattern in patterns)
    has_one_status = all(pattern.status == first.status for pattern in patterns)
    return replace(
        first,
        pattern=f"{first.pattern} and {len(patterns) - 1:,} more",
        names=[name for pattern in patterns for name in pattern.names],
        detail=first.detail if has_one_detail or not first.detail else f"e.g. {first.detail}",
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
        if error and "rel_l2" not in detail:
            detail = "; ".join(filter(None, [detail, _error(error, len(pattern.names))]))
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
