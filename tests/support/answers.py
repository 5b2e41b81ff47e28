"""Answers made by hand, for testing how they are drawn."""

from collections import Counter

from tensorql.answer.answer import Answer, Culprit, Gate, Heatmap, Histogram, Judgement, Profile
from tensorql.answer.summary import AnswerSummary, StatusCounts

HOSTILE_NAMES = [
    "<script>alert(1)</script>",
    "</script><img src=x onerror=alert(1)>",
    "\x1b[2J\x1b]0;title\x07\x9b31m",
    '=HYPERLINK("x")',
    " +1",
    "@someone",
    "a|b\\|`c`\nnext",
    "[link](x) **bold** $x^2$",
    "]]>&amp;\x00\ufffe\ud800",
    "模型.权重",
]
HISTOGRAM = Histogram("w", "abs_err", [0.0, 1.0, 2.0, 3.0], [1000, 0, 1], n_nonfinite=2)
HEATMAP = Heatmap("w", [0, 1, 2], [0, 1, 2, 3], [[0.0, 1.0, 2.0], [float("nan"), 0.2, 4.0]])


def diff_answer(names, errors=None, gate=False, **fields):
    """An error of None makes a `nonfinite` row, and 0 an `equal` one. As a gate, all but those fail."""
    errors = [0.25] * len(names) if errors is None else errors
    statuses = ["nonfinite" if error is None else "differs" if error else "equal" for error in errors]
    table = {
        "name": list(names),
        "status": statuses,
        "dtype": ["bfloat16"] * len(names),
        "shape": [[576, 1536]] * len(names),
        **dict.fromkeys(["max_abs", "mean_abs", "rmse", "rel_l2"], errors),
        "cosine": [None if error is None else 1 - min(error, 1.0) for error in errors],
    }
    summary = AnswerSummary(len(names), StatusCounts(Counter(statuses), order="execution"), bytes_read=2048)
    answer = Answer("diff", table, summary, profile=lambda: Profile(list(names), statuses, errors), **fields)
    answer.text = answer.text or "diff ref act"
    if gate:
        judged = [Judgement(n, None if e == 0 else f"max_abs is {e}") for n, e in zip(names, errors)]
        failed = [judgement for judgement in judged if judgement.failure]
        culprit = Culprit(failed[0].name, failed[0].failure, [1, 2], 1.0, 1.25) if failed else None
        answer.gate = Gate("max_abs = 0", len(names), len(failed), not names, culprit, lambda: judged)
    return answer
