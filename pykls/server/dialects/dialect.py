"""An API: how its requests are read, and how its answers are read and written."""

import json
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.referee import TOP_LOGPROBS, Messages
from pykls.guard.request import UserRequest, text_in
from pykls.server.dialects.framing import EVENT_STREAM, Json, sse
from pykls.server.errors import ApiError

# ollama takes these in any case, and Go's clients often send capitals. We would overlook them.
_READ_FIELDS = {
    *("model", "messages", "prompt", "input", "system", "images", "stream", "options", "raw"),
    *("format", "response_format", "max_tokens", "tools", "suffix", "template", "context"),
}


class PartKind(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # its text is the function's name
    ARGUMENTS = auto()
    CALL_END = auto()  # never on the wire


class MessagePart(NamedTuple):
    kind: PartKind
    text: str
    call: Json | None = None  # as the server wrote it


class EventSummary(NamedTuple):
    parts: list[MessagePart]
    finish: str | None = None  # "stop" or "length"
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    logprob: float = -math.inf  # of its least likely token


@dataclass(frozen=True)
class RetrySampling:
    seed: int
    temperature: float
    strength: float  # of penalties on repetition: 0 for none, 1 for usual ones


@dataclass(frozen=True)
class RetryRequest:
    """How a request differs from the client's."""

    max_tokens: int | None = None
    sampling: RetrySampling | None = None
    reasoning: str = ""  # to go on from
    content: str = ""
    ends_reasoning: bool = False
    thinks_on: bool = False  # `content` is an open thought, and what follows it comes as content
    may_call: bool = True
    logprobs: bool = False

    @property
    def continues(self) -> bool:
        return bool(self.reasoning or self.content)


@dataclass(frozen=True)
class AnswerEnd:
    """Of an answer whose ending we write."""

    reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of those
    seconds: float
    prompt_seconds: float  # until the first text
    cached_tokens: int = 0  # of the prompt's
    stop_string: str | None = None


class Dialect(ABC):
    """One request and its answer. A body or an event of another shape raises one of MISSHAPEN."""

    media_type: ClassVar[str] = EVENT_STREAM
    heartbeat: ClassVar[bytes] = b": waiting\n\n"
    last_frame: ClassVar[bytes] = b""
    streams_by_default: ClassVar[bool] = False
    repeats_text_at_end: ClassVar[bool] = False  # so even a stream's events must be folded
    can_retry: ClassVar[bool] = True
    has_reasoning_prefill: ClassVar[bool] = False

    def __init__(self, path: str, body: Json) -> None:
        self.path, self.body = path, body
        if any(name.lower() in _READ_FIELDS and not name.islower() for name in body):
            raise TypeError("a field has capitals")
        self.is_streamed = self.streams(body)

    @classmethod
    def streams(cls, body: Json) -> bool:
        if not isinstance(stream := body.get("stream"), bool | None):
            raise TypeError("stream is no boolean")
        return cls.streams_by_default if stream is None else stream

    def as_openai(self) -> Json:
        """The same request as a chat or a text completion. Fields that we do not know stay."""
        return self.body

    def restated(self, own: Json, *read: str) -> Json:
        """The body less the fields that were `read`, with those of `own` that have a value."""
        rest = {name: each for name, each in self.body.items() if name not in read}
        return rest | {name: each for name, each in own.items() if each is not None}

    @property
    def unoffered_tools(self) -> list[str]:
        """The types of those that are no functions."""
        return []

    @property
    def only_loads(self) -> bool:
        return False

    def opening(self, model: str, prompt_tokens: int) -> list[Json]:
        """The events before any text, if the answer is all ours."""
        return []

    @property
    @abstractmethod
    def messages(self) -> list[Json]:
        """In OpenAI's format."""

    @property
    def prompt(self) -> str:
        return "\n".join(text_in(each.get("content")) for each in self.messages)

    def user_request(self) -> UserRequest:
        is_single = self.body.get("parallel_tool_calls") is False
        return UserRequest(self.messages, json.dumps(self.schema), not is_single)

    def side_question(self, messages: Messages) -> tuple[str, Json]:
        """The path and the body of a request for one token's logprobs, with thinking off."""
        body = {"model": self.body["model"]} if "model" in self.body else {}
        body |= {"messages": messages, "max_tokens": 1, "temperature": 0, "stream": False}
        body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        return "/v1/chat/completions", body | {"chat_template_kwargs": {"enable_thinking": False}}

    @property
    @abstractmethod
    def max_tokens(self) -> int | None: ...

    @property
    def sampling(self) -> Json:
        """Where `temperature` and `seed` are."""
        return self.body

    @property
    def schema(self) -> Json | None:
        """Empty for any JSON, and None for free text."""
        return None

    @property
    def obstacle(self) -> str | None:
        """A field that keeps the guard from this request."""
        return None

    @property
    def lost_in_stream(self) -> str | None:
        """What llama-server puts into this request's whole answer, but not all into a stream."""
        turns = self.body.get("messages") or self.body.get("input")
        if isinstance(turns, list) and turns and turns[-1].get("role") == "assistant":
            return "the start that the client gave"
        return "logprobs" if self.body.get("logprobs") or self.body.get("n_probs") else None

    @property
    def needs_prompt_tokens(self) -> bool:
        return True

    @property
    def is_ollama(self) -> bool:
        return False

    def probe(self, question: str) -> "Dialect | None":
        """A request like this one that asks `question`. None if this one cannot be continued."""
        return None

    @staticmethod
    def with_own_budget(body: Json, budget: ReasoningBudget) -> Json:
        """For llama-server to keep. Its versions differ in the name."""
        message = {"reasoning_budget_message": budget.message} if budget.message else {}
        names = "thinking_budget_tokens", "reasoning_budget_tokens"
        return dict.fromkeys(names, budget.tokens) | message | body

    def streamed(self) -> Json:
        return self.body | {"stream": True}

    @abstractmethod
    def request(self, retry: RetryRequest) -> tuple[str, Json]:
        """Its path and its body."""

    @abstractmethod
    def read(self, event: Json) -> EventSummary:
        """Each event of each request, as it arrives."""

    def error_in(self, event: Json) -> Json | None:
        """The body of a whole answer that fails as this event does."""
        if "error" in (event.get("object"), event.get("type")) and "error" not in event:
            return {"error": event}
        return event if event.get("error") else None

    def adopt(self, event: Json) -> Json:
        """A retry's event, as one of the first request that does not finish it."""
        return event

    @abstractmethod
    def fold(self, event: Json) -> None:
        """Add an event that is final to the whole answer."""

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events_of(self, part: MessagePart) -> Iterable[Json]:
        """Each must be folded before the next is taken, if the API repeats its text."""

    @abstractmethod
    def ending(self, outcome: AnswerEnd) -> list[Json]: ...

    def with_report(self, event: Json, report: Json) -> Json:
        return event | {"pykls": report}

    @staticmethod
    def failure(error: ApiError) -> Json:
        return error.body

    @staticmethod
    def frame(event: Json) -> bytes:
        return sse(event, event.get("type"))


MISSHAPEN = (AttributeError, IndexError, KeyError, TypeError, ValueError)


def text_parts(reasoning: Any, content: Any) -> list[MessagePart]:
    parts = []
    if reasoning and isinstance(reasoning, str):
        parts.append(MessagePart(PartKind.REASONING, reasoning))
    if content and isinstance(content, str):
        parts.append(MessagePart(PartKind.CONTENT, content))
    return parts


def listed_logprobs(answer: Json) -> list[Json]:
    """Of an event or a whole answer, in OpenAI's format or ollama's."""
    found = (answer.get("choices") or [answer])[0].get("logprobs") or []
    return list(found.get("content") or () if isinstance(found, dict) else found)


def least_logprob(event: Json) -> float:
    logprobs = (each.get("logprob") for each in listed_logprobs(event) if isinstance(each, dict))
    return min((each for each in logprobs if isinstance(each, int | float)), default=-math.inf)


def thinking_fields(is_on: bool) -> Json:
    """Of a chat request. The budget is for templates that have no switch."""
    fields: Json = {"chat_template_kwargs": {"enable_thinking": is_on}}
    return fields if is_on else fields | {"thinking_budget_tokens": 0}


def chat_message(role: str, **fields: Any) -> Json:
    return {"role": role, "content": ""} | {name: each for name, each in fields.items() if each}


def chat_call(identifier: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def chat_tool(tool: Json, parameters: Json | None) -> Json:
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": parameters or {}}}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def first_cap(fields: Json, *names: str) -> int | None:
    """Servers take a negative one, and ollama also 0, for no limit."""
    cap = next((fields[name] for name in names if fields.get(name) is not None), None)
    return int(cap) if isinstance(cap, int | float) and 1 <= cap < 2**31 else None


def count_in(fields: Json, name: str) -> int | None:
    count = fields.get(name)
    return count if isinstance(count, int) and count > 0 else None


def raised(fields: Json, least: dict[str, float]) -> Json:
    """The client's own penalties hold where they are the stronger."""
    given = {name: fields[name] for name in least if isinstance(fields.get(name), int | float)}
    return {name: max(round(value, 3), given.get(name, value)) for name, value in least.items()}


def merge(whole: Json, delta: Json, texts: frozenset[str]) -> None:
    """Lists, and the fields in `texts`, grow. Of other values the last one counts."""
    for name, value in delta.items():
        before = whole.get(name)
        if value is None:
            whole.setdefault(name)
        elif isinstance(value, dict) and isinstance(before, dict):
            merge(before, value, texts)
        elif type(before) is type(value) and (name in texts or isinstance(value, list)):
            whole[name] += value
        else:
            whole[name] = value
