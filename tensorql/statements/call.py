"""A statement on two sources, from the keyword arguments of a Python function such as `tql.diff`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorql.language import ast as n
from tensorql.language.parser import parse_clauses

_CLAUSES_OF_TEXT = ("where", "allow", "group_by", "expect", "having", "order_by", "select")
_CLAUSES_OF_A_VALUE = ("per_axis", "label", "limit", "into")


def statement_of_call(verb: str, keywords: Mapping[str, object]) -> tuple[n.Statement, str]:
    """With its text. It compares `$ref` and `$act`, and a keyword that is no clause is an option of `with`.

    Each value that is not a clause's own text is the parameter of its keyword's name.
    """
    given = {key: value for key, value in keywords.items() if value is not None}
    texts = {key.replace("_", " "): _as_text(given.pop(key)) for key in _CLAUSES_OF_TEXT if key in given}
    texts |= {
        key.replace("_", " "): f"${key}" for key in _CLAUSES_OF_A_VALUE if given.pop(key, None) is not None
    }
    against = None if given.pop("against", None) is None else n.Parameter("against")
    options = tuple(n.Option(key.lower(), n.Parameter(key)) for key in given)
    clauses = replace(parse_clauses(texts), options=options)
    statement = n.Statement(verb, (n.Parameter("ref"), n.Parameter("act")), clauses=clauses, against=against)
    first_line = f"{verb} $ref $act" + (" against $against" if against else "")
    return statement, "\n".join([first_line, *(f"{key} {text}" for key, text in texts.items())])


def _as_text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
