"""The live display, read back through a terminal emulator."""

import io
import os
import textwrap
import time
from collections import Counter

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from pykls.cli.terminal import screen as screen_module
from pykls.cli.terminal.markdown import JSON, Document, as_markdown
from pykls.cli.terminal.printing import printable
from pykls.cli.terminal.screen import Screen
from pykls.cli.terminal.wrapping import filled

COLUMNS = 16
NOTICE = "[the text above"


class Emulator(pyte.HistoryScreen):
    """At the right edge it acts as tmux does, where pyte has ways of its own."""

    __getattribute__ = object.__getattribute__  # pyte's is for paging, and slow

    def draw(self, data):
        for char in data:
            if cell_len(char) == 2 and self.cursor.x == self.columns - 1:
                self.cursor.x += 1
            super().draw(char)

    def tab(self):
        if self.cursor.x < self.columns:
            super().tab()


def emulate(output, lines):
    """With the scrollback."""
    terminal = Emulator(COLUMNS, lines, history=10_000)
    pyte.Stream(terminal).feed(output.replace("\n", "\r\n"))
    rows = [*terminal.history.top, *(terminal.buffer[y] for y in range(lines))]
    return "\n".join("".join(row[x].data for x in range(COLUMNS)).rstrip() for row in rows).rstrip()


def laid_out(text, columns=COLUMNS, code=None):
    settled, fresh = Document(as_markdown, code).lines(text, columns)
    return settled + fresh


def plain(text, columns=COLUMNS, code=None):
    return "\n".join(line.plain for line in laid_out(text, columns, code))


def new_screen(lines):
    stream = io.StringIO()
    return Screen(stream, lambda: os.terminal_size((COLUMNS, lines))), stream


def stream_to(screen, text, start=0):
    for end in range(start, len(text), 3):
        screen.become(text[:end])
    screen.become(text)


@pytest.fixture(autouse=True)
def _every_frame_in_colour(monkeypatch):
    monkeypatch.setattr(screen_module, "_DRAWING_SHARE", float("inf"))
    monkeypatch.delenv("NO_COLOR", raising=False)


WORDS = ["a", " ", "word ", "sixteen of chars", "seventeen_of_them", "é", "你好", "x\t", "   "]
MARKUP = ["**", "*", "`", "\n- ", "\n# ", "\n---", "\n```", "\n```c\n/*", "|", "\na|b\n-|-\n"]
PIECES = st.sampled_from([*WORDS, *MARKUP, "\n", "\n\n", "\n|1|2", "\x1b[2J", "\r"])
EDITS = st.one_of(PIECES, PIECES, st.integers(1, 30), st.booleans())


@settings(max_examples=150)
@given(st.lists(EDITS, max_size=40), st.sampled_from([4, 8, 100]))
def test_the_terminal_ends_up_as_if_only_the_kept_text_was_printed(edits, lines):
    (screen, stream), text, status = new_screen(lines), "", ""
    for edit in edits:
        if isinstance(edit, str):
            text += edit
        elif isinstance(edit, bool):
            status = "a status too long for one row" * edit
        else:
            text = text[:-edit]
        screen.become(text, status=status)
    screen.finish()
    shown = emulate("> earlier\n" + stream.getvalue(), lines)
    if NOTICE in shown:
        assert lines < 100
        assert any(type(edit) is int for edit in edits)
        shown = "> earlier" + shown.rpartition("pt]")[2]
    assert shown == emulate("> earlier\n" + plain(text), lines)


