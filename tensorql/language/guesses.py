"""What people type who know SQL or a shell is rewritten as a statement that parses, for an error's hint."""

from __future__ import annotations

import re
from collections.abc import Callable

from tensorql.language.completion import lexemes
from tensorql.language.grammar import QUERY_VERBS

Unparsed = Callable[[str], int | None]
"""Such a function counts the characters left at a text's first error. It returns None if there is none."""

_LONGEST = 2000
_MOST_REWRITES = 5
_CLAUSE = r"(?:where|with|allow|per|group|expect|label|having|order|limit|select|into|against|across)\b"
# Each string stands as a null character and its number, in quotes, so that no rule reaches into one.
_PARTS = {
    "<TEXT>": r"'[^']*'",
    "<SNAP>": rf"(?:(?!{_CLAUSE})[\w$]+\b|'[^']*'|`[^`]*`|\([^()]*\))(?:\[[^\]]*\])?",
    "<VERB>": rf"\b(?:{'|'.join(QUERY_VERBS)})",
    "<PAIR>": r"\b(?:diff|why|worst|hist|heatmap|peek)",
    "<END>": rf"(?= {_CLAUSE}|\)|$)",
    "<WORD>": rf"(?!{_CLAUSE})[^\W\d]\w*",
    "<WORDS>": rf"(?:(?!\b{_CLAUSE}).)+?",
    "<CREATE>": r"create (?:or replace )?(?:temp(?:orary)? )?(?:table|view)(?: if not exists)?",
    # `select * from` a snapshot gives rows, but whoever names or copies it means the tensors.
    "<TENSORS>": r"\(?(?:(?:select \* )?from )?(?:read_\w+\(|load\()?('[^']*'|`[^`]*`|\w+\b)\)*",
}
_WORST_BY = {"diff": "rel_l2", "why": "residual", "stats": "absmax", "list": "nbytes"}
_AXES = {"token": -2, "position": -2, "head": 1, "row": 0, "sample": 0, "batch": 0}
_AXES |= dict.fromkeys(("channel", "feature", "column", "neuron"), -1)
_AXES_NOTE = "axes go by number: of [batch, tokens, features], tokens are axis -2"


def _top(found: re.Match[str]) -> str:
    verb = re.search(_PARTS["<VERB>"] + r"\b", found.string, re.IGNORECASE)
    metric = found[3] or _WORST_BY.get(verb[0].lower() if verb else "diff")
    if metric is None or "order by" in found.string.lower():
        return f"limit {found[2]}"
    direction = " desc" if found[1].lower() == "top" else ""
    return f"order by {metric}{direction} limit {found[2]}"


def _difference(found: re.Match[str]) -> str:
    subtracted = found[3] if found[3].startswith("'") else f"'{found[3]}'"
    return f"{found[1]} ({found[2]} | map '*' to x - tensor('*', snapshot={subtracted}))"


def _percentage(found: re.Match[str]) -> str:
    is_in_percent = found[1].lower().endswith("_pct")
    return f"{found[1]}{found[2]}{float(found[3]) / (1 if is_in_percent else 100):g}"


def _ingest(found: re.Match[str]) -> str:
    return f"ingest {found[3]} as {found[2]}{' replace' if found[1] else ''}{found[4] or ''}"


def _joined(found: re.Match[str]) -> str:
    first, second = (f"({test})" if " or " in test.lower() else test for test in (found[2], found[3]))
    return f"{found[1]} {first} and {second}"


