"""This colours statements as they are typed."""

from __future__ import annotations

from collections.abc import Callable

from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples, split_lines
from prompt_toolkit.lexers import Lexer
from prompt_toolkit.styles import Style

from tensorql.language.completion import lexemes
from tensorql.language.grammar import keywords

# The terminal's own palette, so that it reads on a light background and on a dark one.
STYLE = Style.from_dict(
    {
        "prompt": "bold",
        "tql-keyword": "ansigreen bold",
        "tql-string": "ansiyellow",
        "tql-open": "ansiyellow",
        "tql-number": "ansicyan",
        "tql-parameter": "ansimagenta",
        "tql-comment": "ansibrightblack italic",
        "completion-menu": "bg:#303540 #e6e6e6",
        "completion-menu.meta.completion": "bg:#303540 #9aa3b2",
        "completion-menu.completion.current": "noreverse bg:#3b6fd4 #ffffff",
        "completion-menu.meta.completion.current": "bg:#3b6fd4 #ffffff",
    }
)


class StatementLexer(Lexer):
    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        reserved = set(keywords().values())
        fragments: StyleAndTextTuples = [
            (f"class:tql-{'keyword' if piece.lower() in reserved else kind}", piece)
            for kind, piece in lexemes(document.text)
        ]
        lines = list(split_lines(fragments))
        return lambda number: lines[number] if number < len(lines) else []
