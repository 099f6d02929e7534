"""Anthropic's /v1/messages."""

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
    count_in,
    first_cap,
    merge,
    text_parts,
)
from pykls.server.dialects.framing import Json, sse
from pykls.server.dialects.openai import schema_of
from pykls.server.errors import ApiError

_TEXTS = frozenset({"text", "thinking", "signature", "partial_json"})
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _with_role(message: Json) -> Json:
    """A tool's result comes in a turn of the user's, but is no request."""
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    is_result = any(each.get("type") == "tool_result" for each in blocks)
    return message | {"role": "tool"} if is_result else message


class MessagesDialect(Dialect):
    repeats_text_at_end = True
    can_retry = False

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._open: int | None = None

    @property
    def messages(self) -> list[Json]:
        system = {"role": "system", "content": self.body.get("system")}
        return [system, *map(_with_role, self.body["messages"])]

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

    def event_of(self, part: MessagePart) -> Json | None:
        name = "thinking" if part.kind is PartKind.REASONING else "text"
        if part.call is not None or self._open is None or "is_closed" in self._blocks[self._open]:
            return None
        delta = {"type": f"{name}_delta", name: part.text}
        return {"type": "content_block_delta", "index": self._open, "delta": delta}

    @property
    def needs_prompt_tokens(self) -> bool:
        return False  # they are in the first event

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        # llama-server closes all blocks at the end, so several may be open.
        unclosed = [index for index, block in self._blocks.items() if "is_closed" not in block]
        delta = {"stop_reason": _STOP_REASONS[outcome.reason], "stop_sequence": None}
        usage = {"output_tokens": outcome.completion_tokens}
        return [
            *({"type": "content_block_stop", "index": index} for index in unclosed),
            {"type": "message_delta", "delta": delta, "usage": usage},
            {"type": "message_stop"},
        ]

    @staticmethod
    def failure(error: ApiError) -> Json:
        kind = "api_error" if error.status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"type": kind, "message": error.body["error"]["message"]}}

    def frame(self, event: Json) -> bytes:
        return sse(event, event.get("type"))
