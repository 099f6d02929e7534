"""Ways of calling that models use though their templates do not write them."""

import functools
import json
from collections.abc import Callable

import regex

from pykls.chat.call_spelling import CALL_CLOSING, CALL_OPENING, as_json, as_python
from pykls.chat.call_syntax import NAME_PATTERN, CallSyntax, learn_syntax
from pykls.chat.literals import SPACE
from pykls.chat.probes import CONTENT, Json


def _as_xml(call: Json) -> str:
    parts = (f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in call["arguments"].items())
    return f"\n<function={call['name']}>\n{''.join(parts)}</function>\n"


def _as_function(call: Json) -> str:
    return f"<function={call['name']}>{json.dumps(call['arguments'])}</function>"


# How a call is spelled, and what stands before, between and after them. One that begins with
# neither a tag nor CONTENT counts only at the start of an answer.
_TAGGED = (CALL_OPENING, CALL_CLOSING + CALL_OPENING, CALL_CLOSING)
_SAMPLES: list[tuple[Callable[[Json], str], str, str, str]] = [
    (as_json, *_TAGGED),
    (_as_xml, *_TAGGED),
    (_as_xml, CONTENT, "", CALL_CLOSING),
    (_as_function, CONTENT, "", ""),
    (as_python, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    (as_json, "", "\n", ""),
    (functools.partial(as_json, member="parameters"), "", "\n", ""),
    (as_json, "[", ", ", "]"),
    (lambda call: call["name"] + json.dumps(call["arguments"]), "", "\n", ""),
]
# Harmony's models name the channel before the function, where its templates do the reverse.
_HARMONY_HEAD = SPACE.join(
    [
        r"(?:<\|start\|>\s*assistant\s*)?<\|channel\|>",
        r"\w{1,16}+",
        rf"to=functions\.{NAME_PATTERN}(?=[\s<])"
        r"(?:[\w ]|<\|constrain\|>|<\|channel\|>){0,48}+<\|message\|>",
        r"(?=\{)",
    ]
)
HARMONY = CallSyntax((), (regex.compile(_HARMONY_HEAD),), None, ("<|end|>",), ())
HARMONY_MARKUP = [
    r"<\|channel\|>\s?(?:final|commentary)(?:[\w ]|<\|constrain\|>){0,48}+<\|message\|>",
    r"<\|start\|>\s?assistant",
    r"<\|end\|>",
]


@functools.cache
def common_syntaxes() -> tuple[CallSyntax, ...]:
    return tuple(filter(None, (_learned(*sample) for sample in _SAMPLES)))


def _learned(spell: Callable[[Json], str], before: str, gap: str, after: str) -> CallSyntax | None:
    def write(message: Json) -> str:
        start = message["content"] if before == CONTENT else before
        return start + gap.join(spell(call["function"]) for call in message["tool_calls"]) + after

    return learn_syntax(write)
