"""The tool calls in an answer."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from pykls._text import parse_json

_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_OPENING = re.compile(
    rb'<tool_call>|\{\s*"name"\s*:\s*"[^"]{1,128}"\s*,\s*"(?:arguments|parameters)"\s*:'
)
_STRUCTURE = re.compile(rb'\\.|["{}]', re.DOTALL)
_OPENING_BYTES = 200

CallKey = tuple[str, str]  # a function's name, and its arguments in one spelling


def call_key(name: object, arguments: object) -> CallKey:
    given = parsed(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    if not isinstance(given, Mapping):
        return str(name), str(arguments)
    # XML does not tell the number 7 from the string.
    values = {str(key): _spelled(value) for key, value in given.items()}
    return str(name), json.dumps(values, sort_keys=True)


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def parsed(text: str) -> Any:
    """None if it is no JSON."""
    try:
        return parse_json(text, strict=False)
    except ValueError:
        return None


class WrittenCall(NamedTuple):
    start: int
    end: int
    key: CallKey
    copy: int  # 1 for a new call, and one more for each that follows and is not new
    sound_end: int  # of the last new call


class CallFinder(Protocol):
    """Knows a way of writing calls."""

    @property
    def open_from(self) -> int | None:
        """The start of a call that is under way."""

    def find(self, text: bytearray, piece: bytes) -> tuple[int, int, CallKey] | None:
        """The start, the end and the key of a call that `piece`, which ends the text, completes."""

    def restart(self, length: int, done: int) -> None:
        """The text was cut to this length. The calls up to `done` stay."""


class CallReader:
    """An answer's calls. A host that parses calls lends its own finder."""

    def __init__(self, finder: CallFinder | None) -> None:
        self.calls: list[WrittenCall] = []
        self._copies: Counter[CallKey] = Counter()
        self._finder, self._is_parsed = finder or _CommonCalls(), finder is not None

    @property
    def open_from(self) -> int | None:
        """The start of a call that the client must get whole or not at all."""
        return self._finder.open_from if self._is_parsed else None

    def read(self, text: bytearray, piece: bytes) -> bool:
        """Whether `piece`, which ends the text, completes a call."""
        if found := self._finder.find(text, piece):
            _, end, key = found
            self._copies[key] += 1
            last = self.calls[-1] if self._copies[key] > 1 else None
            run = (last.copy + 1, last.sound_end) if last else (1, end)
            self.calls.append(WrittenCall(*found, *run))
        return found is not None

    def whole_up_to(self, length: int) -> int:
        """`length`, or the start of the call that it would split."""
        at = bisect_right(self.calls, length, key=lambda call: call.end)
        start = self.calls[at].start if at < len(self.calls) else self.open_from
        return length if start is None else min(length, start)

    def truncate(self, length: int) -> None:
        while self.calls and self.calls[-1].end > length:
            self._copies[self.calls.pop().key] -= 1
        self._finder.restart(length, self.calls[-1].end if self.calls else 0)


class _CommonCalls:
    """Finds calls as JSON, bare or in <tool_call> tags, and as XML in those tags."""

    def __init__(self) -> None:
        self._searched = 0  # for an opening, or else for the end of the call that is open
        self._depth, self._in_string = 0, False
        self._open: re.Match[bytes] | None = None

    @property
    def open_from(self) -> int | None:
        return self._open.start() if self._open else None

    def find(self, text: bytearray, piece: bytes) -> tuple[int, int, CallKey] | None:
        if b"}" not in piece and b">" not in piece:
            return None
        if self._open is None:
            self._open = _OPENING.search(text, self._searched)
            if self._open is None:
                self._searched = max(self._searched, len(text) - _OPENING_BYTES)
                return None
            self._searched, self._depth, self._in_string = self._open.start(), 0, False
        is_tagged, start = self._open[0] == b"<tool_call>", self._open.start()
        if not (end := self._tag_end(text) if is_tagged else self._object_end(text)):
            return None
        self._open, self._searched = None, end
        call = text[start:end].removeprefix(b"<tool_call>").removesuffix(b"</tool_call>")
        return start, end, _key_of(call.decode(errors="replace"))

    def restart(self, length: int, done: int) -> None:
        self._open, self._searched = None, done

    def _tag_end(self, text: bytearray) -> int:
        found = text.find(closing := b"</tool_call>", self._searched)
        self._searched = max(self._searched, len(text) - len(closing))
        return 0 if found < 0 else found + len(closing)

    def _object_end(self, text: bytearray) -> int:
        for mark in _STRUCTURE.finditer(text, self._searched):
            self._searched = mark.end()
            self._in_string ^= mark[0] == b'"'
            if not self._in_string and mark[0] in (b"{", b"}"):
                self._depth += 1 if mark[0] == b"{" else -1
                if not self._depth:
                    return mark.end()
        return 0


def _key_of(call: str) -> CallKey:
    if xml := _XML_FUNCTION.fullmatch(call):
        return call_key(xml[1], dict(_XML_PARAMETER.findall(xml[2])))
    if isinstance(given := parsed(call), dict):
        return call_key(given.get("name"), given.get("arguments", given.get("parameters")))
    return "", " ".join(call.split())
