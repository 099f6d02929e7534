"""Requests that exercise a chat template."""

from typing import Any

Json = dict[str, Any]


def _call(number: int, name: str, arguments: Any) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def _said(role: str, content: str, **others: Any) -> Json:
    return {"role": role, "content": content} | others


_PLACE = {"type": "string", "description": "A town."}
_DAYS = {"type": "integer", "description": "How far ahead."}
_PARAMETERS = {"type": "object", "properties": {"city": _PLACE, "days": _DAYS}}
_WEATHER = {"name": "weather", "description": "Gives a forecast."}
_TOOLS = [
    {
        "type": "function",
        "function": _WEATHER | {"parameters": _PARAMETERS | {"required": ["city"]}},
    }
]
_ASKED, _AGAIN = _said("user", "Is it dry in Zürich?"), _said("user", "And tomorrow?")
_CALLS = [_call(1, "weather", '{"city": "Zürich", "days": 1}')]
_RESULT = _said("tool", "Rain, 4 mm.", tool_call_id="call00001", name="weather")
_THOUGHT = {"reasoning_content": "I should look it up."}

REQUESTS: dict[str, Json] = {
    "a question": {"messages": [_ASKED]},
    "a system prompt": {
        "messages": [_said("system", "Be brief."), _ASKED, _said("assistant", "No."), _AGAIN]
    },
    "reasoning": {"messages": [_ASKED, _said("assistant", "No.", **_THOUGHT), _AGAIN]},
    "a tool history": {
        "messages": [_ASKED, _said("assistant", "", tool_calls=_CALLS), _RESULT],
        "tools": _TOOLS,
    },
    "all of them": {
        "messages": [
            _said("system", "Be brief."),
            _ASKED,
            _said("assistant", "", tool_calls=_CALLS, **_THOUGHT),
            _RESULT,
        ],
        "tools": _TOOLS,
    },
}
# Text of the requests that a prompt may have or lack.
PARTS = (
    "Be brief.",
    r"No\.",
    "I should look it up.",
    "Gives a forecast.",
    "Rain, 4 mm.",
    "Z.{1,6}rich[^?]",
)

_ARGUMENTS: list[Json] = [
    {"path": "src/main.py", "text": 'if a < b:\n    print("it\'s", {1: [2]})\n', "append": False},
    {"query": "naïve 😀 & co", "zip": "01234", "limit": 20, "share": -0.5},
    {"rows": [{"id": 1, "tags": ["a", "b"]}, {"id": 2, "tags": []}], "options": {"dry": True}},
    {"folder": "C:\\temp\\new"},
    {},
]
ANSWERS: list[Json] = [
    *(_said("assistant", "", tool_calls=[_call(1, "run_it", each)]) for each in _ARGUMENTS),
    _said("assistant", "One moment.", tool_calls=[_call(1, "files-write", _ARGUMENTS[0])]),
    _said("assistant", "", tool_calls=[_call(1, "db.find", _ARGUMENTS[1])], **_THOUGHT),
    _said("assistant", "", tool_calls=[_call(1, "one", {"n": 1}), _call(2, "two", {"n": 2})]),
]
