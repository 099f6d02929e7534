"""Sorts an answer into reasoning, content and calls, as its text arrives."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import regex
from regex import Match, Pattern

from pykls._text import parse_json
from pykls.chat.arguments import read_tagged
from pykls.chat.call_spelling import CALL_CLOSING, CALL_OPENING
from pykls.chat.call_syntax import CallSyntax
from pykls.chat.literals import SPACE, LiteralReader
from pykls.chat.output_format import OutputFormat
from pykls.chat.scanner import MalformedError, Parsing, Scanner
from pykls.guard.reasoning import Delimiters

# JSON that may hold calls in a rarer shape, which shows only once it is complete.
_ANY_JSON = CallSyntax(
    first=(regex.compile(rf"{SPACE}(?=[{{\[])"),),
    anywhere=(regex.compile(rf"{CALL_OPENING}{SPACE}(?=[{{\[])"),),
    following=None,
    closers=(CALL_CLOSING,),
    tail=(),
)
_MEMBER = regex.compile(rf'{SPACE},{SPACE}"\w{{1,32}}+"{SPACE}:{SPACE}"[^"]{{0,256}}+"')
_SEMICOLON = regex.compile(rf"{SPACE};")
_END = regex.compile(rf"{SPACE}\Z")
_MORE = regex.compile(rf"(?={SPACE}\S)")


@dataclass
class ParsedCall:
    name: str
    start: int
    arguments: list[str] = field(default_factory=list)  # JSON, in pieces
    is_whole: bool = False
    end: int | None = None  # once its closers have passed too, or it has broken off


class _Passage:
    """Text that may lose the space at its ends."""

    def __init__(self, strips_start: bool, holds_space: bool) -> None:
        self.parts: list[str] = []
        self.strips_start, self._holds_space = strips_start, holds_space
        self.space = ""

    def add(self, text: str) -> None:
        if self.strips_start and not self.parts:
            text, self.space = text.lstrip(), ""
        if solid := text.rstrip() if self._holds_space else text:
            self.parts.append(self.space + solid)
            self.space = ""
        self.space += text[len(solid) :]


class OutputParser:
    """`reasoning`, `content` and `calls` only grow.

    A call that breaks off is content too, unless a stream has sent it already.
    """

    def __init__(
        self,
        form: OutputFormat,
        functions: Mapping[str, Any] = {},
        opened: Delimiters | None = None,
        may_reason: bool = True,
        is_continued: bool = False,
        is_streamed: bool = False,
    ) -> None:
        """`functions` has the schema for each name. `opened` is a block that the prompt began."""
        self._form, self._functions, self._is_streamed = form, functions, is_streamed
        self._reasoning = _Passage(strips_start=not is_continued, holds_space=True)
        self._content = _Passage(strips_start=False, holds_space=bool(functions))
        self.reasoning, self.content = self._reasoning.parts, self._content.parts
        self.calls: list[ParsedCall] = []
        self.scanner = Scanner()
        syntaxes = (*form.syntaxes, _ANY_JSON) if functions else ()
        self._firsts: dict[Pattern[str], CallSyntax] = {}
        self._heads: dict[Pattern[str], CallSyntax] = {}
        for each in syntaxes:  # of two with the same head, the earlier counts
            self._firsts |= {head: each for head in each.first if head not in self._firsts}
            self._heads |= {head: each for head in each.anywhere if head not in self._heads}
        self._steps = self._read(opened, may_reason and not is_continued, is_continued)

    def feed(self, text: str, is_hidden: bool = False) -> None:
        self.scanner.add(text, is_hidden)
        next(self._steps, None)

    def finish(self) -> None:
        self.scanner.is_final = True
        next(self._steps, None)

    def _read(
        self, block: Delimiters | None, may_reason: bool, is_continued: bool
    ) -> Parsing[None]:
        scanner, content = self.scanner, self._content
        if block is None and may_reason:
            block = yield from self._opening()
        if block:
            content.strips_start = True
            yield from self._reason(block.closing.decode())
        if block or not is_continued:
            yield from self._begin()
        marks = [*self._heads, *self._form.markup]
        own = self._form.delimiters[0]
        # Where reasoning is a message with a header, another may follow.
        again = [regex.compile(regex.escape(own.opening.decode()))] if own.header else []
        while found := (yield from scanner.take_through(marks + again, content.add)):
            if syntax := self._heads.get(found.re):
                yield from self._calls_or_content(syntax, found)
            elif found.re in again:
                self._reasoning.space = "\n"
                yield from self._reason(own.closing.decode())
        if content.space and not any(call.is_whole for call in self.calls):
            content.parts.append(content.space)

    def _opening(self) -> Parsing[Delimiters | None]:
        for each in self._form.delimiters:
            if (yield from self._take(each.opening.decode())):
                return each
        return None

    def _take(self, text: str) -> Parsing[Match[str] | None]:
        return self.scanner.take(regex.compile(SPACE + regex.escape(text)))

    def _reason(self, closing: str) -> Parsing[None]:
        """A call within the block counts only if the block ends with it."""
        scanner, own = self.scanner, self._form.own_syntax
        end = regex.compile(regex.escape(closing))
        marks = [end, *(own.anywhere if own and self._functions else ())]
        while found := (yield from scanner.take_through(marks, self._reasoning.add)):
            if found.re is end or own is None:
                return
            calls: list[ParsedCall] = []
            is_sound = (yield from self._calls(own, found, calls)) is None
            if is_sound and ((yield from self._take(closing)) or (yield from scanner.take(_END))):
                self.calls += calls
                return
            self._reasoning.add(scanner.visible(found.start(), scanner.at))

    def _begin(self) -> Parsing[None]:
        """What counts only at the start of the content, or after control tokens there."""
        scanner, leads = self.scanner, list(self._form.leads)
        while True:
            start = scanner.at
            for head, syntax in self._firsts.items():
                found = yield from scanner.take(head)
                if found and (syntax is _ANY_JSON or found["name"] in self._functions):
                    while found and (yield from self._calls_or_content(syntax, found)):
                        found = yield from self._another(head)
                    return
                scanner.at = start
            for lead in leads:
                if (yield from scanner.take(lead)):
                    leads.remove(lead)
                    self._content.strips_start = True
                    break
            else:
                if not self._functions or not (yield from scanner.take(_MORE)):
                    return
                marks = [*self._heads, *self._form.markup]
                if (yield from self._is_ahead(marks)) or not scanner.skip_hidden():
                    return

    def _another(self, head: Pattern[str]) -> Parsing[Match[str] | None]:
        """Models string calls together even where their template allows only one."""
        start = self.scanner.at
        yield from self.scanner.take(_SEMICOLON)
        if not (found := (yield from self.scanner.take(head))):
            self.scanner.at = start
        return found

    def _is_ahead(self, marks: list[Pattern[str]]) -> Parsing[bool]:
        scanner, start = self.scanner, self.scanner.at
        for mark in marks:
            scanner.at = len(scanner.text) - len(scanner.text[start:].lstrip())
            found = yield from scanner.take(mark)
            scanner.at = start
            if found:
                return True
        return False

    def _calls_or_content(self, syntax: CallSyntax, head: Match[str]) -> Parsing[bool]:
        """True if they were calls."""
        count = len(self.calls)
        broken_from = yield from self._calls(syntax, head, self.calls)
        self._content.strips_start |= any(call.is_whole for call in self.calls[count:])
        is_sent = self._is_streamed and not all(call.is_whole for call in self.calls[count:])
        if broken_from is not None and not is_sent:
            self._content.add(self.scanner.visible(broken_from, self.scanner.at))
        return broken_from is None

    def _calls(
        self, syntax: CallSyntax, head: Match[str] | None, calls: list[ParsedCall]
    ) -> Parsing[int | None]:
        """Those that follow one another. Gives the start of one that turns out to be none."""
        scanner = self.scanner
        while head:
            count = len(calls)
            try:
                yield from self._call(syntax, head, calls)
            except MalformedError:
                for call in calls[count:]:
                    call.end = scanner.at
                return head.start()
            yield from self._skip(syntax.closers)
            for call in calls[count:]:
                call.end = scanner.at
            head = (yield from scanner.take(syntax.following)) if syntax.following else None
        yield from self._skip(syntax.tail)
        return None

    def _call(self, syntax: CallSyntax, head: Match[str], calls: list[ParsedCall]) -> Parsing[None]:
        scanner = self.scanner
        if syntax is _ANY_JSON:
            parts: list[str] = []
            yield from LiteralReader(scanner, parts.append).value()
            value = json.loads("".join(parts))
            listed = value if isinstance(value, list) and value else [value]
            calls += [self._from_json(each, head.start()) for each in listed]
            return
        if head["name"] not in self._functions:
            raise MalformedError
        calls.append(call := ParsedCall(head["name"], head.start()))
        write = call.arguments.append
        if syntax.tagged:
            yield from read_tagged(scanner, syntax.tagged, head, self._functions[call.name], write)
        else:
            yield from LiteralReader(scanner, write, syntax.quote).value()
        call.is_whole = True
        while syntax.closers[:1] == ("}",) and (yield from scanner.take(_MEMBER)):
            pass  # such as the call's id

    def _from_json(self, call: Any, start: int) -> ParsedCall:
        name = call.get("name") if isinstance(call, dict) else None
        if not isinstance(name, str) or name not in self._functions:
            raise MalformedError
        # A call may leave them out, but other JSON with a name is no call.
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        try:
            arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise MalformedError from None
        if not isinstance(arguments, dict):
            raise MalformedError
        return ParsedCall(name, start, [text], is_whole=True)

    def _skip(self, markup: tuple[str, ...]) -> Parsing[None]:
        """Models leave out parts of it. A word counts only where it follows the part before."""
        is_on_track = True
        for atom in markup:
            if is_on_track or not atom.isalnum():
                is_on_track = bool((yield from self._take(atom)))
