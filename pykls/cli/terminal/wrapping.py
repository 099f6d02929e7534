"""Breaks a terminal's lines between words."""

from itertools import chain

import regex
from rich.console import Console
from rich.text import Text

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}，。、：；！？）"  # noqa: RUF001
# rich breaks only at spaces. This one has no width, and `printable` lets none through.
BREAK = "\x1f"
_MAY_BREAK = regex.compile(rf"(?<=[{UNSPACED}])(?=[\w--\p{{M}}])", regex.V1)

CONSOLE = Console(legacy_windows=False)  # it lays text out, and never prints


def breakable(text: str) -> str:
    """Scripts without spaces may break before any letter."""
    return _MAY_BREAK.sub(BREAK, text)


def wrapped(text: Text, columns: int) -> list[Text]:
    """A word that is wider than the window is left to the terminal, so it can be copied whole."""
    words = regex.finditer(rf"[^\s{BREAK}]{{{columns + 1},}} *", text.plain)
    lines: list[Text] = []
    for index, part in enumerate(text.divide(chain.from_iterable(each.span() for each in words))):
        if index % 2:
            lines.append(part)
        elif part.plain.strip():
            lines += part.wrap(CONSOLE, columns)
    for line in lines:
        line.rstrip()
    return lines or [Text()]


def filled(text: str, columns: int) -> str:
    lines = (row for line in text.split("\n") for row in wrapped(Text(breakable(line)), columns))
    return "\n".join(line.plain for line in lines).replace(BREAK, "")
