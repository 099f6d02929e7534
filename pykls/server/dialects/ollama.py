"""ollama's /api/chat and /api/generate."""

import json
from abc import abstractmethod
from datetime import datetime, timezone

from pykls.guard.calls import parsed
from pykls.guard.referee import TOP_LOGPROBS, Messages
from pykls.guard.request import PROMPT
from pykls.server.dialects.dialect import (
    AnswerEnd,
    Dialect,
    EventSummary,
    MessagePart,
    PartKind,
    RetryRequest,
    count_in,
    first_cap,
    least_logprob,
    merge,
    raised,
    text_parts,
    thinking_fields,
)
from pykls.server.dialects.framing import JSON_LINES, Json
from pykls.server.errors import ApiError

_TEXTS = frozenset({"content", "thinking", "response"})
_OF_ITS_TEMPLATES = ("suffix", "template", "context")
# A probe with other values of these would have ollama load the model again.
_LOADING = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")


class _OllamaDialect(Dialect):
    media_type = JSON_LINES
    heartbeat = b" "  # it has no comments, and its clients take no empty line
    streams_by_default = True

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._whole: Json = {}
        self._arguments = ""

    def _common_fields(self, *own: str) -> Json:
        """Its options have llama-server's names."""
        read = "options", "format", "think", "keep_alive", "stream"
        fields = self.sampling | self.restated({}, *read, *own)
        if (cap := fields.pop("num_predict", None)) is not None:
            fields["max_tokens"] = cap or -1
        if given := self.body.get("format"):
            fields["json_schema"] = {} if given == "json" else given
        if (think := self.body.get("think")) is None:
            return fields
        effort = {"reasoning_effort": think} if isinstance(think, str) else {}
        return thinking_fields(bool(think)) | effort | fields

    @abstractmethod
    def _continued(self, body: Json, retry: RetryRequest) -> tuple[str, Json]: ...

    @abstractmethod
    def _holding(self, message: Json) -> Json:
        """The fields of an event with this `content`, `thinking` and `tool_calls`."""

    @property
    def sampling(self) -> Json:
        return dict(self.body.get("options") or {})

    @property
    def max_tokens(self) -> int | None:
        return first_cap(self.sampling, "num_predict")

    @property
    def schema(self) -> Json | None:
        given = self.body.get("format")
        return given if isinstance(given, dict) else {} if given else None

    @property
    def is_ollama(self) -> bool:
        return True

    @property
    def _loading(self) -> Json:
        options = {name: value for name, value in self.sampling.items() if name in _LOADING}
        kept = {name: self.body[name] for name in ("model", "keep_alive") if name in self.body}
        return kept | {"options": options}

    def side_question(self, messages: Messages) -> tuple[str, Json]:
        body: Json = self._loading | {"messages": messages, "stream": False, "think": False}
        body["options"] |= {"num_predict": 1, "temperature": 0}
        return "/api/chat", body | {"logprobs": True, "top_logprobs": TOP_LOGPROBS}

    def request(self, retry: RetryRequest) -> tuple[str, Json]:
        options = self.sampling | ({"num_predict": retry.max_tokens} if retry.max_tokens else {})
        if sampling := retry.sampling:
            options |= {"seed": sampling.seed, "temperature": sampling.temperature}
            if sampling.strength:
                penalties = {"repeat_penalty": 1.05 + 0.1 * sampling.strength, "repeat_last_n": 256}
                options |= raised(options, penalties)
        body = self.streamed() | {"options": options}
        if retry.ends_reasoning:
            body["think"] = False
        if retry.logprobs:
            body["logprobs"] = True
        if not retry.may_call:
            body.pop("tools", None)
        return self._continued(body, retry) if retry.content else (self.path, body)

    def read(self, event: Json) -> EventSummary:
        message = _message_in(event)
        parts = text_parts(message.get("thinking"), message.get("content"))
        for call in message.get("tool_calls") or ():
            function = call["function"]
            arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
            parts.append(MessagePart(PartKind.CALL, str(function["name"]), call))
            parts.append(MessagePart(PartKind.ARGUMENTS, arguments, call))
        if not event.get("done"):
            return EventSummary(parts, logprob=least_logprob(event))
        finish = "length" if event.get("done_reason") == "length" else "stop"
        counts = count_in(event, "prompt_eval_count"), count_in(event, "eval_count")
        return EventSummary(parts, finish, *counts)

    def adopt(self, event: Json) -> Json:
        logprobs = {"logprobs": event["logprobs"]} if "logprobs" in event else {}
        return self._event(_message_in(event)) | logprobs

    def fold(self, event: Json) -> None:
        merge(self._whole, event, _TEXTS)

    def whole(self) -> Json:
        return self._whole

    def _event(self, message: Json) -> Json:
        now = datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")
        head = {"model": self.body.get("model"), "created_at": now}
        return head | self._holding({"content": ""} | message) | {"done": False}

    def events_of(self, part: MessagePart) -> list[Json]:
        if part.call is None:
            name = "thinking" if part.kind is PartKind.REASONING else "content"
            return [self._event({name: part.text})]
        # A call is sent whole.
        self._arguments = "" if part.kind is PartKind.CALL else self._arguments + part.text
        if not isinstance(arguments := "}" in part.text and parsed(self._arguments), dict):
            return []
        function = part.call["function"] | {"arguments": arguments}
        return [self._event({"tool_calls": [part.call | {"function": function}]})]

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        total, prompt = int(outcome.seconds * 1e9), int(outcome.prompt_seconds * 1e9)
        last = {
            "done": True,
            "done_reason": "stop" if outcome.reason == "tool_calls" else outcome.reason,
            "total_duration": total,
            "load_duration": 0,  # it cannot be told from the prompt's
            "prompt_eval_count": outcome.prompt_tokens,
            "prompt_eval_duration": prompt,
            "eval_count": outcome.completion_tokens,
            "eval_duration": total - prompt,
        }
        return [self._event({}) | last]

    @staticmethod
    def failure(error: ApiError) -> Json:
        return {"error": error.body["error"]["message"]}

    @staticmethod
    def frame(event: Json) -> bytes:
        return f"{json.dumps(event)}\n".encode()


