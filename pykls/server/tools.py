"""Asking a model for tool calls, and finding them in what it wrote."""

import json
import re
import secrets
from typing import Any

from pykls.server import requests
from pykls.server.worker import Json

CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"

_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def instructions(functions: list[requests.Function]) -> str:
    listed = "\n".join(json.dumps(each.model_dump(), ensure_ascii=False) for each in functions)
    example = f'{CALL_OPENING}{{"name": ..., "arguments": {{...}}}}{CALL_CLOSING}'
    return f"You can call these functions:\n{listed}\nTo call one, write {example}"


class CallFinder:
    """Passes text on until it may be a call, and holds the rest until the answer has ended.

    It reads JSON or Qwen's XML in <tool_call> tags, and an answer that is nothing but a call in
    JSON, as Llama's and Mistral's are.
    """

    def __init__(self, functions: list[requests.Function]) -> None:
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
        before, *tagged = self._held.split(CALL_OPENING)
        if tagged:
            parts = [part.partition(CALL_CLOSING) for part in tagged]
            found = [call for inside, _, _ in parts for call in self._calls(inside) or [None]]
            rest = "".join([before, *(after for _, _, after in parts)]).rstrip()
        else:
            found, rest = [*self._calls(before)], ""
        calls = [call for call in found if call]
        return (rest, calls) if calls and len(calls) == len(found) else (self._held, [])

    def _calls(self, text: str) -> list[Json | None]:
        if xml := _XML_FUNCTION.fullmatch(text):
            pairs = _XML_PARAMETER.findall(xml[2])
            return [self._call(xml[1], {key: self._typed(xml[1], key, v) for key, v in pairs})]
        name, brace, tail = text.strip().partition("{")
        if name in self._functions:
            return [self._call(name, _parsed(brace + tail))]
        parsed = _parsed(text)
        return [
            self._call(each.get("name"), each.get("arguments", each.get("parameters")))
            if isinstance(each, dict)
            else None
            for each in (parsed if isinstance(parsed, list) else [parsed])
        ]

    def _typed(self, name: str, key: str, text: str) -> Any:
        """XML does not tell the number 7 from the string."""
        function = self._functions.get(name)
        properties = function.parameters.get("properties") if function else None
        schema = properties.get(key) if isinstance(properties, dict) else None
        is_string = isinstance(schema, dict) and schema.get("type") == "string"
        value = None if is_string else _parsed(text)
        return text if value is None and (is_string or text.strip() != "null") else value

    def _call(self, name: object, arguments: object) -> Json | None:
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name in self._functions and isinstance(arguments, dict)):
            return None
        return tool_call(name, json.dumps(arguments, ensure_ascii=False))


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
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
