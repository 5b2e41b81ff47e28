"""The answer of `why`: tensors grouped by cause, and the statement that applies the fix."""

from __future__ import annotations

import re
from typing import Any

from tensorql.core.answer import Answer
from tensorql.core.cells import cell
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.language.ast import View
from tensorql.language.parser import parse
from tensorql.output.names import shortened
from tensorql.output.screen import STATUS_STYLES, Screen, padded, width_of

_SHOWN_PER_CAUSE = 6
_LAST = {"unknown": 1, "inherited": 2}
_STEP = re.compile(r"""(?:'[^']*'|"[^"]*"|`[^`]*`|[^|])+""")


def has_causes(answer: Answer) -> bool:
    """False once `select` has picked the columns."""
    needed = {"name", "status", "cause", "detail", "fix", "residual"}
    return answer.statement == "why" and answer.n_rows > 0 and needed <= answer.table.keys()


def draw_causes(answer: Answer, screen: Screen) -> list[str]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in answer.rows():
        groups.setdefault(cell(row["cause"]), []).append(row)
    lines: list[str] = []
    for cause, rows in sorted(groups.items(), key=lambda group: _LAST.get(group[0], 0)):
        lines.append(f"{screen.paint(cause, 'bold')}  {screen.paint(counted(len(rows), 'tensor'), 'dim')}")
        is_long = screen.width is not None and len(rows) > _SHOWN_PER_CAUSE + 1
        lines += _members(rows[:_SHOWN_PER_CAUSE] if is_long else rows, screen)
        if is_long:
            rest = f"and {len(rows) - _SHOWN_PER_CAUSE:,} more; 'select name, cause, detail' lists all"
            lines += [screen.paint(line, "dim") for line in screen.wrap(rest, 2)]
        lines.append("")
    return lines


def _members(rows: list[dict[str, Any]], screen: Screen) -> list[str]:
    names = [cell(row["name"]) + _coordinates(row) for row in rows]
    notes = ["" if row["residual"] is None else f"rel_l2 {cell(row['residual'])} once fixed" for row in rows]
    status_width = max(len(cell(row["status"])) for row in rows)
    if screen.width is not None:
        names = shortened(names, max(12, screen.width - status_width - max(map(len, notes)) - 6))
    name_width = max(map(width_of, names))
    lines = []
    for row, following, name, note in zip(rows, [*rows[1:], None], names, notes):
        status = screen.paint(cell(row["status"]).ljust(status_width), STATUS_STYLES.get(row["status"]))
        lines.append(f"  {padded(name, name_width)}  {status}  {screen.paint(note, 'dim')}".rstrip())
        if row["detail"] and (following is None or following["detail"] != row["detail"]):
            lines += screen.wrap(cell(row["detail"]), 4)
    return lines


def _coordinates(row: dict[str, Any]) -> str:
    pins = [f"{key}={row[key]}" for key in ("run", "step", "rank", "graph") if row.get(key) is not None]
    return f" [{', '.join(pins)}]" if pins else ""


def fixed_diff(answer: Answer) -> list[str]:
    """The lines of a `diff` with the fix applied, a step on each; none if there is no fix."""
    if answer.statement != "why" or not answer.summary.get("fix"):
        return []
    statement = parse(answer.text or "why ref act")[0]
    ref, act = (node.span.text for node in statement.snapshots if node.span)
    act = act[1:-1] if isinstance(statement.snapshots[1], View) else act
    kept = [span.text for key, span in statement.clauses.written.items() if key in ("where", "with")]
    steps = [f"  | {printable(step.strip())}" for step in _STEP.findall(answer.summary["fix"])]
    text = "\n".join([f"diff {ref} ({act}", *steps]) + " ".join([")", *kept])
    return [printable(line) for line in text.split("\n")]
