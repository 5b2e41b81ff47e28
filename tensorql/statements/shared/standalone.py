"""A statement that a report offers must run by itself, without the script's parameters and `let` names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from itertools import count
from numbers import Real

from tensorql.core.records import dataclass
from tensorql.core.secrets import without_secrets
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder, Definitions

_WORD = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|(?:#|--(?!\S)).*|(?i:\bin\s*)?\$\w+|\w+"""
)
_numbers = count()


@dataclass(frozen=True)
class Scope:
    """A `Scope` is what the words of one statement stood for. It holds on to no tensors."""

    parameters: Mapping[str, object]
    """`parameters` has None for a value that no text can stand for."""
    lets: Mapping[str, Definitions | None]
    is_strict: bool

    @staticmethod
    def of(statement: ast.Statement, binder: Binder) -> Scope:
        parameters = {name: _plain(value) for name, value in binder.parameters.items()}
        for node in ast.walk(statement) if parameters else ():
            if isinstance(node, ast.Parameter) and (meant := _source_of(node, binder)):
                parameters[node.name] = meant
        lets = {name: let.definitions for name, let in binder.lets.items()}
        return Scope(parameters, lets, bool(binder.settings.get("strict")))

    def standalone(self, text: str) -> str | None:
        """Return a script that does what `text` did here, or None if that needs a Python object."""
        definitions = self.definitions(text) or {}
        # Strict mode can change a verdict, and the command line refuses it without a gate.
        words = {word.lower() for statement, _ in definitions.values() for word in _WORD.findall(statement)}
        statements = []
        was_strict = False
        for _, (statement, is_strict) in sorted(definitions.items()):
            if is_strict != was_strict and "expect" in words:
                statements.append(f"set strict = {str(is_strict).lower()}")
            statements.append(statement)
            was_strict = is_strict
        return ";\n".join(statements) or None

    def definitions(self, text: str) -> Definitions | None:
        """Return `text` with its parameters spelled out, after the `let` statements that it rests on."""
        words = {word[0]: self._spelled(word[0]) for word in _WORD.finditer(text)}
        found: Definitions = {}
        for spelled in words.values():
            needed = None if spelled is None else self.lets.get(spelled.strip("'\"`"), {})
            if needed is None:
                return None
            found |= needed
        statement = _WORD.sub(lambda word: words[word[0]] or "", text)
        return found | {next(_numbers): (statement, self.is_strict)}

    def _spelled(self, word: str) -> str | None:
        """A step names a parameter in quotes, and `in` takes a list in parentheses."""
        before, _, name = word.strip("'\"").rpartition("$")
        if "$" not in word or before.strip().lower() not in ("", "in") or name not in self.parameters:
            return word
        value = self.parameters[name]
        if isinstance(value, list):
            items = ", ".join(unparse_source(ast.Literal(item)) for item in value)
            return f"{before}({items})" if before else f"[{items}]"
        if value is None:
            return None
        if isinstance(value, values.Argument):
            value = value.typed()
        return before + unparse_source(value if isinstance(value, ast.Name) else ast.Literal(value))


def name_in_steps(node: ast.Node, binder: Binder) -> str | None:
    """Return what `tensor(…, snapshot=…)` can call a snapshot.

    A view has no such name, nor has a signed URL.
    """
    match node:
        case ast.Name(name):
            return name
        case ast.Literal(str() as path) if not _is_name(path, binder) and without_secrets(path) == path:
            return path
        case ast.Parameter(name):
            text = _plain(values.parameter_value(node, binder.parameters))
            return str(text) if isinstance(text, str) and text else f"${name}"
    return None


def spelled_source(node: ast.Node, binder: Binder) -> str:
    """Spell a source as a statement to paste would, with a path or a name in place of a parameter."""
    if isinstance(node, ast.Parameter) and (meant := _source_of(node, binder)):
        return unparse_source(meant if isinstance(meant, ast.Name) else ast.Literal(meant))
    return node.span.text if node.span and not isinstance(node, ast.View) else unparse_source(node)


def _source_of(node: ast.Parameter, binder: Binder) -> ast.Name | str | None:
    """Return the name or the path that a parameter gives, if it gives one that may be shown."""
    given = values.parameter_value(node, binder.parameters)
    text = _plain(given)
    if not isinstance(text, str):
        return None
    return ast.Name(str(text)) if isinstance(given, str) and _is_name(text, binder) else str(text)


def _is_name(text: str, binder: Binder) -> bool:
    return text in binder.lets or text in binder.store


def _plain(value: object) -> object:
    if isinstance(value, list | tuple | set | range):
        is_flat = len(value) > 0 and all(isinstance(item, str | int | float) for item in value)
        return list(value) if is_flat else None
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, str):
        return value if without_secrets(value) == value else None
    if isinstance(value, Real):
        return value if isinstance(value, int) else float(value)
    return None