_RULES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    # Other tools' commands.
    (r"^(?:\.tables|\\d[t+]?|tables|snapshots|dir|show all tables)$", "show snapshots"),
    (r"^(?:compare|cmp|difference|check)\b", "diff"),
    (r"^(?:summari[sz]e|summary|statistics|stat|profile)\b", "stats"),
    (r"^histogram (\w+) (<TEXT>)$", r"hist \1 where name contains \2"),
    (r"^histogram\b", "hist"),
    (r"^(?:\.schema|\\d\+?|desc|inspect|schema|info|keys|describe table) ", "list "),
    (r"^(?:show|list) (?:columns|tensors|keys) (?:from |in |of )?", "list "),
    (r"^(?:show|print|cat|head|get) (<SNAP> <TEXT>)", r"peek \1"),
    (r"^head (<SNAP>)$", r"list \1 limit 10"),
    (r"^(?:show|open|load|read|cat) (<TEXT>)$", r"list \1"),
    (r"^(?:load|open|import|attach|read|use) (<TEXT>) as (\w+)", r"let \2 = \1"),
    (r"^create (or replace )?table (?:if not exists )?(\w+) (?:as )?<TENSORS>( where <WORDS>)?$", _ingest),
    (r"^(?:insert into|copy) (\w+) (?:select \* )?from (<TEXT>)$", r"ingest \2 as \1"),
    (
        r"^(?:<CREATE> (\w+) as |(\w+) ?= ?)<TENSORS>$",
        lambda found: f"let {found[1] or found[2]} = {found[3]}",
    ),
    (r"^<CREATE> (\w+) as ", r"let \1 = "),
    (r"\bread_\w+\((<TEXT>)\)", r"\1"),
    (r"^(\w+) ?= ?", r"let \1 = "),
    (r"^with (\w+) as \((.*?)\) ((?:select|from)\b.*)", r"let \1 = \2; \3"),
    (r"^(?:drop (?:table|view)(?: if exists)?|delete(?: from)?|remove|rm) ", "drop "),
    (r"^copy \((.*)\) to (<TEXT>).*", r"\1 into \2"),
    (r"^(?:copy|save|write|convert|export) (<SNAP>) (?:to |as |into )?(<TEXT>)", r"export \1 to \2"),
    (r"^ingest (<SNAP>) (?:to |into )?(\w+)", r"ingest \1 as \2"),
    (r"^(?:set|pragma) threads(?: to | ?= ?| )", "set workers = "),
    (r"^(?:set|pragma) memory_limit(?: to | ?= ?| )", "set memory = "),
    (r"^(?:set|pragma) (\w+)(?: to | ?= ?| )", r"set \1 = "),
    # Sides.
    (r"(?<![\w.'`$/~-])((?:[.~]*/)?[^\W\d][\w-]*(?:[./][\w{}*-]+)+/?)(?![\w(])", r"'\1'"),
    (r"(<VERB>) \(?(\w+|<TEXT>) ?- ?(\w+|<TEXT>)\)?(?= |$)", _difference),
    (r"(<PAIR>) ?\((<SNAP>), ?(<SNAP>)\)<END>", r"\1 \2 \3"),
    (r"(<PAIR> <SNAP>)(?: (?:vs\.?|versus|and|to|with|against) | ?, ?)(<SNAP>)", r"\1 \2"),
    (r"(diff <SNAP>) (?:over|by|between|per) (step|rank|run)s?\b", r"\1 across \2"),
    (r"diff across (\w+) (<SNAP>)", r"diff \2 across \1"),
    (r"(<PAIR> <SNAP> <SNAP>|(?:stats|list) <SNAP>) (?:on |for |in )?(<TEXT>)", r"\1 where name contains \2"),
    (r"(peek <SNAP>(?: <SNAP>)?) (\w+)(?=\[|$)", r"\1 '\2'"),
    # Steps.
    (r"\| ?(?:merge_and_unload|merge_lora|merge_adapter|apply_lora|lora) ?(?=[('$])", "| merge "),
    (r"\| ?merge ?(?:\((<TEXT>|\$\w+)\)|with (<TEXT>|\$\w+))", r"| merge \1\2"),
    (r"\| ?merge (?:with )?(<WORD>)", r"| merge '\1'"),
    # Charts.
    (r"^plot (\w+) (?:from|of|for) (<VERB> .*)", r"plot \2 order by \1"),
    (r"^plot (?!<VERB>|from |select )(<SNAP> <SNAP>)<END>", r"plot diff \1"),
    (r"^plot (<TEXT>|`[^`]*`)<END>", r"plot stats \1"),
    (r"^(?:chart|graph|draw) ", "plot "),
    (r"^(.+?) \|? ?plot$", r"plot \1"),
    (r"^(.+?) \|? ?plot (?:\w+ )?(?:by|over|per|vs) (\w+)$", r"plot \1 group by \2"),
    (r"^(.+?) \|? ?plot (\w+)$", r"plot \1 order by \2"),
    # Clauses.
    (r"^select top (\d+) (.*)", r"select \2 limit \1"),
    (r"^select distinct (.+?) (from .*)", r"select \1 \2 group by \1"),
    (r"^(top \d+(?: by \w+)?) (<VERB> .*)", r"\2 \1"),
    (r"(?:\| ?)?\b(top|bottom) (\d+)(?: by (\w+))?", _top),
    (r"(?:\| ?)?(?<= )(?:head|first|take) (?:-n ?|-)?(\d+)", r"limit \1"),
    (r"\bsort(?:ed)? by\b|\b(?:order|sort) (?=<WORD>)(?!by\b)", "order by "),
    (r"\bgroupby\b|\bgroup (?!by\b)|(?<!group )(?<!order )\bby\b", "group by "),
    (r"\b(desc|asc)ending\b", r"\1"),
    (r" nulls (?:first|last)\b", ""),
    (r"\b(?:filter|if|qualify)\b", "where"),
    (r"\b(?:assert|require)\b", "expect"),
    (r"\b(where|having|expect) (<WORDS>) \1 (<WORDS>)<END>", _joined),
    (rf"\bper ({'|'.join(_AXES)})s?\b", lambda found: f"per axis {_AXES[found[1].lower()]}"),
    (r"\bper (?:dim |axis ?= ?)?(-?\d)", r"per axis \1"),
    (r" per tensor\b", ""),
    (r"\bper (layer|step|run|rank|pattern|dtype|kind|op)\b", r"group by \1"),
    (r"\b(?:ignore|except|skip) (missing|extra|shape)s?\b", r"allow \1"),
    (r"\b(missing|extra|shape) (?:and |or )?(?=(?:missing|extra|shape)\b)", r"\1, "),
    (
        r"(?:--|\b)([ar]tol)(?: ?= ?| )(?=[\d.])",
        lambda found: _option(found[1], found.string[: found.start()]),
    ),
    (r"(?:>|\bto|\bsave|\boutput|\bexport to) (<TEXT>)$", r"into \1"),
    (r"(<PAIR> <SNAP> <SNAP>|(?:stats|list) <SNAP>) (\w+ ?(?:[<>=]|!=|like\b))", r"\1 where \2"),
    (
        r"(select (?:[^,]+, )*?(?!distinct )\w+(?:\([^()]*\))?) (?!from\b|as\b)(<WORD>)(?=,| from\b|$)",
        r"\1 as \2",
    ),
    (r", (from|where|group|order|limit|having)\b", r" \1"),
    # Operators.
    (r" ?!~~\*? ?", " not like "),
    (r" ?~~\*? ?| (?:ilike|glob) ", " like "),
    (r" ?!~\*? ?", " not matches "),
    (r" ?=?~\*? ?| (?:regexp?|rlike|similar to|match) ", " matches "),
    (r"\bname(?: starts ?_?with |\.startswith ?)\(?(<TEXT>)\)?", r"prefix = \1"),
    (r" ?&&? ?", " and "),
    (r" ?\|\| ?", " or "),
    (r"!(?!=) ?", "not "),
    (r"=([<>])", r"\1="),
    (r"===", "="),
    (r" is (not )?(true|false|<TEXT>)", lambda found: f" {'!=' if found[1] else '='} {found[2]}"),
    (r"\bin \[([^\]]*)\]", r"in (\1)"),
    (r"(<TEXT>) in name\b", r"name contains \1"),
    (r"(\w+)( ?[<>]=? ?)(\d+\.?\d*) ?%<END>", _percentage),
    (r"([\d.e-]+) (<=?) (\w+) (<=?) ([\d.e-]+)", r"\1 \2 \3 and \3 \4 \5"),
)


