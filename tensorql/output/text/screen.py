"""Text is drawn on a terminal of some width, or on a pipe. This is cheaper to load and to use than rich."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from tensorql.core.records import dataclass
from tensorql.core.statuses import BROKEN_STATUSES

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36", "alarm": "1;31"}
STATUS_STYLES = {
    **dict.fromkeys(BROKEN_STATUSES, "alarm"),
    "differs": "yellow",
    "close": "cyan",
    "equal": "green",
}


@dataclass(frozen=True)
class Screen:
    width: int | None = None
    """`width` is None where nothing may be shortened or wrapped."""
    color: bool = False

    def paint(self, text: str, style: str | int | None) -> str:
        """`style` is a name, or a number of the 256-colour palette."""
        if not self.color or style is None or not text:
            return text
        return f"\x1b[{_CODES[style] if isinstance(style, str) else f'38;5;{style}'}m{text}\x1b[0m"

    def wrap(self, text: str, indent: int = 0) -> list[str]:
        margin = " " * indent
        if self.width is None:
            return [margin + text]
        return [margin + line for line in wrapped(text, self.width - indent)]

    def flow(self, phrases: Sequence[tuple[str, str | int | None]], separator: str) -> list[str]:
        """Put styled phrases in a row, with line breaks between phrases where that is enough."""
        lines: list[str] = []
        used = 0
        for phrase, style in phrases:
            if lines and (self.width is None or used + len(separator) + width_of(phrase) <= self.width):
                lines[-1] += self.paint(separator, "dim") + self.paint(phrase, style)
                used += len(separator) + width_of(phrase)
            else:
                parts = self.wrap(phrase)
                lines += [self.paint(part, style) for part in parts]
                used = width_of(parts[-1])
        return lines


def width_of(text: str) -> int:
    if text.isascii() or text.replace("…", "").isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def padded(text: str, width: int, right: bool = False) -> str:
    width += len(text) - width_of(text)
    return text.rjust(width) if right else text.ljust(width)


def wrapped(text: str, width: int) -> list[str]:
    width = max(width, 8)
    if width_of(text) <= width:
        return [text]
    for characters in range(width, width // 2 - 1, -1):  # Some letters are two cells wide.
        lines = textwrap.wrap(text, characters, break_on_hyphens=False) or [""]
        if max(map(width_of, lines)) <= width:
            break
    return lines
