"""Credentials are taken out of text before it is kept or shown."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar
from urllib.parse import quote, unquote

from tensorql.core.url_secrets import Range, merged, urls_in, without_ranges

T = TypeVar("T")

REDACTED = "<redacted>"

# How the name of a credential ends, once it is in lower case and has only its letters.
_CREDENTIAL = re.compile(
    r"""(password|passwd|passphrase|pwd|dbpass|bearer|secret|authorization|credential|cookie|connectionstring
    |(api|access|secret|private|account|subscription|auth|encryption|signing|wandb|openai|anthropic)key(id)?
    |(hub|hf|huggingface|auth|access|api|bearer|session|refresh|security|sas|github|wandb)token
    )s?$""",
    re.VERBOSE,
)
_CREDENTIAL_STEM = re.compile("pass|pwd|bearer|secret|auth|credential|cookie|connection|key|token")
"""Each such name holds one of these, and most other text does not."""
_SPECIAL_TOKEN = re.compile(r"(?:^|[\W_])(?:pad|eos|bos|unk|sep|cls|mask|eot|start|end|stop)_token$")
_OF_A_TOKENIZER = re.compile(
    r"(?:^|[./])(?:vocab\w*|tokens|merges|\w*(?:added|special)_tokens\w*|chat_template\w*|id2label)"
    r"(?:[.@ ]|$)"
)
_PLACE = re.compile(r"(?:\.[0-9]+|@\w+| \[[^\]]*\])+$")
_WORD = re.compile(r".{0,4}|\W?[^\W\d_][^A-Z0-9]{0,15}|\s*[<\[].*[>\]]\s*", re.DOTALL)
_NO_CREDENTIAL = re.compile(r"|none|null|true|false|<redacted(-\w+)?>", re.IGNORECASE)

_TOKEN_SHAPES = (
    r"(?:hf|api_org)_[A-Za-z0-9]{30,}",
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}",
    r"sk-(?:(?:proj|ant|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{32,})",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[\w-]{35}|ya29\.[\w-]{20,}",
    r"xox[abprs]-[\w-]{10,}|wandb_v1_\w{30,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",
    r"(?<=Bearer )(?=[\w.~+/-]*[0-9])[\w.~+/-]{8,}=*",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?",
)
_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(_TOKEN_SHAPES)})")
_TOKEN_STARTS = (
    *("hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "sk-"),
    *("AKIA", "ASIA", "AIza", "ya29.", "xox", "wandb_v1_", "eyJ", "Bearer ", "-----BEGIN"),
)
"""Looking for these first is far quicker than the pattern."""

_QUERY_PARAMETER = re.compile(r"([?#&;])([^=&;#?]*)(=[^&;#]*)?")
_SIGNING_PARAMETER = re.compile(r"(sig|signature|token|key|keypairid|auth|jwt|code|policy|hmac|pwd)$")

# `name=`, `"name": `, `--name ` and `"--name", `. Quotes are escaped where JSON is held inside JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<flag>--?)?(?P<name>[A-Za-z_][\w.-]*+)(?P<quote>\\*['"])?
    (?P<sign>[ \t]*[=:](?!=)[ \t]*|(?(flag)(?:,\s*|[ \t]+)(?!\\*['"]?--)|(?!)))""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(?P<quote>\\*+['"])(?P<value>(?:\\.|[^\\\n])*?)(?:(?P=quote)|$)""", re.MULTILINE)
_LISTED = re.compile(r"\[[^\[\]{}]*\]")
_BARE = re.compile(
    r"""(?P<value>(?:(?:Bearer|Basic|Token)[ ])?[^\s'"\\{\[]\S*?)
    (?=[,;)}\]]{0,4}(?:\s|$)|\\*['"](?!\w)|\\n|[&;,][\w-]+=|[,}]\\*")""",
    re.VERBOSE,
)
_FLAG_OR_VARIABLE = re.compile(r"--?[A-Za-z][\w-]*|[A-Z]+(_[A-Z]+)+")
_LATER_ITEM = re.compile(r".*\.[1-9][0-9]*", re.DOTALL)
_ECHOED_QUERY = re.compile(r"""\?[\w-]+=[^\s'"]*""")
_SHORTEST_ECHO = 4
_LONGEST_NAME = 200


def without_secrets(text: str) -> str:
    """Return text to show: without well-known tokens, or any URL's user, password, query and fragment."""
    return _without_tokens(without_ranges(text, _url_ranges(text)))


def path_without_secrets(path: str) -> str:
    """Do the same for text that is known to be one path or URL, which then does not end at a space."""
    return without_secrets(f"`{path}`")[1:].removesuffix("`")


def secret_ranges(text: str) -> list[Range]:
    """Return where the secrets of a text lie, in order."""
    return merged([*_url_ranges(text), *(token.span() for token in _TOKEN.finditer(text))])


def redacted_values(values: Mapping[str, T]) -> dict[str, T | str]:
    """Return what a snapshot keeps of its plain values. In a list, one item may be the name of the next."""
    kept: dict[str, T | str] = {}
    previous = None
    for name, value in values.items():
        kept[name] = value
        if isinstance(value, str):
            kept[name] = redacted_value(name, value)
            if isinstance(previous, str) and _names_next_item(previous, name):
                kept[name] = REDACTED if previous.startswith("-") else _if_no_word(value)
        previous = value
    return kept


def _names_next_item(previous: str, name: str) -> bool:
    """Tell whether an item names the next, as `--hub_token` does in a command line, or `HF_TOKEN` in a pair.

    A list of words is left alone.
    """
    is_a_name = _FLAG_OR_VARIABLE.fullmatch(previous) is not None
    return is_a_name and _LATER_ITEM.fullmatch(name) is not None and _name_kind(previous) == "sure"