_REPORT = r"'[^']*\.(?:csv|json|md|html|xml|parquet|png|svg)'"
_TENSOR_FILE = r"'[^']*\.(?:safetensors|npz|zarr)'"
_BY_SUFFIX = (
    (rf"^export (\S+) to ({_REPORT})$", r"list \1 into \2"),
    (rf"^(?:(?:select \* )?from|list) (\S+) into ({_TENSOR_FILE})$", r"export \1 to \2"),
)
"""`export` writes tensors and `into` writes rows. Only the path tells which was meant."""

_DEAD_ENDS = (
    r"^(?:list|why|worst|hist|heatmap|peek|watch) .* per axis ",
    r"^(?:worst|hist|heatmap|peek) .* expect ",
    r"^(?:list|stats|peek|watch) .* (?:allow |with [ar]tol )",
    r"^(?:heatmap|peek) .* group by ",
    r"^(?:worst|why|watch) .* group by (?:layer|pattern|dtype|kind|op)\b",
)
"""They parse, but the verb does not take the clause."""


def _runnable(statement: str) -> str | None:
    """Return a statement that parses as it would run, or None if pasting it would only give another error."""
    for pattern, replacement in _BY_SUFFIX:
        statement = re.sub(pattern, replacement, statement, flags=re.IGNORECASE)
    if re.search(rf" into (?!{_REPORT})'[^']*'$", statement, re.IGNORECASE):
        return None
    words = "".join(piece if kind != "string" else "''" for kind, piece in lexemes(statement))
    return None if any(re.search(pattern, words, re.IGNORECASE) for pattern in _DEAD_ENDS) else statement


