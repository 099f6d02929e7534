"""Shows an answer in a terminal as it is written, and erases what is retracted."""

import os
from collections.abc import Callable
from typing import TextIO

from wcwidth import wcwidth

from pykls.cli.terminal.printing import dimmed, printable

_TAB_STOP = 8
_ERASE_BELOW = "\x1b[J"
_SCROLLED_AWAY = "[the text above was rewound; here is what is kept]"


class Screen:
    """The terminal wraps lines itself, so that they can be copied whole. We follow where it does.

    A status line under the answer says why text was erased.
    """

    def __init__(self, stream: TextIO, size: Callable[[], os.terminal_size]) -> None:
        self._stream = stream
        self._size = size
        self._text = ""
        self._dim_chars = 0
        self._columns = size().columns
        self._row_starts = [0]  # where in the text each row begins
        self._status = ""
        self._status_shown = False

    def append(self, text: str, dim_chars: int | None = None) -> None:
        """The first `dim_chars` of the whole answer are reasoning."""
        unchanged = len(self._text)
        if dim_chars is not None and dim_chars != self._dim_chars:
            unchanged = min(unchanged, dim_chars, self._dim_chars)
            self._dim_chars = dim_chars
        self._show(self._text + text, unchanged)

    def retract(self, chars: int) -> None:
        kept = len(self._text) - chars
        self._show(self._text[:kept], unchanged=kept)

    def set_status(self, status: str) -> None:
        self._status = status
        self.append("")

    def finish(self) -> None:
        self.set_status("")
        if not self._text.endswith("\n"):
            self._stream.write("\n")
        self._stream.flush()

    def _show(self, text: str, unchanged: int) -> None:
        """Draw again from the last row that begins before the first change."""
        columns, lines = self._size()
        if columns != self._columns:
            self._columns, self._row_starts = columns, [0]
            self._lay_out(self._text)
        rows_up = int(self._status_shown)
        while len(self._row_starts) > 1 and not self._begins_row(self._row_starts[-1], unchanged):
            self._row_starts.pop()
            rows_up += 1

        output = "\r" + (f"\x1b[{rows_up}A" if rows_up else "") + _ERASE_BELOW
        if rows_up >= lines:
            # The cursor cannot go back into the scrollback.
            output += dimmed(_SCROLLED_AWAY) + "\n"
            self._row_starts = [0]
        start = self._row_starts[-1]
        if reasoning := text[start : self._dim_chars]:
            output += dimmed(printable(reasoning))
        output += printable(text[start + len(reasoning) :])
        self._text = text
        self._lay_out(text)
        self._status_shown = bool(self._status)
        if self._status:
            output += "\n" + dimmed(self._status[: columns - 1])
        self._stream.write(output)
        self._stream.flush()

    def _begins_row(self, start: int, unchanged: int) -> bool:
        # A wrapped row exists only while it holds something.
        return start < unchanged or (start == unchanged and self._text[start - 1] == "\n")

    def _lay_out(self, text: str) -> None:
        column = 0
        for index in range(self._row_starts[-1], len(text)):
            if text[index] == "\n":
                self._row_starts.append(index + 1)
                column = 0
                continue
            if text[index] == "\t":  # a tab stops at the last column, and never wraps
                next_stop = column + _TAB_STOP - column % _TAB_STOP
                column = max(column, min(next_stop, self._columns - 1))
                continue
            width = sum(max(0, wcwidth(char)) for char in printable(text[index]))
            if column + width > self._columns:
                self._row_starts.append(index)
                column = 0
            column += width
