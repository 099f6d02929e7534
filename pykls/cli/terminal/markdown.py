"""Lays an answer's Markdown out with rich, a line or a table at a time.

rich's own `Markdown` would change what the model said: it drops HTML and the end of a wide cell,
numbers lists anew, joins lines and reads 2*3*4 as emphasis. It also needs the whole text each time.
"""

import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from pygments.lexer import Lexer
from pygments.token import Comment, Error, String, is_token_subtype
from rich import box
from rich.color import ColorSystem
from rich.console import JustifyMethod
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

from pykls.cli.terminal.printing import dimmed, printable
from pykls.cli.terminal.wrapping import BREAK, CONSOLE, UNSPACED, breakable, filled, wrapped

_LINE = regex.compile(r".*\n?")
_ROWS_OR_LINE = regex.compile(r"(?:(?![ \t]*(?:```|~~~))[^|\n]*\|.*\n?)+|.*\n?")
_FENCE = regex.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))\s*(\S*).*")
_HEADING = regex.compile(r"(#{1,6}) +(\S.*)")
_RULE = regex.compile(r"-{3,} *")
_MARKERS = regex.compile(r" *(?:(?:[-+*>]|\d{1,3}[.)]) +)*")
_UNDER_HEADER = regex.compile(r"[ |:]*-[ |:-]*")
_CELL_EDGE = regex.compile(r"(?:`[^`]*`|\\\|)(*SKIP)(*FAIL)|\|")
_NARROWEST_COLUMN = 7  # with its padding and its border
_ALIGNMENTS: dict[tuple[bool, bool], JustifyMethod] = {
    (True, True): "center",
    (False, True): "right",
}

# Stars are emphasis only around whole words. Elsewhere they multiply, point or match file names.
# Scripts without spaces show no edges of words, so there two stars always count.
_LETTER = rf"[\w--[{UNSPACED}]]"
_OPENS = regex.compile(
    rf"(?:(?<!\w)|(?<!{_LETTER})(?=\*\*))(?<![)\]}}!^\\/])\*++(?![\s.,;)/=])", regex.V1
)
_CLOSES = regex.compile(rf"(?<=[^\s(^_\\/])(?:\*(?![\w*(]|\.\w)|\*\*++(?!{_LETTER}|\())", regex.V1)
_STYLES = {"em": "italic", "strong": "bold", "code": "cyan"}
_CODE_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, on its own background


class Line(NamedTuple):
    """It may be wider than the window."""

    plain: str
    styled: str


class Code(NamedTuple):
    """An open block of code."""

    fence: str
    language: str
    opener: str = ""  # the line that began a string or a comment, until that ends


JSON = Code("\n", "json")  # no line can close it
Layout = Callable[[str, Code | None, int], tuple[list[Line], Code | None]]


class Document:
    """Text that grows. Only its last two pieces can still change, so the rest is laid out once."""

    def __init__(self, layout: Layout, code: Code | None = None) -> None:
        self._layout = layout
        self._start: tuple[str, int, Code | None, list[Line]] = ("", 0, code, [])
        self._settled = self._start  # one value, so that Ctrl-C cannot leave it half changed

    def lines(self, text: str, columns: int) -> tuple[list[Line], list[Line]]:
        """Those that only a rewind can change, and the others."""
        basis, at, code, settled = self._settled
        if not text.startswith(basis):
            basis, at, code, settled = self._start
        pieces: list[tuple[int, Code | None, list[Line]]] = []
        while at < len(text):
            match = (_LINE if code else _ROWS_OR_LINE).match(text, at)
            assert match
            lines, after = self._layout(printable(match[0]).removesuffix("\n"), code, columns)
            pieces.append((at, code, lines))
            at, code = match.end(), after
        if len(pieces) > 2:
            settled = settled + [line for *_, lines in pieces[:-2] for line in lines]
            self._settled = (text[: pieces[-1][0]], *pieces[-2][:2], settled)
        return settled, [line for *_, lines in pieces[-2:] for line in lines]


def as_thought(piece: str, code: Code | None, columns: int) -> tuple[list[Line], Code | None]:
    return [Line(each, dimmed(each)) for each in filled(piece, columns).split("\n")], code