@given(st.lists(PIECES, max_size=40), st.integers(8, 40))
def test_no_letter_or_digit_is_lost(pieces, columns):
    text = printable("".join(pieces))
    shown = plain(text, columns)
    assert Counter(filter(str.isalnum, shown)) == Counter(filter(str.isalnum, text))


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2 * 3 * 4, a*b*c, 长*宽*高, 2**3**4, x**2 + y**2",
        "(a+b)*(c+d)*(e), 5!*3!*2, $x^*$ and $y^*$, 2*-3*4",
        "a_b_c, __init__, _private_, ~5 to ~~6~~",
        "f(*args, **kwargs), *.py,*.txt, SELECT *, COUNT(*), src/*/x/*",
        r"\(a\) \[b\] \\ \* C:\_new",
        "<b>x</b> <br> <!-- y --> List<int> &amp; &#27;[2J",
        "<div>\n<script>x</script>\n</div>",
        "[bold red]x[/] [/oops] :smile:",
        "[a](https://example.org/é) ![b](c.png)\n[1]: https://example.org",
        "1. a\n1. b\n7) c\n42.\n- 5\n+ 6\n-",
        "Roses are red,\n  violets are blue\n===",
        "|x| + |y|\n|z|",
        "a | b\n-|-\n1 | |x| | 3",
    ],
)
def test_text_that_only_looks_like_markup_stays(text):
    assert plain(text, 100) == text


@pytest.mark.parametrize(
    ("text", "styled"),
    [
        ("a **b** *c*, `d*e*`", "a <1mb<0m <3mc<0m, <36md*e*<0m"),
        ("***a*** **2*3**", "<1;3ma<0m <1m2*3<0m"),
        ("这是**重点。**内容", "这是<1m重点。<0m内容"),
        ("### Title", "<1mTitle<0m"),
        ("* a", "<33m• <0ma"),
    ],
)
def test_markup_becomes_a_style(text, styled):
    assert laid_out(text, 100)[0].styled == styled.replace("<", "\x1b[")


def test_no_color_leaves_the_colours_out(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert laid_out("- `a` **b**")[0].styled == "- a \x1b[1mb\x1b[0m"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two three four five", "one two three|four five"),
        ("sixteen of chars and more", "sixteen of chars|and more"),
        ("  - one two three four", "  - one two|    three four"),
        ("> one two three four", "> one two three|> four"),
        ("see https://example.org/a/b ok then go", "see|https://example.org/a/b|ok then go"),
        ("안녕 하세요 여러분", "안녕 하세요|여러분"),
        ("a 你好你好你好你好你好", "a 你好你好你好你|好你好"),
        ("你好你好你好你好。", "你好你好你好你|好。"),
        ("```\nx = *one* + two + 3\n```\n*so*", "```|x = *one* + two + 3|```|so"),
        ("````\n```\n\tx = one + two + 3", "````|```|\tx = one + two + 3"),
        ("```a```\nand so it goes on and on", "a|and so it goes|on and on"),
    ],
)
def test_lines_break_between_words_but_not_in_code_or_a_long_word(text, lines):
    assert plain(text).split("\n") == lines.split("|")


def test_json_is_shown_as_it_is():
    text = '{"a": "**one** and `two` and three",\n\t"b": "|"}'
    assert plain(text, code=JSON) == text


def test_a_string_in_code_keeps_its_colour_over_lines():
    lines = laid_out('```python\nx = """\nif\nif\n"""\nif\n```')
    assert lines[2].styled == lines[3].styled != lines[5].styled != "if"


def test_a_table_is_drawn_and_its_cells_fold():
    assert plain("|a|n|\n|-|-:|\n|`x|y` abcdefghij|1|\n|你好|22|").split("\n") == [
        "┌─────────┬────┐",
        "│ a       │  n │",
        "├─────────┼────┤",
        "│ x|y     │  1 │",
        "│ abcdefg │    │",
        "│ hij     │    │",
        "│ 你好    │ 22 │",
        "└─────────┴────┘",
    ]


@given(st.lists(st.text("abc", min_size=1, max_size=COLUMNS), min_size=1))
def test_words_that_fit_are_laid_out_as_textwrap_does(words):
    assert filled(" ".join(words), COLUMNS) == textwrap.fill(" ".join(words), COLUMNS)


def test_reasoning_is_dimmed_from_when_it_is_known_until_it_ends():
    screen, stream = new_screen(lines=9)
    for reply, thought in [("<t", ""), ("", ""), ("", "hm"), ("ok", "hm")]:
        screen.become(reply, thought)
    assert "\x1b[2mhm\x1b[0m" in stream.getvalue()
    assert emulate(stream.getvalue(), 9) == "hm\n\nok"