def redacted_value(name: str, text: str) -> str:
    """Return what a snapshot keeps of a plain value that is text.

    All but its credentials stays, to be compared.
    """
    kept = _hidden(name, text) or _without_assigned(without_credentials(text))
    return text if kept == text or _OF_A_TOKENIZER.search(name) else kept


def without_credentials(text: str) -> str:
    """Work as `without_secrets` does, but let a URL keep the parts of its query that grant nothing."""
    if urls := list(urls_in(text)):
        for start, end in reversed(merged(url.query for url in urls)):
            text = text[:start] + _QUERY_PARAMETER.sub(_unsigned, text[start:end]) + text[end:]
        text = without_ranges(text, merged(url.user for url in urls_in(text)))
    return _without_tokens(text)


def without_echoes(reply: str, url: str) -> str:
    """A server or a client may repeat a credential that it was given, outside of any URL."""
    # After a redirect, an echoed query may be one that we never saw.
    reply = _ECHOED_QUERY.sub("", without_secrets(reply))
    given = {*_url_credentials(url), *_environment_credentials()}
    spellings = {spelling for text in given for spelling in (text, unquote(text), quote(text, safe=""))}
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) >= _SHORTEST_ECHO:
            reply = reply.replace(spelling, REDACTED)
    return reply


def _url_ranges(text: str) -> list[Range]:
    return merged(part for url in urls_in(text) for part in (url.user, url.query))


def _url_credentials(url: str) -> Iterator[str]:
    """Yield a URL's credentials, in pieces too, since a client cuts a password at a character that it does
    not expect.
    """
    for parts in urls_in(url):
        user = url[slice(*parts.user)].removesuffix("@")
        if user:
            login = unquote(user if ":" in user else f"{user}:")
            yield base64.b64encode(login.encode(errors="replace")).decode()
        password = user.partition(":")[2] or user
        yield from (password, *re.split(r"[/?#@:\s\[\]]", password))
        for parameter in _QUERY_PARAMETER.finditer(url[slice(*parts.query)]):
            yield parameter[3][1:] if parameter[3] else parameter[2]


def _environment_credentials() -> Iterator[str]:
    for name, value in os.environ.items():
        if _hidden(name, value) is not None:
            yield value


def _without_tokens(text: str) -> str:
    may_hold_one = any(start in text for start in _TOKEN_STARTS)
    return _TOKEN.sub(REDACTED, text) if may_hold_one else text


def _unsigned(parameter: re.Match[str]) -> str:
    sign, name, value = parameter.groups()
    if value is None:
        return sign + _if_no_word(name)
    letters = _letters(name)
    if _SIGNING_PARAMETER.search(letters) or _CREDENTIAL.search(letters):
        return f"{sign}{name}={REDACTED}"
    return f"{sign}{name}={_if_no_word(value[1:])}"


def _without_assigned(text: str) -> str:
    """Hide the credentials that JSON, YAML, headers and command lines assign to a name."""
    if not _CREDENTIAL_STEM.search(text.lower()):
        return text
    pieces = []
    done = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() < done or _name_kind(assignment["name"]) is None:
            continue
        for found in _assigned_values(assignment):
            value = found["value"]
            hidden = _if_no_word(value) if _is_prose(assignment) else _hidden(assignment["name"], value)
            if hidden is not None:
                pieces += [text[done : found.start("value")], hidden]
                done = found.end("value")
    return "".join([*pieces, text[done:]])


def _assigned_values(assignment: re.Match[str]) -> list[re.Match[str]]:
    text = assignment.string
    if listed := _LISTED.match(text, assignment.end()):
        return list(_QUOTED.finditer(text, *listed.span()))
    if quoted := _QUOTED.match(text, assignment.end()):
        return [quoted]
    if assignment["quote"]:
        return []  # In JSON it is no text. A vocabulary has a number for the word "password".
    bare = _BARE.match(text, assignment.end())
    return [bare] if bare else []


def _is_prose(assignment: re.Match[str]) -> bool:
    """Tell whether this is a sentence, such as "tell me the secret: apples"."""
    before = assignment.string[max(0, assignment.start() - 2) : assignment.start()]
    is_a_word = assignment["name"].isalpha() and not assignment["quote"]
    return is_a_word and ":" in assignment["sign"] and before[:1].isalpha() and before[1:] == " "


def _hidden(name: str, text: str) -> str | None:
    """Return what stands for the text, if its name shows it to be a credential."""
    kind = _name_kind(name)
    if kind is None or _NO_CREDENTIAL.fullmatch(text):
        return None
    if kind == "sure":
        return REDACTED
    return None if _WORD.fullmatch(text) else _if_no_word(text)


def _name_kind(name: str) -> str | None:
    """A bare `token`, or what lies under `credentials`, is doubtful: it may be a setting."""
    name = name[-_LONGEST_NAME:].lower()
    if not _CREDENTIAL_STEM.search(name):
        return None
    name = _PLACE.sub("", name)
    letters = _letters(name)
    if _CREDENTIAL.search(letters):
        return "sure"
    if letters.endswith("auth"):
        return "doubtful"
    if letters.endswith("token"):
        return None if _SPECIAL_TOKEN.search(name) else "doubtful"
    parents = name.split(".")[-3:-1]
    return "doubtful" if any(_CREDENTIAL.search(_letters(parent)) for parent in parents) else None


def _if_no_word(text: str) -> str:
    """Text that may be a setting or a credential leaves a short digest, so that a change still shows."""
    if _WORD.fullmatch(text):
        return text
    import hashlib  # It loads OpenSSL, which few runs need.

    return f"<redacted-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())
