"""Shows an answer in a terminal as it is written, and erases what is retracted."""

import os
from bisect import bisect_left
from collections.abc import Callable
from os.path import commonprefix
from typing import TextIO

from pykls.cli.terminal.printing import dimmed, printable
from pykls.cli.terminal.wrapping import Wrapper, advance

_ERASE_BELOW = "\x1b[J"
_SCROLLED_AWAY = "[the text above was rewound; here is what is kept]"


class Screen:
    """Follows the rows that the text takes, whether we broke a line or the terminal did.

    A status line under the answer says what is going on.
    """

    def __init__(
        self, stream: TextIO, size: Callable[[], os.terminal_size], wraps: bool = True
    ) -> None:
        self._stream = stream
        self._size = size
        self._wrapper = Wrapper() if wraps else None
        self._text = ""
        self._drawn = ""  # the same, with our line breaks
        self._dim_chars = 0
        self._columns = size().columns
        self._row_starts = [0]  # where in the text each row begins
        self._status = ""
        self._drawn_status = ""

    def become(self, text: str, dim_chars: int = 0, status: str = "") -> None:
        """The first `dim_chars` are reasoning."""
        unchanged = len(self._text)
        if not text.startswith(self._text):
            unchanged = len(commonprefix([self._text, text]))  # noqa: RUF071 (these are not paths)
        if dim_chars != self._dim_chars:
            unchanged = min(unchanged, dim_chars, self._dim_chars)
        self._dim_chars, self._status = dim_chars, status
        self._show(text, unchanged)

    def finish(self) -> None:
        self.become(self._text, self._dim_chars)
        if not self._text.endswith("\n"):
            self._stream.write("\n")
        self._stream.flush()

    def _show(self, text: str, unchanged: int) -> None:
        columns, lines = self._size()
        if columns != self._columns:  # the terminal has wrapped each line anew
            self._columns, self._row_starts = columns, [0]
            self._lay_out()
        self._text = text
        if self._wrapper:
            text, unchanged = self._wrapper.wrap(text, unchanged, columns)

        below = len(self._row_starts) - 1 + -(-len(self._drawn_status) // columns)
        row = self._row_to_redraw(unchanged, highest=below - lines + 1)
        output = "\r" + (f"\x1b[{below - row}A" if below > row else "") + _ERASE_BELOW
        if below - row >= lines:
            # The cursor cannot go back into the scrollback.
            output += dimmed(_SCROLLED_AWAY) + "\n"
            row = 0
        del self._row_starts[row + 1 :]
        start = self._row_starts[row]
        if reasoning := text[start : self._dim_chars]:
            output += dimmed(printable(reasoning))
        output += printable(text[start + len(reasoning) :])
        self._drawn, self._drawn_status = text, self._status[: columns - 1]
        self._lay_out()
        if self._drawn_status:
            output += "\n" + dimmed(self._drawn_status)
        self._stream.write(output)
        self._stream.flush()

    def _row_to_redraw(self, unchanged: int, highest: int) -> int:
        """The first row of the line that changes, or else the row itself.

        A terminal forgets that two rows are one line when the second is erased.
        """
        starts = self._row_starts
        line_start = self._drawn.rfind("\n", 0, unchanged) + 1
        first = bisect_left(starts, line_start)
        # A wrapped row exists only while it holds something.
        return first if first >= highest else max(first, bisect_left(starts, unchanged) - 1)

    def _lay_out(self) -> None:
        column = 0
        for index in range(self._row_starts[-1], len(self._drawn)):
            if self._drawn[index] == "\n":
                self._row_starts.append(index + 1)
                column = 0
                continue
            column, begins_row = advance(column, self._drawn[index], self._columns)
            if begins_row:
                self._row_starts.append(index)