def test_a_rewind_after_a_resize_erases_the_rows_that_the_terminal_has_made():
    stream, size = io.StringIO(), [20, 50]
    screen = Screen(stream, lambda: os.terminal_size(size))
    screen.become("kept\nagain again again again again")
    size[0], already = COLUMNS, len(stream.getvalue())
    screen.become("kept\n")
    screen.become("kept\none two three four")
    reflowed = "> earlier\nkept\nagain again again\nagain again\n"
    shown = emulate(reflowed + stream.getvalue()[already:], 50)
    assert shown == "> earlier\nkept\none two three\nfour"


def test_the_status_stays_under_the_text():
    screen, stream = new_screen(lines=10)
    screen.become("one", status="why")
    screen.become("one two three four", status="why")
    assert emulate(stream.getvalue(), 10) == "one two three\nfour\nwhy"


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"line {number}\n" for number in range(30)),
        "a|b\n-|-\n" + "x|y\n" * 20 + "wider|y\n",
        "**" + "word " * 60 + "end**\n",
        "```\n" + "x" * 300 + "\n",
    ],
    ids=["lines", "a table that widens", "a paragraph that turns bold", "one line of code"],
)
def test_an_answer_taller_than_the_screen_is_printed_once_and_its_end_rewinds(text):
    screen, stream = new_screen(lines=10)
    stream_to(screen, text + "\nagain\nagain\nagain")
    screen.become(text + "\nok")
    screen.finish()
    assert emulate(stream.getvalue(), 10) == emulate(plain(text + "\nok"), 10)


@pytest.mark.parametrize("steps", [[0], [24, 18]], ids=["at once", "in two steps"])
def test_a_rewind_past_the_top_of_the_screen_shows_the_kept_text_again(steps):
    screen, stream = new_screen(lines=10)
    for count in (30, *steps):
        screen.become("kept\n" + "again\n" * count)
    assert emulate(stream.getvalue(), 10).endswith("pt]\nkept" + "\nagain" * steps[-1])


def test_a_line_is_not_laid_out_again_once_the_text_has_moved_on():
    seen = Counter()

    def counting(piece, code, columns):
        seen[piece] += 1
        return as_markdown(piece, code, columns)

    document, text = Document(counting), "```python\n"
    for number in range(100):
        text += f"x = {number}\n"
        document.lines(text, COLUMNS)
    assert max(seen.values()) == 3


def test_frames_are_skipped_when_drawing_is_slow_but_not_a_rewind_or_the_end(monkeypatch):
    monkeypatch.setattr(screen_module, "_DRAWING_SHARE", 0.05)
    monkeypatch.setattr(screen_module.time, "thread_time", iter(range(0, 999, 9)).__next__)
    screen, stream = new_screen(lines=10)
    for text, shown in [("one", "one"), ("one two", "one"), ("on", "on"), ("only", "on")]:
        screen.become(text)
        assert emulate(stream.getvalue(), 10) == shown
    screen.finish()
    assert emulate(stream.getvalue(), 10) == "only"


def test_a_pause_shows_the_text_that_waited_and_says_what_takes_so_long(monkeypatch):
    monkeypatch.setattr(screen_module, "_DRAWING_SHARE", 1e-9)
    monkeypatch.setattr(screen_module, "_PAUSE_SECONDS", 0.02)
    screen, stream = new_screen(lines=10)
    with screen.live(lambda: "asking"):
        stream_to(screen, "one two three")
        deadline = time.monotonic() + 30
        while not emulate(stream.getvalue(), 10).startswith("one two three\n[asking; "):
            assert time.monotonic() < deadline
    assert emulate(stream.getvalue(), 10) == "one two three"


def test_no_control_character_but_line_feed_and_tab_gets_through():
    everything = printable("".join(map(chr, range(0x100))))
    assert {char for char in everything if char < " " or "\x7f" <= char < "\xa0"} == {"\n", "\t"}


@pytest.mark.parametrize("form", ["{}", "**a{}b**", "```{}\n", "```c\n{}", "a|b\n-|-\n{}|c"])
def test_an_escape_code_is_shown_wherever_it_stands(form):
    screen, stream = new_screen(lines=10)
    screen.become(form.format("\x1bc"), thought="\x1bc")
    assert emulate(stream.getvalue(), 10).count("␛c") == 2
