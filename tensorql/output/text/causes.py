"""The answer of `why`: the verdict and the exceptions, a line for each pattern, and the view to paste."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.language.parser import parse
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import STATUS_STYLES, Screen, padded, width_of

Row = dict[str, Any]

_SCREEN = 56
_EXCEPTION_LINES = 18
_PATTERN_LINES = 18
_FEWEST_STEPS = 8
_STEP = re.compile(r"""(?:'[^']*'|"[^"]*"|`[^`]*`|[^|])+""")
_PARTICULARS = re.compile(r"(?<!\w)'[^']*'|[0-9][0-9.,:e-]*")


def has_causes(answer: Answer) -> bool:
    """False once `select` has picked the columns."""
    needed = {"name", "status", "cause", "detail", "fix", "residual", "exception"}
    return answer.statement == "why" and answer.n_rows > 0 and needed <= answer.table.keys()


def draw_causes(answer: Answer, screen: Screen) -> list[str]:
    rows = answer.rows()
    exceptions = [row for row in rows if row["exception"]]
    shown = {row["name"] for row in rows}
    patterns = [
        p | {"names": names}
        for p in answer.summary["patterns"]
        if (names := [n for n in p["names"] if n in shown])
    ]
    if len(rows) < sum(answer.summary["causes"].values()) or answer.summary.get("strict"):
        # A clause chose the rows, so each is wanted, also the second of a renamed tensor.
        folded = {name for pattern in patterns for name in pattern["names"]}
        patterns += [_alone(row) for row in rows if not row["exception"] and row["name"] not in folded]
    conventions = [pattern for pattern in patterns if pattern["convention"]]
    others = [pattern for pattern in patterns if not pattern["convention"]]
    lines = [
        *(screen.paint(line, "bold") for line in screen.wrap(_verdict(exceptions, conventions, others))),
        "",
    ]
    if exceptions:
        lines += [screen.paint("Exceptions", "alarm"), *_exceptions(exceptions, screen), ""]
    for title, own, other in (
        ("Other differences", others, conventions),
        ("Conventions", conventions, others),
    ):
        if own:
            room = _PATTERN_LINES - min(len(other), _PATTERN_LINES // 2)
            lines += [screen.paint(title, "bold"), *_patterns(own, room, screen), ""]
    return lines


def _alone(row: Row) -> Row:
    return row | {"pattern": row["name"], "names": [row["name"]], "convention": False, "max_rel_l2": None}


def _verdict(exceptions: Sequence[Row], conventions: Sequence[Row], others: Sequence[Row]) -> str:
    n_others, n_usual = (sum(len(pattern["names"]) for pattern in own) for own in (others, conventions))
    likely = "the likely bug" if len(exceptions) == 1 else "the likely bugs"
    sentences = [f"{counted(len(exceptions), 'exception')}, {likely}."] if exceptions else []
    if n_others:
        how = " otherwise" if exceptions or conventions else ", and none stands out" if n_others > 1 else ""
        sentences.append(f"{counted(n_others, 'tensor')} differ{'s' * (n_others == 1)}{how}.")
    if n_usual:
        left = max(pattern["max_rel_l2"] or 0 for pattern in conventions)
        remains = f", which leaves rel_l2 {'up to ' * (n_usual > 1)}{left:.2g}" if left else ""
        sentence = f"{counted(n_usual, 'tensor')} differ{'s' * (n_usual == 1)} by a convention{remains}."
        sentences.insert(bool(exceptions), sentence)
    return " ".join(sentences if exceptions or others else ["No exceptions.", *sentences])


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


def _patterns(patterns: Sequence[Row], room: int, screen: Screen) -> list[str]:
    """A line for each; failing that, for each set that differs only in names, or for each cause."""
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


def _merged(patterns: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for pattern in patterns:
        general = pattern | {"detail": _PARTICULARS.sub("", pattern["detail"])}
        groups.setdefault(tuple(general[key] for key in keys), []).append(pattern)
    return [own[0] if len(own) == 1 else _together(own) for own in groups.values()]


def _together(patterns: Sequence[Row]) -> Row:
    first = max(patterns, key=lambda pattern: len(pattern["names"]))
    alike = {key: len({pattern[key] for pattern in patterns}) == 1 for key in ("detail", "status")}
    return first | {
        "pattern": f"{first['pattern']} and {len(patterns) - 1:,} more",
        "names": [name for pattern in patterns for name in pattern["names"]],
        "detail": first["detail"] if alike["detail"] or not first["detail"] else f"e.g. {first['detail']}",
        "status": first["status"] if alike["status"] else None,
        "max_rel_l2": max(pattern["max_rel_l2"] or 0 for pattern in patterns),
    }


def _blocks(patterns: Sequence[Row], screen: Screen) -> list[list[str]]:
    names = [cell(pattern["pattern"]) for pattern in patterns]
    counts = [f"×{len(pattern['names']):,}" if len(pattern["names"]) > 1 else "" for pattern in patterns]
    if screen.width is not None:
        names = shortened(names, max(12, screen.width - 26))
    name_width = max(map(width_of, names))
    count_width = max(map(len, counts))
    blocks = []
    for pattern, name, count in zip(patterns, names, counts):
        cause = pattern["cause"]
        detail = printable(pattern["detail"])
        error = pattern["max_rel_l2"]
        style = None if pattern["convention"] else "yellow"
        if cause == "unknown" and pattern["status"] not in (None, "differs") and not error:
            cause = pattern["status"]
            style = STATUS_STYLES.get(pattern["status"])
        if error and "rel_l2" not in detail:
            detail = "; ".join(filter(None, [detail, f"rel_l2 {'up to ' * bool(count)}{error:.2g}"]))
        head = f"  {padded(name, name_width)}  {f'{count:>{count_width}}  ' if count_width else ''}"
        line = head + screen.paint(cause, style) + (":" if detail else "")
        if screen.width is None or width_of(f"{head}{cause}: {detail}") <= screen.width:
            blocks.append([f"{line} {detail}".rstrip()])
        else:
            blocks.append([line, *(screen.wrap(detail, 4) if detail else [])])
    return blocks


def _coordinates(row: Row) -> str:
    pins = [f"{key}={row[key]}" for key in ("run", "step", "rank", "graph") if row.get(key) is not None]
    return f" [{', '.join(pins)}]" if pins else ""


def _steps(view: str) -> list[str]:
    return [printable(step.strip()) for step in _STEP.findall(view)]


def fixed_diff(answer: Answer) -> list[str]:
    """The lines of a `diff` with the conventions applied, or the fix if there are none; a step on each."""
    summary = answer.summary
    if answer.statement != "why" or summary.get("aligned") or not (summary.get("view") or summary.get("fix")):
        return []
    ref, act = summary["snapshots"]
    steps = [f"  | {step}" for step in _steps(summary["view"] or summary["fix"])]
    act = act[1:-1] if act.startswith("(") and act.endswith(")") else act
    text = "\n".join([f"diff {ref} ({act}", *steps]) + " ".join([")", *_kept_clauses(answer)])
    return [printable(line) for line in text.split("\n")]


def _kept_clauses(answer: Answer) -> list[str]:
    clauses = parse(answer.text or "why ref act")[0].clauses
    options = [
        option.span.text for option in clauses.options if option.span and option.key not in ("base", "align")
    ]
    where = [span.text for key, span in clauses.written.items() if key == "where"]
    return [*where, *([f"with {', '.join(options)}"] if options else [])]


def paste_lines(answer: Answer, screen: Screen, used: int) -> list[str]:
    """What follows the answer of `why`, of which `used` lines are drawn."""
    if not (lines := fixed_diff(answer)):
        return []
    summary = answer.summary
    is_fix = summary["view"] in (None, summary["fix"])
    title = "To apply the fix, paste:" if is_fix else "To apply the fix but for the exceptions, paste:"
    height = sum(-(-width_of(line) // screen.width) if screen.width else 1 for line in lines)
    if height > max(_SCREEN - used - 2, _FEWEST_STEPS):
        if screen.width is None:
            lines = [" ".join(line.strip() for line in lines)]
        else:
            key = "fix" if is_fix else "view"
            title = f"The {len(lines) - 1:,} steps of the fix are in summary.{key} of --format json. "
            title += "To apply the names and layouts, paste:"
            lines = ["diff {} {} with align = true".format(*map(printable, summary["snapshots"]))]
    return ["", *screen.wrap(title), *(screen.paint(line, "green") for line in lines)]


def alignment_lines(answer: Answer, screen: Screen) -> list[str]:
    """What `with align = true` applied."""
    if "aligned" not in answer.summary:
        return []
    if not (view := answer.summary["aligned"]):
        return [screen.paint("align found no convention to apply", "dim")]
    steps = [f"  | {step}" for step in _steps(view)]
    if screen.width is not None and len(steps) > _PATTERN_LINES:
        steps[_PATTERN_LINES - 1 :] = [
            f"  and {len(steps) - _PATTERN_LINES + 1:,} more steps, in summary.view"
        ]
    return [*(screen.paint(line, "dim") for line in ("The actual is aligned by:", *steps)), ""]
