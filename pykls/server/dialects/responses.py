"""OpenAI's /v1/responses."""

import time
from dataclasses import dataclass, field

from pykls.server.dialects.dialect import (
    AnswerEnd,
    Dialect,
    EventSummary,
    MessagePart,
    PartKind,
    RetryRequest,
    count_in,
    first_cap,
)
from pykls.server.dialects.framing import Json, sse
from pykls.server.dialects.openai import schema_of
from pykls.server.errors import ApiError

_ENDINGS = {"response.completed": "stop", "response.incomplete": "length"}
_DELTAS = {
    "response.output_text.delta": PartKind.CONTENT,
    "response.reasoning_text.delta": PartKind.REASONING,
    "response.reasoning_summary_text.delta": PartKind.REASONING,
    "response.function_call_arguments.delta": PartKind.ARGUMENTS,
}
_PLACE = ("item_id", "output_index", "content_index", "summary_index")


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
            whole: Json = {"arguments": text}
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
        given = self.body.get("input") or []
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [{"role": "system", "content": self.body.get("instructions")}, *turns]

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
        is_bare = event.get("type") == "error" and "error" not in event
        return {"error": event} if is_bare else super().error_in(event)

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

    def event_of(self, part: MessagePart) -> Json | None:
        item = self._items[-1] if self._items else None
        if part.call is not None or item is None or item.has_whole_text or item.is_done:
            return None
        first = {"type": "response.output_text.delta", "item_id": item.fields.get("id")}
        event = item.delta or first | {"output_index": item.index, "content_index": 0}
        return event | {"delta": part.text, "logprobs": [], "sequence_number": self._number + 1}

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        status = "incomplete" if outcome.reason == "length" else "completed"
        events = [each for item in self._items if not item.is_done for each in item.closing(status)]
        # llama-server's first event has neither.
        began = int(time.time() - outcome.seconds)
        response = {"model": self.body.get("model"), "created_at": began} | self._response
        response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status != "completed"
            else None,
            "output": [item.fields for item in self._items],
            "usage": {
                "input_tokens": outcome.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0},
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

    def frame(self, event: Json) -> bytes:
        return sse(event, event.get("type"))