def _message_in(event: Json) -> Json:
    if "message" in event:
        return dict(event["message"])
    thinking = {"thinking": event["thinking"]} if event.get("thinking") else {}
    return {"content": event.get("response") or ""} | thinking


def _as_openai(message: Json) -> Json:
    images = {"content": [{"type": "image"}], "role": "user"} if message.get("images") else {}
    return {"name": message.get("tool_name")} | message | images


def _prefill(retry: RetryRequest) -> Json:
    thinking = {"thinking": retry.reasoning} if retry.reasoning else {}
    return {"role": "assistant", "content": retry.content} | thinking


class OllamaChatDialect(_OllamaDialect):
    @property
    def messages(self) -> list[Json]:
        return list(self.body.get("messages") or ())

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def as_openai(self) -> Json:
        return self._common_fields() | {"messages": [*map(_as_openai, self.messages)]}

    def probe(self, question: str) -> Dialect | None:
        if any(last.get("role") == "assistant" for last in (self.body.get("messages") or ())[-1:]):
            return None
        messages = [{"role": "user", "content": question}]
        return OllamaChatDialect(self.path, self._loading | {"messages": messages})

    def _continued(self, body: Json, retry: RetryRequest) -> tuple[str, Json]:
        return self.path, body | {"messages": [*body["messages"], _prefill(retry)]}

    def _holding(self, message: Json) -> Json:
        return {"message": {"role": "assistant"} | message}


class OllamaGenerateDialect(_OllamaDialect):
    @property
    def messages(self) -> list[Json]:
        body = self.body
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        images = {"images": body["images"]} if body.get("images") else {}
        role = PROMPT if body.get("raw") else "user"
        return [*system, {"role": role, "content": body.get("prompt")} | images]

    @property
    def only_loads(self) -> bool:
        return not self.body.get("prompt")

    def as_openai(self) -> Json:
        if found := next(filter(self.body.get, _OF_ITS_TEMPLATES), None):
            raise ApiError(400, f"{found} is not supported; use /api/chat, or raw")
        fields = self._common_fields("prompt", "system", "images", "raw")
        if self.body.get("raw") and not self.body.get("images"):
            return fields | {"prompt": str(self.body.get("prompt"))}
        return fields | {"messages": [*map(_as_openai, self.messages)]}

    def probe(self, question: str) -> Dialect | None:
        if any(map(self.body.get, _OF_ITS_TEMPLATES)):
            return None
        fields = {"prompt": f"{question}\n", "raw": bool(self.body.get("raw"))}
        return OllamaGenerateDialect(self.path, self._loading | fields)

    def _continued(self, body: Json, retry: RetryRequest) -> tuple[str, Json]:
        if body.get("raw"):
            return self.path, body | {"prompt": f"{body.get('prompt') or ''}{retry.content}"}
        # Only a chat has a place for the start of the answer.
        rest = {k: v for k, v in body.items() if k not in ("prompt", "system", "images", "raw")}
        path = self.path.removesuffix("generate") + "chat"
        return path, rest | {"messages": [*self.messages, _prefill(retry)]}

    def _holding(self, message: Json) -> Json:
        thinking = {"thinking": message["thinking"]} if message.get("thinking") else {}
        return {"response": message["content"]} | thinking
