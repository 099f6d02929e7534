"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from contextlib import suppress

from pykls._text import parse_json
from pykls.guard.early_exit import ReasoningBudget
from pykls.server.dialects.dialect import (
    AnswerEnd,
    Dialect,
    EventSummary,
    MessagePart,
    PartKind,
    RetryRequest,
    chat_call,
    chat_message,
    chat_tool,
    count_in,
    first_cap,
    merge,
    new_id,
    text_parts,
    thinking_fields,
)
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import chat_format, schema_of
from pykls.server.errors import ApiError

_TEXTS = frozenset({"text", "thinking", "signature", "partial_json"})
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BLOCKS = {PartKind.REASONING: "thinking", PartKind.CONTENT: "text"}


def _as_openai(message: Json) -> Iterator[Json]:
    """The results of tools come in a turn of the user's, but are messages of their own."""
    content, thoughts, calls, rest = message["content"], [], [], []
    for block in content if isinstance(content, list) else ():
        if (kind := block["type"]) == "tool_result":
            identifier = block.get("tool_use_id")
            yield chat_message("tool", content=block.get("content"), tool_call_id=identifier)
        elif kind == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False)
            calls.append(chat_call(block["id"], block["name"], arguments))
        elif kind in ("thinking", "redacted_thinking"):
            thoughts.append(block.get("thinking", ""))
        else:
            rest.append(block)
    if rest or calls or thoughts or not isinstance(content, list):
        content, thought = rest if isinstance(content, list) else content, "".join(thoughts)
        yield chat_message(
            message["role"], content=content, reasoning_content=thought, tool_calls=calls
        )


def _is_function(tool: Json) -> bool:
    return tool.get("type") in (None, "custom")


class MessagesDialect(Dialect):
    repeats_text_at_end = True
    can_retry = False

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._open = -1

    @property
    def messages(self) -> list[Json]:
        system = [{"role": "system", "content": said}] if (said := self.body.get("system")) else []
        return [each for given in system + self.body["messages"] for each in _as_openai(given)]

    def as_openai(self) -> Json:
        body, config = self.body, self.body.get("output_config") or {}
        chat = {"messages": self.messages, "stop": body.get("stop_sequences")}
        tools = [each for each in body.get("tools") or () if _is_function(each)]
        chat["tools"] = [chat_tool(each, each["input_schema"]) for each in tools] or None
        if choice := body.get("tool_choice"):
            named = {"type": choice["type"].replace("tool", "function"), "function": choice}
            chat["tool_choice"] = _CHOICES.get(choice["type"], named)
            chat["parallel_tool_calls"] = False if choice.get("disable_parallel_tool_use") else None
        chat["response_format"] = chat_format(config.get("format") or body.get("output_format"))
        chat["reasoning_effort"] = config.get("effort")
        if thinking := body.get("thinking"):
            chat["thinking_budget_tokens"] = thinking.get("budget_tokens")
            chat |= thinking_fields(thinking["type"] != "disabled")
        read = "system", "stop_sequences", "thinking", "metadata", "output_config", "output_format"
        return self.restated(chat, *read, "tools")

    @property
    def unoffered_tools(self) -> list[str]:
        return [each["type"] for each in self.body.get("tools") or () if not _is_function(each)]

    def opening(self, model: str, prompt_tokens: int) -> list[Json]:
        message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        rest["usage"] = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": message | rest}]

    @property
    def max_tokens(self) -> int | None:
        return first_cap(self.body, "max_tokens")

    @property
    def schema(self) -> Json | None:
        form = (self.body.get("output_config") or {}).get("format")
        return schema_of(form or self.body.get("output_format"))

    @staticmethod
    def with_own_budget(body: Json, budget: ReasoningBudget) -> Json:
        return {"thinking": {"type": "enabled", "budget_tokens": budget.tokens}} | body

    def request(self, retry: RetryRequest) -> tuple[str, Json]:
        return self.path, self.streamed() | {"max_tokens": retry.max_tokens}

    def read(self, event: Json) -> EventSummary:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if arguments := delta.get("partial_json"):
                return EventSummary([MessagePart(PartKind.ARGUMENTS, str(arguments), delta)])
            return EventSummary(text_parts(delta.get("thinking"), delta.get("text")))
        if kind == "content_block_start" and (block := event["content_block"]).get("name"):
            return EventSummary([MessagePart(PartKind.CALL, str(block["name"]), block)])
        usage = event.get("message", event).get("usage") or {}
        reason = event["delta"].get("stop_reason") if kind == "message_delta" else None
        finish = ("length" if reason == "max_tokens" else "stop") if reason else None
        counts = count_in(usage, "input_tokens"), count_in(usage, "output_tokens")
        return EventSummary([], finish, *counts)

    def fold(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "message_start":
            self._message = event["message"]
        elif kind == "content_block_start":
            self._open = event["index"]
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "content_block_delta":
            delta = {name: value for name, value in event["delta"].items() if name != "type"}
            merge(self._blocks[event["index"]], delta, _TEXTS)
        elif kind == "content_block_stop":
            self._blocks[event["index"]]["is_closed"] = True
        elif kind == "message_delta":
            merge(self._message, event["delta"] | {"usage": event.get("usage")}, _TEXTS)

    def whole(self) -> Json:
        for block in self._blocks.values():
            block.pop("is_closed", None)
            if "name" in block:
                block.setdefault("input", {})
            with suppress(KeyError, ValueError):  # a call that met the cap has no input
                block["input"] = parse_json(block.pop("partial_json"))
        return self._message | {"content": list(self._blocks.values())}

    def events_of(self, part: MessagePart) -> Iterator[Json]:
        name, block = _BLOCKS.get(part.kind, "tool_use"), self._blocks.get(self._open, {})
        if part.kind is PartKind.CALL or block.get("type") != name or "is_closed" in block:
            yield from self._closings()
            block = {name: "", "signature": ""} if name == "thinking" else {name: ""}
            if part.call is not None:
                block = {
                    "id": part.call.get("id") or new_id("toolu"),
                    "name": part.text,
                    "input": {},
                }
            start = {"type": "content_block_start", "index": self._open + 1}
            yield start | {"content_block": {"type": name} | block}
        if part.kind is not PartKind.CALL:
            delta = {"type": f"{name}_delta", name: part.text}
            if part.call is not None:
                delta = {"type": "input_json_delta", "partial_json": part.text}
            yield {"type": "content_block_delta", "index": self._open, "delta": delta}

    def _closings(self) -> list[Json]:
        """llama-server closes all blocks at the end, so several may be open."""
        unclosed = (index for index, block in self._blocks.items() if "is_closed" not in block)
        return [{"type": "content_block_stop", "index": index} for index in unclosed]

    @property
    def needs_prompt_tokens(self) -> bool:
        return False  # they are in the first event

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        stop = outcome.stop_string if outcome.reason == "stop" else None
        delta = {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[outcome.reason]}
        usage = {"output_tokens": outcome.completion_tokens}
        if cached := outcome.cached_tokens:
            usage |= {"input_tokens": outcome.prompt_tokens - cached}
            usage |= {"cache_read_input_tokens": cached}
        last = {"type": "message_delta", "delta": delta | {"stop_sequence": stop}, "usage": usage}
        return [*self._closings(), last, {"type": "message_stop"}]

    @staticmethod
    def failure(error: ApiError) -> Json:
        kind = _ERRORS.get(error.status, "api" if error.status >= 500 else "invalid_request")
        message = error.body["error"]["message"]
        return {"type": "error", "error": {"type": f"{kind}_error", "message": message}}
