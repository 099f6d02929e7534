"""The live display, read back through a terminal emulator."""

import io
import os
import textwrap

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcwidth import wcwidth

from pykls.cli.terminal.printing import printable
from pykls.cli.terminal.screen import Screen
from pykls.cli.terminal.wrapping import Wrapper

COLUMNS = 12


class Emulator(pyte.Screen):
    """At the right edge it acts as tmux does, where pyte has ways of its own."""

    def draw(self, data):
        for char in data:
            if wcwidth(char) == 2 and self.cursor.x == self.columns - 1:
                self.cursor.x += 1
            super().draw(char)

    def tab(self):
        if self.cursor.x < self.columns:
            super().tab()


def emulate(output, lines):
    terminal = Emulator(COLUMNS, lines)
    pyte.Stream(terminal).feed(output.replace("\n", "\r\n"))
    return "\n".join(row.rstrip() for row in terminal.display).rstrip()


def wrapped(text):
    return printable(Wrapper().wrap(text, 0, COLUMNS)[0])


def new_screen(lines):
    stream = io.StringIO()
    return Screen(stream, lambda: os.terminal_size((COLUMNS, lines))), stream


WORDS = ["a", " ", "word ", "twelve chars", "thirteenchars", "é", "你好", "x\t", "   "]
PIECES = st.sampled_from([*WORDS, "\n", "\n\n", "\n```", "\x1b[2J", "\r"])
EDITS = st.one_of(PIECES, PIECES, st.integers(1, 30), st.booleans())


def test_reasoning_is_dimmed_from_when_it_is_known_until_it_ends(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, stream = new_screen(lines=9)
    for text, dim_chars in [("<t", 0), ("", 0), ("hm", 2), ("hm ok", 2)]:
        screen.become(text, dim_chars)
    assert stream.getvalue().endswith("\x1b[2mhm\x1b[0m ok")
    assert emulate(stream.getvalue(), 9) == "hm ok"


@given(st.lists(EDITS, max_size=40))
def test_the_terminal_ends_up_as_if_only_the_kept_text_was_printed(edits):
    (screen, stream), text, status = new_screen(lines=100), "", ""
    for edit in edits:
        if isinstance(edit, str):
            text += edit
        elif isinstance(edit, bool):
            status = "a status too long for one row" * edit
        elif edit <= len(text):
            text = text[:-edit]
        screen.become(text, status=status)
    screen.finish()
    shown = emulate("> earlier\n" + stream.getvalue(), 100)
    assert shown == emulate("> earlier\n" + wrapped(text), 100)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two three four five", "one two|three four|five"),
        ("twelve chars and more", "twelve chars|and more"),
        ("twelve chars   \n  indented one", "twelve chars|  indented|one"),
        ("see https://example.org/a/b ok then go", "see|https://example.org/a/b|ok then go"),
        ("안녕 하세요 여러분", "안녕 하세요|여러분"),
        ("1. 你好你好你好你好", "1. 你好你好你好你好"),
        ("```\nx = one + two + 3\n```\nand so it goes", "```|x = one + two + 3|```|and so it|goes"),
        ("````\n```\nx = one + two + 3", "````|```|x = one + two + 3"),
        ("```a```\nand so it goes", "```a```|and so it|goes"),
    ],
)
def test_lines_break_between_words_but_not_in_code_or_a_long_word(text, lines):
    assert wrapped(text).split("\n") == lines.split("|")


@given(st.lists(st.text("abc", min_size=1, max_size=COLUMNS), min_size=1))
def test_words_that_fit_are_laid_out_as_textwrap_does(words):
    assert wrapped(" ".join(words)) == textwrap.fill(" ".join(words), COLUMNS)


def test_a_rewind_after_a_resize_erases_the_rows_that_the_terminal_has_made():
    stream, size = io.StringIO(), [20, 50]
    screen = Screen(stream, lambda: os.terminal_size(size))
    screen.become("kept\nagain again again again again")
    size[0], already = COLUMNS, len(stream.getvalue())
    screen.become("kept\n")
    screen.become("kept\none two three")
    reflowed = "> earlier\nkept\nagain again again\nagain again"
    assert emulate(reflowed + stream.getvalue()[already:], 50) == "> earlier\nkept\none two\nthree"


def test_wide_characters_take_two_columns():
    screen, stream = new_screen(lines=10)
    screen.become("ok\n" + "你好" * 7)
    screen.become("ok\n你")
    assert emulate(stream.getvalue(), 10) == "ok\n你"


def test_the_status_stays_under_the_text():
    screen, stream = new_screen(lines=10)
    screen.become("one", status="why")
    screen.become("one two three four", status="why")
    assert emulate(stream.getvalue(), 10) == "one two\nthree four\nwhy"


def test_a_rewind_past_the_top_of_the_screen_shows_the_kept_text_again():
    screen, stream = new_screen(lines=10)
    screen.become("kept\n" + "again\n" * 30)
    screen.become("kept\n")
    shown = emulate(stream.getvalue(), 10)
    assert shown.startswith("[the text")
    assert shown.endswith("]\nkept")


def test_no_control_character_but_line_feed_and_tab_gets_through():
    everything = printable("".join(map(chr, range(0x100))))
    assert {char for char in everything if char < " " or "\x7f" <= char < "\xa0"} == {"\n", "\t"}
