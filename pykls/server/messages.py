"""A request's messages, as a chat template wants them."""

import json
from contextlib import suppress
from typing import Any

from pykls.chat.model import ChatModel
from pykls.server import requests
from pykls.server.tools import CALL_CLOSING, CALL_OPENING, instructions
from pykls.server.worker import Json


def template_knows_tools(llm: ChatModel) -> bool:
    return "tools" in llm.template.source


def for_template(
    llm: ChatModel, messages: list[requests.Message], functions: list[requests.Function]
) -> list[Json]:
    """A template that knows nothing of tools gets all about them as plain text."""
    plain = [_as_json(message) for message in messages]
    if not template_knows_tools(llm):
        plain = [_without_tools(message) for message in plain]
        if functions and plain[0]["role"] == "system":
            plain[0]["content"] += "\n\n" + instructions(functions)
        elif functions:
            plain.insert(0, {"role": "system", "content": instructions(functions)})
    return plain


def _as_json(message: requests.Message) -> Json:
    content = message.content
    plain = message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    plain["role"] = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    plain["content"] = content if isinstance(content, str) else "\n".join(p.text for p in content)
    legacy = [requests.ToolCall(function=message.function_call)] if message.function_call else []
    if calls := message.tool_calls or legacy:
        plain["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _decoded(call.function)}
            for call in calls
        ]
    return plain


def _decoded(function: requests.CalledFunction) -> Json:
    arguments: Any = function.arguments or {}  # clients send "" for none
    if isinstance(arguments, str):
        with suppress(Exception):  # what the model once wrote need not be JSON
            arguments = requests.parse_body(arguments.encode())
    return {"name": function.name, "arguments": arguments}


def _without_tools(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned:\n{message['content']}"}
    calls = [
        f"{CALL_OPENING}{json.dumps(call['function'], ensure_ascii=False)}{CALL_CLOSING}"
        for call in message.pop("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
