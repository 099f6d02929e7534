"""OpenAI's /v1/responses."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pykls.guard.request import text_in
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
    thinking_fields,
)
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import chat_format, schema_of
from pykls.server.errors import ApiError

_ENDINGS = {"response.completed": "stop", "response.incomplete": "length"}
_DELTAS = {
    "response.output_text.delta": PartKind.CONTENT,
    "response.reasoning_text.delta": PartKind.REASONING,
    "response.reasoning_summary_text.delta": PartKind.REASONING,
    "response.function_call_arguments.delta": PartKind.ARGUMENTS,
}
_PLACE = ("item_id", "output_index", "content_index", "summary_index")
# Of each part: its item's type, the start of that one's id, and the name of its text.
_ITEMS = {
    PartKind.REASONING: ("reasoning", "rs", "reasoning_text"),
    PartKind.CONTENT: ("message", "msg", "output_text"),
    PartKind.CALL: ("function_call", "fc", ""),
    PartKind.ARGUMENTS: ("function_call", "fc", "function_call_arguments"),
}
_CAP = "max_output_tokens"
_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_ECHOED |= dict.fromkeys(("instructions", "metadata", "temperature", "top_p", "max_output_tokens"))


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [each | {"type": "text"} if each["type"].endswith("_text") else each for each in content]


def _as_openai(item: Json) -> Json:
    if (kind := item.get("type") or "message") == "message":
        return chat_message(item["role"], content=_as_text(item["content"]))
    if kind == "reasoning":
        thought = text_in(item.get("content") or item.get("summary"))
        return chat_message("assistant", reasoning_content=thought)
    if kind == "function_call":
        call = chat_call(item["call_id"], item["name"], item["arguments"])
        return chat_message("assistant", tool_calls=[call])
    if kind == "function_call_output":
        return chat_message("tool", content=_as_text(item["output"]), tool_call_id=item["call_id"])
    return chat_message("tool", content=[{"type": kind}])  # for whoever reads it to refuse


@dataclass
class _OutputItem:
    fields: Json
    index: int
    delta: Json = field(default_factory=dict)  # the latest
    texts: list[str] = field(default_factory=list)
    part_kind: str | None = None  # of the event that opened a part which is still open
    has_whole_text: bool = False
    is_done: bool = False

    def closing(self, status: str) -> list[Json]:
        """The events that are missing, up to and with `response.output_item.done`."""
        text, kind = "".join(self.texts), self.delta.get("type", "")
        place = {"item_id": self.fields.get("id"), "output_index": self.index}
        place |= {name: self.delta[name] for name in _PLACE if name in self.delta}
        part: Json = {"type": kind.split(".")[1] if kind else "output_text", "text": text}
        if self.fields.get("type") == "function_call":
            whole: Json = {"arguments": text, "name": self.fields.get("name")}
            self.fields |= whole
            status = "completed"  # no other call is sent
        elif "summary" in kind:
            whole, part["type"] = {"text": text}, "summary_text"
            self.fields["summary"] = [part]
        else:
            whole = {"text": text, "logprobs": []}
            part |= {"annotations": []} if part["type"] == "output_text" else {}
            self.fields["content"] = [part]
        self.fields["status"] = status
        events = []
        if kind and not self.has_whole_text:
            events.append({"type": kind.removesuffix("delta") + "done"} | place | whole)
        if self.part_kind:
            done = self.part_kind.removesuffix("added") + "done"
            events.append({"type": done} | place | {"part": part})
        last = {"type": "response.output_item.done", "output_index": self.index}
        return [*events, last | {"item": self.fields}]


class ResponsesDialect(Dialect):
    repeats_text_at_end = True
    can_retry = False

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._response: Json = {}
        self._items: list[_OutputItem] = []
        self._number = -1  # of the last event that is final

    @property
    def messages(self) -> list[Json]:
        given, said = self.body.get("input") or [], self.body.get("instructions")
        messages = [chat_message("system", content=said)] if said else []
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            message, last = _as_openai(item), messages[-1] if messages else {}
            # A turn's reasoning, text and calls are an item each.
            is_next = "tool_calls" in message or not (last.get("content") or last.get("tool_calls"))
            if message["role"] == last.get("role") == "assistant" and is_next:
                merge(
                    last, {k: v for k, v in message.items() if v}, frozenset({"reasoning_content"})
                )
            else:
                messages.append(message)
        return messages

    def as_openai(self) -> Json:
        if found := next(filter(self.body.get, _STATEFUL), None):
            raise ApiError(400, f"{found} needs stored responses; send the whole input instead")
        body, effort = self.body, (self.body.get("reasoning") or {}).get("effort")
        chat = {"messages": self.messages, "max_tokens": body.get("max_output_tokens")}
        tools = [each for each in self._tools if each["type"] == "function"]
        chat["tools"] = [chat_tool(each, each.get("parameters")) for each in tools] or None
        if isinstance(choice := body.get("tool_choice"), dict):
            if choice["type"] != "function":
                raise ApiError(400, f"a tool_choice of the type {choice['type']} is not supported")
            chat["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
        chat["response_format"] = chat_format((body.get("text") or {}).get("format"))
        chat["logprobs"] = "message.output_text.logprobs" in (body.get("include") or ()) or None
        chat |= {"reasoning_effort": effort} | (thinking_fields(False) if effort == "none" else {})
        read = "input", "instructions", "max_output_tokens", "text", "reasoning", "store", "include"
        return self.restated(chat, *read, "tools")

    @property
    def _tools(self) -> list[Json]:
        """Those within a namespace too, each with its name."""
        found: list[Json] = []
        for tool in self.body.get("tools") or ():
            inner = tool["tools"] if tool["type"] == "namespace" else None
            found += [each | {"namespace": tool["name"]} for each in inner] if inner else [tool]
        return found

    @property
    def unoffered_tools(self) -> list[str]:
        return [each["type"] for each in self._tools if each["type"] != "function"]

    def opening(self, model: str, prompt_tokens: int) -> list[Json]:
        response = {name: self.body.get(name, usual) for name, usual in _ECHOED.items()}
        response |= {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        response |= {"model": model, "status": "in_progress", "output": [], "store": False}
        return [
            {"type": f"response.{kind}", "response": response, "sequence_number": number}
            for number, kind in enumerate(("created", "in_progress"))
        ]

    @property
    def max_tokens(self) -> int | None:
        return first_cap(self.body, "max_output_tokens")

    @property
    def schema(self) -> Json | None:
        return schema_of((self.body.get("text") or {}).get("format"))

    @property
    def obstacle(self) -> str | None:
        return "background" if self.body.get("background") else None

    def request(self, retry: RetryRequest) -> tuple[str, Json]:
        return self.path, self.streamed() | {"max_output_tokens": retry.max_tokens, "store": False}

    def read(self, event: Json) -> EventSummary:
        kind = event.get("type")
        if kind in _DELTAS and event["delta"]:
            call = event if _DELTAS[kind] is PartKind.ARGUMENTS else None
            return EventSummary([MessagePart(_DELTAS[kind], str(event["delta"]), call)])
        if kind == "response.output_item.added" and event["item"].get("type") == "function_call":
            return EventSummary([MessagePart(PartKind.CALL, str(event["item"].get("name")), event)])
        if kind not in _ENDINGS:
            return EventSummary([])
        usage = event["response"].get("usage") or {}
        written = count_in(usage, "output_tokens")
        # llama-server and ollama call an answer that met its cap completed.
        is_capped = self.max_tokens and written and written >= self.max_tokens
        finish = "length" if is_capped else _ENDINGS[kind]
        return EventSummary([], finish, count_in(usage, "input_tokens"), written)

    def error_in(self, event: Json) -> Json | None:
        if event.get("type") == "response.failed":
            return {"error": event["response"].get("error")}
        return super().error_in(event)

    def fold(self, event: Json) -> None:
        kind = event.get("type", "")
        self._number = event.get("sequence_number", self._number + 1)
        if "response" in event:
            self._response = event["response"]
        elif kind == "response.output_item.added":
            self._items.append(_OutputItem(event["item"], len(self._items)))
        elif self._items:
            name = event.get("item_id") or event.get("item", {}).get("id")
            named = (each for each in self._items if name and each.fields.get("id") == name)
            item = next(named, self._items[-1])
            if kind in _DELTAS:
                item.delta = event
                item.texts.append(event["delta"])
            elif kind.endswith(("part.added", "part.done")):
                item.part_kind = kind if kind.endswith("added") else None
            elif kind == "response.output_item.done":
                item.fields, item.is_done = event["item"], True
            elif kind.endswith(".done"):
                item.has_whole_text = True

    def whole(self) -> Json:
        # llama-server gives these in a whole answer alone.
        if self._response.get("status") == "completed":
            self._response["completed_at"] = self._response.get("completed_at") or int(time.time())
            for item in self._response.get("output") or ():
                item.setdefault("status", "completed")
        return self._response

    def events_of(self, part: MessagePart) -> Iterator[Json]:
        for event in self._unnumbered(part):
            yield event | {"sequence_number": self._number + 1}

    def _unnumbered(self, part: MessagePart) -> Iterator[Json]:
        kind, prefix, text = _ITEMS[part.kind]
        last = self._items[-1] if self._items else None
        is_open = last and last.fields.get("type") == kind and not last.has_whole_text
        if part.kind is PartKind.CALL or not last or last.is_done or not is_open:
            yield from last.closing("completed") if last and not last.is_done else ()
            fields: Json = {"id": new_id(prefix), "type": kind, "status": "in_progress"}
            if part.call is None:
                fields |= {"role": "assistant"} if kind == "message" else dict[str, Any](summary=[])
                fields["content"] = []
            else:
                fields |= {"call_id": part.call.get("id") or new_id("call"), "name": part.text}
                tool = next((each for each in self._tools if each.get("name") == part.text), {})
                fields |= {"arguments": "", "namespace": tool.get("namespace")}
            added = {"type": "response.output_item.added", "output_index": len(self._items)}
            yield added | {"item": fields}
        item = self._items[-1]
        place = {"item_id": item.fields.get("id"), "output_index": item.index}
        if part.call is None:
            place |= {"content_index": 0}
            if item is not last:
                empty = {"type": text, "text": "", "annotations": []}
                yield {"type": "response.content_part.added"} | place | {"part": empty}
        if part.kind is not PartKind.CALL:
            event = item.delta or {"type": f"response.{text}.delta"} | place
            yield event | {"delta": part.text, "logprobs": []}

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        status = "incomplete" if outcome.reason == "length" else "completed"
        events = [each for item in self._items if not item.is_done for each in item.closing(status)]
        # llama-server's first event has neither.
        began = int(time.time() - outcome.seconds)
        response = {"model": self.body.get("model"), "created_at": began} | self._response
        cached = {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0}
        response |= {
            "status": status,
            "incomplete_details": None if status == "completed" else {"reason": _CAP},
            "output": [item.fields for item in self._items],
            "usage": {
                "input_tokens": outcome.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": outcome.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
                "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
            },
        }
        events.append({"type": f"response.{status}", "response": response})
        return [each | {"sequence_number": n} for n, each in enumerate(events, self._number + 1)]

    def with_report(self, event: Json, report: Json) -> Json:
        return event | {"response": event["response"] | {"pykls": report}}

    @staticmethod
    def failure(error: ApiError) -> Json:
        return {"type": "error", "message": error.body["error"]["message"]} | error.body
