"""Asking a model for tool calls, and finding them in what it wrote."""

import json
import secrets
from typing import Any

from pykls._text import parse_json
from pykls.guard.calls import XML_FUNCTION, XML_PARAMETER
from pykls.server import requests
from pykls.server.worker import Json

CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"


def instructions(functions: list[requests.Function]) -> str:
    listed = "\n".join(json.dumps(each.model_dump(), ensure_ascii=False) for each in functions)
    example = f'{CALL_OPENING}{{"name": ..., "arguments": {{...}}}}{CALL_CLOSING}'
    return f"You can call these functions:\n{listed}\nTo call one, write {example}"


class CallFinder:
    """Passes text on until it may be a call, and holds the rest until the answer has ended.

    It reads JSON or Qwen's XML in <tool_call> tags, and an answer that is nothing but a call in
    JSON, as Llama's and Mistral's are.
    """

    def __init__(self, functions: list[requests.Function], allows_many: bool) -> None:
        self._most_calls = None if allows_many else 1
        self._functions = {function.name: function for function in functions}
        self._held = ""
        self._has_sent = False
        self._holds_all = False

    def feed(self, text: str) -> str:
        """The text that is surely no call."""
        if not self._functions:
            return text
        self._held += text
        if not self._has_sent and not self._holds_all:
            start = self._held.lstrip()
            openings = ["{", "[", *(f"{name}{{" for name in self._functions)]
            self._holds_all = start.startswith(tuple(openings))
            if any(opening.startswith(start) for opening in openings):
                return ""
        if self._holds_all:
            return ""
        before, found, _ = self._held.partition(CALL_OPENING)
        self._holds_all = bool(found)
        free = (before if found else without_start_of(CALL_OPENING, before)).rstrip()
        self._held = self._held[len(free) :]
        self._has_sent |= bool(free)
        return free

    def finish(self) -> tuple[str, list[Json]]:
        """The text that was held back needlessly, and the calls."""
        found, rest = self._calls(self._held), ""
        if not all(found):  # else any tag stands within an argument
            before, *tagged = self._held.split(CALL_OPENING)
            parts = [part.partition(CALL_CLOSING) for part in tagged]
            found = [call for inside, _, _ in parts for call in self._calls(inside) or [None]]
            rest = "".join([before, *(after for _, _, after in parts)]).rstrip()
        calls = [call for call in found if call]
        if calls and len(calls) == len(found):
            return rest, calls[: self._most_calls]
        return self._held, []

    def _calls(self, text: str) -> list[Json | None]:
        if xml := XML_FUNCTION.fullmatch(text):
            pairs = XML_PARAMETER.findall(xml[2])
            return [self._call(xml[1], {key: self._typed(xml[1], key, v) for key, v in pairs})]
        name, brace, tail = text.strip().partition("{")
        if name in self._functions:
            return [self._call(name, _parsed(brace + tail))]
        parsed = _parsed(text)
        return [
            self._call(each.get("name"), _arguments(each)) if isinstance(each, dict) else None
            for each in (parsed if isinstance(parsed, list) else [parsed])
        ]

    def _typed(self, name: str, key: str, text: str) -> Any:
        """XML does not tell the number 7 from the string."""
        function = self._functions.get(name)
        properties = function.parameters.get("properties") if function else None
        schema = properties.get(key) if isinstance(properties, dict) else None
        kinds, word = _types(schema), text.strip()
        if word in ("null", "None") and ("null" in kinds or "string" not in kinds):
            return None
        # Qwen's templates show earlier values as Python writes them, and its models follow.
        value = (
            None
            if "string" in kinds
            else _parsed(word.lower() if word in ("True", "False") else text)
        )
        return text if value is None else value

    def _call(self, name: object, arguments: object) -> Json | None:
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name in self._functions and isinstance(arguments, dict)):
            return None
        return tool_call(name, json.dumps(arguments, ensure_ascii=False))


def _arguments(call: Json) -> object:
    """A call may leave them out, but other JSON with a name is no call."""
    return call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))


def _types(schema: object) -> list[object]:
    if not isinstance(schema, dict):
        return []
    kinds, options = schema.get("type"), schema.get("anyOf")
    if isinstance(options, list):
        return [kind for option in options for kind in _types(option)]
    return kinds if isinstance(kinds, list) else [kinds]


def tool_call(name: str, arguments: str) -> Json:
    identifier = secrets.token_hex(5)[:9]  # Mistral's templates insist on nine characters
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def without_start_of(marker: str, text: str) -> str:
    """Less any ending that may grow into the marker."""
    sizes = range(min(len(marker), len(text)), 0, -1)
    return text[: len(text) - next((size for size in sizes if text.endswith(marker[:size])), 0)]


def _parsed(text: str) -> Any:
    try:
        value = parse_json(text, strict=False)
        json.dumps(value, allow_nan=False)  # Python reads NaN, which no client would
    except ValueError:
        return None
    return value
