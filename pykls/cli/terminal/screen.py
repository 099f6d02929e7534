"""Shows an answer in a terminal as it is written, and erases what is retracted."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TextIO

from rich.cells import get_character_cell_size

from pykls.cli.terminal.markdown import JSON, Document, Line, as_markdown, as_thought
from pykls.cli.terminal.printing import dimmed

# From the second column, because tmux takes an erase from the corner as a page to keep.
_ERASE_BELOW = "\r\x1b[K\x1b[C\x1b[J\r"
_SCROLLED_AWAY = "[the text above is out of date; here is what is kept]"
_TAB_STOP = 8
_DRAWING_SHARE = 0.05  # of the time, so that a long table cannot slow the model down
_SAVED_SECONDS = 4  # whose share may be spent at once, as on loading a lexer
_PAUSE_SECONDS = 2.0  # after which a still screen looks like a hang


class Screen:
    """Redraws from the first line that changed. A status under the answer says what is going on."""

    def __init__(
        self, stream: TextIO, size: Callable[[], os.terminal_size], is_json: bool = False
    ) -> None:
        self._stream = stream
        self._size = size
        self._thought = Document(as_thought)
        self._reply = Document(as_markdown, JSON if is_json else None)
        self._wanted = ("", "", "")
        self._drawn: list[Line] = []
        self._gone = 0  # how many of them have scrolled out of the cursor's reach
        self._resting_until = 0.0
        self._told_at = time.perf_counter()
        self._lock = threading.Lock()

    @contextmanager
    def live(self, activity: Callable[[], str]) -> Iterator[None]:
        """During a pause, the status says what takes so long. In the end, the text alone stays."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(_PAUSE_SECONDS / 2):
                with self._lock, suppress(OSError):
                    paused = time.perf_counter() - self._told_at
                    if paused > _PAUSE_SECONDS and not is_over.is_set():
                        self._draw(*self._wanted[:2], f"[{activity()}; {paused:.0f} s]")
                        self._resting_until = 0.0

        try:
            threading.Thread(target=watch, daemon=True).start()
            yield
        finally:
            is_over.set()
            with self._lock:
                self.finish()

    def become(self, reply: str, thought: str = "", status: str = "") -> None:
        """A rewind or a new status shows at once. More text may wait for a later call."""
        with self._lock:
            before, self._wanted = self._wanted, (reply, thought, status)
            self._told_at = time.perf_counter()
            has_only_grown = reply.startswith(before[0]) and status == before[2]
            if not has_only_grown or self._told_at >= self._resting_until:
                began = time.thread_time()  # which leaves out waits for a terminal that is paused
                self._draw(*self._wanted)
                spent = time.thread_time() - began
                since = max(self._resting_until, time.perf_counter() - _SAVED_SECONDS)
                self._resting_until = since + spent / _DRAWING_SHARE

    def finish(self) -> None:
        self._draw(*self._wanted[:2], status="", is_final=True)

    def _draw(self, reply: str, thought: str, status: str, is_final: bool = False) -> None:
        columns, height = self._size()
        settled, fresh = self._thought.lines(thought, columns)
        if reply:
            above = settled + fresh + [Line("", "")] * bool(thought)
            settled, fresh = self._reply.lines(reply, columns)
            settled = above + settled
        lines = settled + fresh + (as_thought(status, None, columns)[0] if status else [])

        drawn, output = self._drawn, ""
        gone = max(self._gone, len(drawn) - _fitting(drawn, columns, height - 1))
        # The cursor cannot go back into the scrollback.
        is_stale = lines[:gone] != drawn[:gone]
        if not is_final:
            # So a table whose columns may yet widen shows only as much as the window holds.
            start = max(len(settled), 0 if is_stale else gone)
            lines[start:] = _last_rows(lines[start:], columns, height - 1)
        same, most = gone, 0 if is_stale else min(len(lines), len(drawn))
        while same < most and lines[same] == drawn[same]:
            same += 1
        if up := sum(len(_rows(line.plain, columns)) for line in drawn[same:]):
            output += f"\x1b[{up}A"
        output += _ERASE_BELOW
        if is_stale:
            output += dimmed(_SCROLLED_AWAY) + "\n"
            same = gone = 0
        output += "".join(line.styled + "\n" for line in lines[same:])
        self._drawn, self._gone = lines, gone
        self._stream.write(output)
        self._stream.flush()


def _fitting(lines: list[Line], columns: int, room: int) -> int:
    """How many of the last lines fit into this many rows."""
    for count, line in enumerate(reversed(lines)):
        room -= len(_rows(line.plain, columns))
        if room < 0:
            return count
    return len(lines)


def _last_rows(lines: list[Line], columns: int, room: int) -> list[Line]:
    first = len(lines) - _fitting(lines, columns, room)
    if first == 0:
        return lines
    room -= sum(len(_rows(line.plain, columns)) for line in lines[first:])
    part = _rows(lines[first - 1].plain, columns)[-room:] if room > 0 else []
    return [Line(row, row) for row in part] + lines[first:]


@lru_cache(512)
def _rows(line: str, columns: int) -> list[str]:
    """As the terminal wraps it."""
    rows, column = [""], 0
    for char in line:
        if char == "\t":  # a tab stops at the last column, and never wraps
            column = max(column, min(column + _TAB_STOP - column % _TAB_STOP, columns - 1))
        elif (column := column + get_character_cell_size(char)) > columns:
            rows.append("")
            column = get_character_cell_size(char)
        rows[-1] += char
    return rows