def as_markdown(piece: str, code: Code | None, columns: int) -> tuple[list[Line], Code | None]:
    fence = _FENCE.fullmatch(piece)
    if fence and not code:
        return [Line(piece, dimmed(piece))], Code(fence[1], fence[2].lower())
    if fence and code and fence[1].startswith(code.fence) and not fence[2]:
        return [Line(piece, dimmed(piece))], None
    if code:
        return _code(piece, code)
    rows = piece.expandtabs(4).split("\n")
    header = next((at for at, row in enumerate(rows[1:]) if _UNDER_HEADER.fullmatch(row)), None)
    table = [] if header is None else _table(rows[header:], columns)
    prose = rows[:header] if table else rows
    return [_line(each) for row in prose for each in _prose(row, columns)] + table, None


def _code(source: str, code: Code) -> tuple[list[Line], Code]:
    """It gets no breaks and no margin of ours, so that it survives a copy."""
    text, is_open = Text(source), False
    if lexer := _lexer(code.language):
        for at, kind, value in lexer.get_tokens_unprocessed(f"{code.opener}{source}\n"):
            start = at - len(code.opener)
            if kind is not Error and (end := start + len(value)) > 0:
                text.stylize(_CODE_THEME.get_style_for_token(kind), max(start, 0), end)
            is_open = is_token_subtype(kind, String) or kind is Comment.Multiline
    return [_line(text)], code._replace(opener=(code.opener or source + "\n") * is_open)


@cache
def _lexer(language: str) -> Lexer | None:
    return Syntax("", language).lexer if language else None


def _prose(source: str, columns: int) -> list[Text]:
    if heading := _HEADING.fullmatch(source):
        text = _inline(heading[2])
        text.stylize("bold underline" if len(heading[1]) < 3 else "bold")
        return wrapped(text, columns)
    if _RULE.fullmatch(source):
        return [Text.styled(_drawable("─", "-") * columns, "dim")]
    # A marker stays as it was written, since it may be a minus sign or a year.
    markers = _MARKERS.findall(source[: columns // 2])[0]
    first, *rest = wrapped(_inline(source[len(markers) :]), columns - len(markers))
    hanging = regex.sub("[^>]", " ", markers)
    return [
        Text.assemble((markers.replace("*", _drawable("•", "*")), "yellow"), first),
        *(Text.assemble((hanging, "yellow"), each) for each in rest),
    ]


def _drawable(symbol: str, in_ascii: str) -> str:
    return symbol if CONSOLE.encoding.startswith("utf") else in_ascii


def _table(rows: list[str], columns: int) -> list[Line]:
    """Nothing, if drawing it would lose some of its text."""
    header, under, *body = map(_cells, rows)
    if len(header) * _NARROWEST_COLUMN >= columns or any(len(row) > len(header) for row in body):
        return []
    titles = (Column(_inline(each), overflow="fold") for each in header)
    table = Table(*titles, box=box.SQUARE, border_style="dim")
    for column, dashes in zip(table.columns, under, strict=False):
        column.justify = _ALIGNMENTS.get((dashes.startswith(":"), dashes.endswith(":")), "left")
    for row in body:
        table.add_row(*map(_inline, row))
    options = CONSOLE.options.update_width(columns)
    return [_joined(each) for each in CONSOLE.render_lines(table, options, pad=False)]


def _cells(row: str) -> list[str]:
    cells = _CELL_EDGE.split(row.strip().removeprefix("|"))
    return [each.strip().replace(r"\|", "|") for each in (cells if cells[-1] else cells[:-1])]


def _stars(state: StateInline, silent: bool) -> bool:
    at, known = state.pos, len(state.delimiters)
    if state.src[at] != "*" or not emphasis.tokenize(state, silent):
        return False
    for star in state.delimiters[known:]:
        star.open = bool(_OPENS.match(state.src, at))
        star.close = bool(_CLOSES.match(state.src, at))
    return True


# With no other rules, links, HTML, entities and LaTeX's backslashes are text like any other.
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis"])
_PARSER.inline.ruler.at("emphasis", _stars)


def _inline(source: str) -> Text:
    text, styles = Text(), []
    for token in _PARSER.parseInline(source)[0].children or []:
        if token.nesting > 0:
            styles.append(_STYLES[token.tag])
        elif token.nesting < 0:
            styles.pop()
        else:
            own = [_STYLES[token.tag]] if token.tag else []
            text.append(breakable(token.content), " ".join(styles + own))
    return text


def _line(text: Text) -> Line:
    return _joined(text.render(CONSOLE))


def _joined(segments: Iterable[Segment]) -> Line:
    plain = styled = ""
    if os.environ.get("NO_COLOR"):
        segments = Segment.remove_color(segments)
    for text, style, _ in segments:
        plain += text
        styled += (style or Style.null()).render(text, color_system=ColorSystem.STANDARD)
    return Line(plain.replace(BREAK, ""), styled.replace(BREAK, ""))
