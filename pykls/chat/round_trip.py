"""Checks that we read back the calls that a template writes."""

import json

from pykls.chat.formatter import Formatter
from pykls.chat.output_format import OutputFormat, written
from pykls.chat.parser import OutputParser
from pykls.chat.probes import NAME, Json, assistant, tools_for
from pykls.guard.reasoning import opened_by

_FLAT = {"place": "Oslo, 2", "days": 3, "exact": True}
_NESTED = {"stops": [{"place": "Rome", "days": 2}]}


def read_back(
    formatter: Formatter, form: OutputFormat, answer: Json, piece_chars: int = 2**20
) -> OutputParser:
    """A parser that has been fed the template's text for the answer."""
    tools = tools_for(call["function"] for call in answer.get("tool_calls", ()))
    prompt, text = formatter.after_question(tools=tools), written(formatter, answer, tools)
    functions = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    opened = opened_by(prompt.encode(), form.delimiters)
    if opened and opened.closing.decode() not in text:  # as the model would have to
        text = opened.way_out.decode() + text
    parser = OutputParser(form, functions, opened)
    for start in range(0, len(text), piece_chars):
        parser.feed(text[start : start + piece_chars])
    parser.finish()
    return parser


def calls_of(parser: OutputParser) -> list[Json]:
    return [
        {"name": call.name, "arguments": json.loads("".join(call.arguments))}
        for call in parser.calls
        if call.is_whole
    ]


def trouble_with_calls(formatter: Formatter, form: OutputFormat) -> str | None:
    """What to tell whoever serves this template."""
    if not formatter.caps.tool_calls:
        unseen = "this chat template writes no tool calls, so only the common syntaxes are read"
        return unseen if formatter.caps.tools else None
    for arguments, which in ((_FLAT, "tool calls"), (_NESTED, "lists and objects in tool calls")):
        found = calls_of(read_back(formatter, form, assistant(calls=[arguments])))
        if found != [{"name": NAME, "arguments": arguments}]:
            return f"the way in which this chat template writes {which} is not understood"
    return None