def _option(key: str, before: str) -> str:
    return f"{', ' if 'tol' in before.lower() else 'with '}{key} = "


def guess_hints(script: str, position: int, unparsed: Unparsed) -> list[str]:
    """Return hints for the statement of `script` that has an error at `position`."""
    pieces = _statement_at(script, position)
    if sum(len(piece) for _, piece in pieces) > _LONGEST or "\0" in script:
        return []
    quoted: list[str] = []
    text = "".join(_masked(kind, piece, quoted) for kind, piece in pieces)

    def restored(masked: str) -> str:
        return re.sub(r"['`]\0(\d+)['`]", lambda found: quoted[int(found[1])], masked)

    text = " ".join(text.split())
    for _ in range(_MOST_REWRITES):
        before = unparsed(restored(text))
        if before is None:
            return []
        candidates = [(unparsed(restored(new)), new) for new in _rewrites(text)]
        if mended := next((new for left, new in candidates if left is None), None):
            note = [_AXES_NOTE] if "per axis" in mended and "axis" not in script.lower() else []
            runnable = _runnable(restored(mended))
            return [f"try: {runnable}", *note] if runnable else []
        text = next((new for left, new in candidates if left is not None and left < before), "")
    return []


def _rewrites(text: str) -> list[str]:
    found = []
    for pattern, replacement in _RULES:
        expanded = re.sub("|".join(_PARTS), lambda part: _PARTS[part[0]], pattern)
        new = " ".join(re.sub(expanded, replacement, text, flags=re.IGNORECASE).split()).replace(" ,", ",")
        if new != text:
            found.append(new)
    return found


def _statement_at(script: str, position: int) -> list[tuple[str, str]]:
    pieces: list[tuple[str, str]] = []
    offset = 0
    for kind, piece in lexemes(script):
        if piece == ";" and offset >= position:
            break
        pieces.append((kind, piece))
        if piece == ";":
            pieces = []
        offset += len(piece)
    return pieces


def _masked(kind: str, piece: str, quoted: list[str]) -> str:
    if kind not in ("string", "name", "open"):
        return " " if kind == "comment" else piece
    quoted.append(piece)
    mark = "`" if kind == "name" else "'"
    return f"{mark}\0{len(quoted) - 1}{mark}"
