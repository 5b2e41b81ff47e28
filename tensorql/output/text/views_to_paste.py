"""Draw the steps that `why` proposes, and those that `align` has applied."""

from __future__ import annotations

import re

from tensorql.answer.answer import Answer
from tensorql.core.errors import printable, some_of
from tensorql.output.text.screen import Screen, width_of

_SCREEN_LINES = 56
_FEWEST_STEPS = 8
_MOST_UNFIXED = 3
_MOST_ALIGNED_STEPS = 18
_STEP = re.compile(r"""(?:'[^']*'|"[^"]*"|`[^`]*`|[^|])+""")


def fixed_diff(answer: Answer) -> list[str]:
    """Return a `diff` with the conventions applied, or the fix if there are none. Each step has a line."""
    diagnosis = answer.summary.diagnosis
    aligned = answer.summary.aligned
    if answer.statement != "why" or diagnosis is None or (aligned and (aligned.view or aligned.by_token)):
        return []
    view = diagnosis.view or diagnosis.fix
    if not view and not diagnosis.reference_view:
        return []
    ref, act = diagnosis.snapshots
    parts = "diff", _viewed(ref, diagnosis.reference_view), _viewed(act, view), *_kept_clauses(answer)
    return [printable(line) for line in " ".join(parts).split("\n")]


def _viewed(source: str, view: str | None) -> str:
    if not view:
        return source
    if source.startswith("(") and source.endswith(")"):
        source = source[1:-1]
    return "\n".join([f"({source}", *_step_lines(view)]) + ")"


def unfixed_sentence(answer: Answer) -> str:
    """Say which faults the fix leaves, if any."""
    diagnosis = answer.summary.diagnosis
    names = diagnosis.unfixed if diagnosis else []
    return printable(f"The fix does not mend {some_of(names, _MOST_UNFIXED)}.") if names else ""


def pastes_whole_fix(answer: Answer) -> bool:
    """Tell whether `fixed_diff` also undoes the exceptions."""
    diagnosis = answer.summary.diagnosis
    return diagnosis is not None and diagnosis.view in (None, diagnosis.fix)


def paste_lines(answer: Answer, screen: Screen, used: int) -> list[str]:
    """Return what follows the answer of `why`, of which `used` lines are drawn."""
    diagnosis = answer.summary.diagnosis
    lines = fixed_diff(answer)
    if diagnosis is None or not lines:
        return []
    is_fix = pastes_whole_fix(answer)
    title = "To apply the fix, paste:" if is_fix else "To apply the fix but for the exceptions, paste:"
    unfixed = screen.wrap(unfixed_sentence(answer)) if diagnosis.unfixed else []
    height = sum(-(-width_of(line) // screen.width) if screen.width else 1 for line in lines)
    if height > max(_SCREEN_LINES - used - len(unfixed) - 2, _FEWEST_STEPS):
        if screen.width is None:
            lines = [" ".join(line.strip() for line in lines)]
        else:
            key = "fix" if is_fix else "view"
            title = f"The {len(lines) - 1:,} steps of the fix are in summary.{key} of --format json. "
            title += "To apply the names and layouts, paste:"
            ref, act = map(printable, diagnosis.snapshots)
            lines = [f"diff {ref} {act} with align = true"]
    return ["", *unfixed, *screen.wrap(title), *(screen.paint(line, "green") for line in lines)]


def alignment_lines(answer: Answer, screen: Screen) -> list[str]:
    """Say what `with align = true` applied."""
    aligned = answer.summary.aligned
    if aligned is None:
        return []
    if aligned.by_token:
        return [
            *(screen.paint(line, "dim") for line in screen.wrap(f"Aligned by token: {aligned.by_token}")),
            "",
        ]
    if not aligned.view and not aligned.reference_view:
        return [screen.paint("align found no convention to apply", "dim")]
    lines = []
    if aligned.reference_view:
        lines += ["The reference is aligned by:", *_step_lines(aligned.reference_view)]
    if aligned.view:
        steps = _step_lines(aligned.view)
        if screen.width is not None and len(steps) > _MOST_ALIGNED_STEPS:
            n_shown = _MOST_ALIGNED_STEPS - 1
            steps[n_shown:] = [f"  and {len(steps) - n_shown:,} more steps, in summary.view"]
        lines += ["The actual is aligned by:", *steps]
    return [*(screen.paint(line, "dim") for line in lines), ""]


def _step_lines(view: str) -> list[str]:
    return [f"  | {printable(step.strip())}" for step in _STEP.findall(view)]


def _kept_clauses(answer: Answer) -> list[str]:
    from tensorql.language.parser import parse

    clauses = parse(answer.text or "why ref act")[0].clauses
    kept = [span.text for key, span in clauses.written.items() if key == "where"]
    options = [
        option.span.text for option in clauses.options if option.span and option.key not in ("base", "align")
    ]
    if options:
        kept.append(f"with {', '.join(options)}")
    return kept
