"""Tool calls that repeat, within an answer or across an agent's turns."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from pykls._text import parse_json

# A call may get the same result this often. Agents do try again, and poll.
_MOST_CALLS = 4

_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

_TAG, _CLOSING_TAG = b"<tool_call>", b"</tool_call>"
_OPENING = _TAG + rb'|\{\s*"name"\s*:\s*"[^"]{1,128}"\s*,\s*"(?:arguments|parameters)"\s*:'
_LIST_OPENING = re.compile(rb"(?:\[TOOL_CALLS\]\s*\[?|\[)\s*$")
_STRUCTURE = re.compile(rb'\\.|["{}]', re.DOTALL)
_OPENING_BYTES = 200

CallKey = tuple[str, str]  # a function's name, and its arguments in one spelling


def call_key(name: object, arguments: object) -> CallKey:
    parsed = _parsed(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    if not isinstance(parsed, Mapping):
        return str(name), str(arguments)
    # XML does not tell the number 7 from the string.
    values = {str(key): _spelled(value) for key, value in parsed.items()}
    return str(name), json.dumps(values, sort_keys=True)


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _parsed(text: str) -> Any:
    try:
        return parse_json(text, strict=False)
    except ValueError:
        return None


def stuck_calls(messages: Iterable[Any]) -> frozenset[CallKey]:
    """Calls that keep getting the same result, since the user last spoke. OpenAI's format."""
    results: defaultdict[CallKey, list[object]] = defaultdict(list)
    waiting: list[tuple[object, CallKey]] = []
    for message in messages:
        role = message.get("role") if isinstance(message, Mapping) else None
        if role == "user":
            results.clear()
        elif role == "assistant":
            calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
            waiting = [
                (call.get("id"), call_key(function.get("name"), function.get("arguments")))
                for call in calls
                if isinstance(call, Mapping)
                and isinstance(function := call.get("function"), Mapping)
            ]
        elif role in ("tool", "function") and waiting:
            identifiers, wanted = [each for each, _ in waiting], message.get("tool_call_id")
            _, key = waiting.pop(identifiers.index(wanted) if wanted in identifiers else 0)
            results[key].append(message.get("content"))
    return frozenset(
        key for key, seen in results.items() if seen[-_MOST_CALLS:] == seen[-1:] * _MOST_CALLS
    )


class WrittenCall(NamedTuple):
    start: int
    end: int
    key: CallKey
    copy: int  # 1 for the first with this key, among calls that follow one another
    sound_end: int  # of the last call that was such a first

    def announced_at(self, text: bytearray) -> int:
        """Its start, or that of a list which it opens."""
        found = _LIST_OPENING.search(text, max(self.start - _OPENING_BYTES, 0), self.start)
        return found.start() if found else self.start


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
    """An answer's calls, and which of them repeat."""

    def __init__(self, stuck: frozenset[CallKey], finder: CallFinder | None = None) -> None:
        self.calls: list[WrittenCall] = []
        self.stuck = stuck
        self._finder = finder or _CommonCalls(sorted({name for name, _ in stuck}))

    def read(self, text: bytearray, piece: bytes) -> WrittenCall | None:
        """The call that `piece`, which ends the text, completes."""
        if (found := self._finder.find(text, piece)) is None:
            return None
        start, end, key = found
        copy = 1 + self._copies(key, start)
        sound_end = self.calls[-1].sound_end if copy > 1 else end
        self.calls.append(WrittenCall(start, end, key, copy, sound_end))
        return self.calls[-1]

    def _copies(self, key: CallKey, start: int) -> int:
        """Among the calls that lead up to `start` with no long gap."""
        for call in reversed(self.calls):
            if start - call.end >= _OPENING_BYTES:
                break
            if call.key == key:
                return call.copy
            start = call.start
        return 0

    def suspect_from(self, length: int) -> int:
        """How much of a text of this length is surely no call that repeats."""
        last = self.calls[-1] if self.calls else None
        if not last and not self.stuck:
            return length
        if last and last.copy > 1 and length - last.end < _OPENING_BYTES:
            return last.sound_end
        if (start := self._finder.open_from) is not None:
            follows = last and start - last.end < _OPENING_BYTES
            return last.sound_end if last and follows else start - _OPENING_BYTES
        return max(last.end if last else 0, length - _OPENING_BYTES)

    def truncate(self, length: int) -> None:
        while self.calls and self.calls[-1].end > length:
            self.calls.pop()
        self._finder.restart(length, self.calls[-1].end if self.calls else 0)


class _CommonCalls:
    """Finds calls as JSON, bare or in <tool_call> tags, and as XML in those tags."""

    def __init__(self, known_names: list[str]) -> None:
        # Some models write the name before the arguments, which only a known name gives away.
        names = [re.escape(name.encode(errors="replace")) for name in known_names]
        named = rb"|\b(?P<name>%s)(?:[^\w{][^{}]{0,48})?(?=\{)" % b"|".join(names)
        self._opening = re.compile(_OPENING + (named if names else b""))
        self._searched = 0  # for an opening, or else for the end of the call that is open
        self._depth, self._in_string = 0, False
        self._open: re.Match[bytes] | None = None

    @property
    def open_from(self) -> int | None:
        return self._open.start() if self._open else None

    def find(self, text: bytearray, piece: bytes) -> tuple[int, int, CallKey] | None:
        if b"}" not in piece and b">" not in piece and b"{" not in piece:
            return None
        if self._open is None:
            self._open = self._opening.search(text, self._searched)
            if self._open is None:
                self._searched = max(self._searched, len(text) - _OPENING_BYTES)
                return None
            self._searched, self._depth, self._in_string = self._open.start(), 0, False
        start = self._open.start()
        end, key = self._complete(text, self._open)
        if key is None:
            return None
        self._open, self._searched = None, end
        return start, end, key

    def restart(self, length: int, done: int) -> None:
        self._open, self._searched = None, done

    def _complete(self, text: bytearray, opening: re.Match[bytes]) -> tuple[int, CallKey | None]:
        """Its end and its key, or None while it is open."""
        if text.startswith(_TAG, opening.start()):
            end = text.find(_CLOSING_TAG, self._searched)
            if end < 0:
                self._searched = max(self._searched, len(text) - len(_CLOSING_TAG))
                return 0, None
            inside = text[opening.end() : end].decode(errors="replace")
            return end + len(_CLOSING_TAG), _key_of(inside)
        if not (end := self._object_end(text)):
            return 0, None
        name = opening.groupdict().get("name")
        call = text[opening.end() if name else opening.start() : end].decode(errors="replace")
        return end, call_key(name.decode(errors="replace"), call) if name else _key_of(call)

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
    parsed = _parsed(call)
    if isinstance(parsed, dict):
        return call_key(parsed.get("name"), parsed.get("arguments", parsed.get("parameters")))
    return "", " ".join(call.split())
