"""Ways to write calls into a message's text, where the template does not write them."""

import json
import re
from collections.abc import Callable
from functools import partial

from pykls.chat.probes import Json

CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"

# As in: <tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>
_EXAMPLE = re.compile(
    r'(<[^<>\s]+>\s*)\{"name":[^\n]*?"(arguments|parameters)":[^\n]*\}(\s*</[^<>\s]+>)'
)
_LIST = re.compile(r"(<[^<>\s]+>) followed by a JSON list")


def as_json(call: Json, member: str = "arguments") -> str:
    return json.dumps({"name": call["name"], member: call["arguments"]}, ensure_ascii=False)


def as_python(call: Json) -> str:
    given = call["arguments"]
    parts = (f"{k}={value!r}" for k, value in given.items()) if isinstance(given, dict) else [given]
    return f"{call['name']}({', '.join(map(str, parts))})"


def taught_spelling(prompt: str) -> Callable[[list[Json]], str]:
    """By a prompt with tools. One that teaches none gets the spelling of our own instructions."""
    if listed := _LIST.search(prompt):
        return partial(_spelled, as_json, f"{listed[1]}[", ", ", "]")
    if "List of tools: " in prompt:  # LFM2 knows its spelling from training
        return partial(_spelled, as_python, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>")
    example = _EXAMPLE.search(prompt)
    before, member, after = (
        example.groups() if example else (CALL_OPENING, "arguments", CALL_CLOSING)
    )
    return partial(_spelled, partial(as_json, member=member), before, f"{after}\n{before}", after)


def _spelled(
    spell: Callable[[Json], str], before: str, gap: str, after: str, calls: list[Json]
) -> str:
    return before + gap.join(map(spell, calls)) + after
