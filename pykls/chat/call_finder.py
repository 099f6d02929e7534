"""Shows the guard the calls in a syntax that was learned from a template."""

import codecs
from collections.abc import Mapping
from typing import Any

from pykls.chat.output_format import OutputFormat
from pykls.chat.parser import OutputParser
from pykls.guard.calls import CallKey, call_key

_ERRORS = "surrogateescape"  # with which characters can be counted back into bytes


class LearnedCalls:
    """A `CallFinder`. After a rewind, it parses the answer again."""

    def __init__(self, form: OutputFormat, functions: Mapping[str, Any]) -> None:
        self._form, self._functions = form, functions
        self._origin: int | None = None  # of the answer proper
        self.restart(0, 0)

    def restart(self, length: int, done: int) -> None:
        if self._origin is not None and self._origin >= length:
            self._origin = None
        self._parser = OutputParser(self._form, self._functions, may_reason=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")(_ERRORS)
        self._done, self._bytes_fed, self._calls_seen = done, 0, 0
        self._counted = (0, 0)  # characters, and their bytes

    @property
    def open_from(self) -> int | None:
        calls, scanner = self._parser.calls[self._calls_seen :], self._parser.scanner
        # What the parser has yet to sort may be the start of one.
        start = calls[0].start if calls else scanner.at
        return self._offset(start) if start < len(scanner.text) else None

    def find(self, text: bytearray, piece: bytes) -> tuple[int, int, CallKey] | None:
        if self._origin is None:
            self._origin = len(text) - len(piece)
        self._parser.feed(self._decoder.decode(text[self._origin + self._bytes_fed :]))
        self._bytes_fed = len(text) - self._origin
        for call in self._parser.calls[self._calls_seen :]:
            if call.end is None:
                return None
            self._calls_seen += 1
            start, end = self._offset(call.start), self._offset(call.end)
            if call.is_whole and end > self._done:
                return start, end, call_key(call.name, "".join(call.arguments))
        return None

    def _offset(self, chars: int) -> int:
        counted, size = self._counted if self._counted[0] <= chars else (0, 0)
        size += len(self._parser.scanner.text[counted:chars].encode(errors=_ERRORS))
        self._counted = chars, size
        return (self._origin or 0) + size
