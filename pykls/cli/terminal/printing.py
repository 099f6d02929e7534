"""Writes text so that a terminal takes none of it as a command."""

import os
import shutil
import sys
import textwrap
from typing import TextIO

CUT_SHORT = 3  # the exit status for an answer that neither the model nor the caller ended
INTERRUPTED = 130  # the exit status after Ctrl-C

_CONTROL_PICTURES = 0x2400
_HARMLESS: dict[int, int | str | None] = {
    **{code: _CONTROL_PICTURES + code for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}


def printable(text: str) -> str:
    """Show control characters as symbols. Line feeds and tabs stay, and carriage returns go."""
    return text.translate(_HARMLESS)


def can_erase(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def terminal_size(stream: TextIO) -> os.terminal_size:
    """Its own word comes first, since COLUMNS goes stale when the window is resized."""
    size = os.get_terminal_size(stream.fileno())
    return size if all(size) else shutil.get_terminal_size()


def dimmed(text: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"\x1b[2m{text}\x1b[0m"


def note(message: str, dim: bool = True) -> None:
    """Tell the user something that is not part of the result."""
    text = printable(message)
    print(dimmed(text) if dim and can_erase(sys.stderr) else text, file=sys.stderr, flush=True)


def wrapped_note(message: str, dim: bool = True) -> None:
    """A note among a chat's answers, whose lines break between words as theirs do."""
    if can_erase(sys.stderr) and 2 * len(message) > (columns := terminal_size(sys.stderr).columns):
        from pykls.cli.terminal.wrapping import filled  # rich is slow to load

        message = filled(printable(message), columns)
    note(message, dim)


def note_row(label: str, meaning: str) -> None:
    """A row of a table in ASCII. In a narrow window, the meaning goes under its label."""
    row = label + meaning
    if can_erase(sys.stderr) and len(row) > (columns := terminal_size(sys.stderr).columns):
        below = textwrap.fill(meaning, max(columns - 4, 1))
        row = f"{label.rstrip()}\n{textwrap.indent(below, '    ')}"
    note(row, dim=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
