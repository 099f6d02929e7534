"""OpenAI's chat and text completions, with the extra fields of llama-server and vLLM."""

from abc import abstractmethod
from typing import Any, ClassVar

from pykls.guard.referee import Messages
from pykls.guard.request import PROMPT
from pykls.server.dialects.dialect import (
    AnswerEnd,
    Dialect,
    EventSummary,
    MessagePart,
    PartKind,
    RetryRequest,
    RetrySampling,
    count_in,
    first_cap,
    least_logprob,
    merge,
    raised,
    text_parts,
)
from pykls.server.dialects.framing import DONE, Json

CHAT, CHAT_CHUNK, TEXT = "chat.completion", "chat.completion.chunk", "text_completion"

_CAPS = ("n_predict", "max_completion_tokens", "max_tokens")
_ENVELOPE = ("id", "object", "created", "model", "system_fingerprint")
_TEXTS = frozenset({"content", "reasoning_content", "reasoning", "refusal", "text", "arguments"})
_SEVERAL = ("n", "n_cmpl", "best_of")
# A stream would not give these answers as they are, or we could not tell where they may end.
_OBSTACLES = (
    *("echo", "use_beam_search", "audio", "functions", "ignore_eos", "grammar"),
    *("guided_grammar", "guided_regex", "guided_choice", "response_fields"),
)


def chat_choice(index: int, delta: Json, **fields: Any) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields


def text_choice(index: int, text: str, **fields: Any) -> Json:
    return {"text": text, "index": index, "logprobs": None, "finish_reason": None} | fields


def schema_of(form: Json | None) -> Json | None:
    """Of a `response_format`."""
    if not form or form.get("type", "text") == "text":
        return None
    return dict((form.get("json_schema") or form).get("schema") or {})


def chat_format(form: Json | None) -> Json | None:
    """The `response_format` for one that has its schema beside its type."""
    return {"type": form["type"], "json_schema": form} if form else None


class _OpenAIDialect(Dialect):
    last_frame = DONE
    _whole_kind: ClassVar[str]

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._envelope: Json = {}
        self._whole: Json = {}
        self._choice: Json = {}

    @abstractmethod
    def _parts(self, choice: Json) -> list[MessagePart]: ...

    @abstractmethod
    def _changes(self, retry: RetryRequest) -> Json: ...

    @abstractmethod
    def _last_choice(self, reason: str) -> Json: ...

    @property
    def max_tokens(self) -> int | None:
        return first_cap(self.body, *_CAPS)

    @property
    def schema(self) -> Json | None:
        body, structured = self.body, self.body.get("structured_outputs") or {}
        for given in (body.get("json_schema"), body.get("guided_json"), structured.get("json")):
            if given is not None:
                return dict(given)
        return {} if structured.get("json_object") else schema_of(body.get("response_format"))

    @property
    def obstacle(self) -> str | None:
        body = self.body
        found = [name for name in _SEVERAL if body.get(name) not in (None, 1)]
        found += [name for name in _OBSTACLES if body.get(name)]
        if body.get("prompt_logprobs") is not None:
            found.append("prompt_logprobs")
        if body.get("structured_outputs") and self.schema is None:
            found.append("structured_outputs")
        return next(iter(found), None)

    @property
    def needs_prompt_tokens(self) -> bool:
        options = self.body.get("stream_options")
        is_asked = isinstance(options, dict) and options.get("include_usage")
        return bool(is_asked) or not self.is_streamed

    def streamed(self) -> Json:
        return super().streamed() | {"stream_options": {"include_usage": True}}

    def request(self, retry: RetryRequest) -> tuple[str, Json]:
        body = self.streamed() | self._changes(retry)
        body.pop("min_tokens", None)  # it may be over the new cap
        if not retry.may_call and body.get("tool_choice") in (None, "auto"):
            body = {name: value for name, value in body.items() if "tool" not in name}
        if retry.max_tokens:
            caps = [name for name in _CAPS if name in body]
            body |= dict.fromkeys(["max_tokens", *caps], retry.max_tokens)
        return self.path, body | (self._sampling(retry.sampling) if retry.sampling else {})

    def _sampling(self, sampling: RetrySampling) -> Json:
        # Each server ignores the others' spellings. On this route ollama has only the last.
        strength = sampling.strength
        penalties = {
            "dry_multiplier": 0.8 * strength,
            "repeat_penalty": 1 + 0.1 * strength,
            "repeat_last_n": 256,
            "repetition_penalty": 1 + 0.1 * strength,
            "frequency_penalty": 0.1 * strength,
        }
        fields = {"seed": sampling.seed, "temperature": sampling.temperature}
        return fields | (raised(self.body, penalties) if strength else {})

    def side_question(self, messages: Messages) -> tuple[str, Json]:
        path, body = super().side_question(messages)
        return path, body | ({"reasoning_effort": "none"} if self.is_ollama else {})

    @property
    def is_ollama(self) -> bool:
        return self._envelope.get("system_fingerprint") == "fp_ollama"

    def read(self, event: Json) -> EventSummary:
        if not self._envelope.get("id"):
            self._envelope = {name: event[name] for name in _ENVELOPE if name in event}
        parts, finish = [], None
        if choices := event.get("choices"):
            parts = self._parts(choices[0])
            if reason := choices[0].get("finish_reason"):
                finish = "length" if reason == "length" else "stop"
        if usage := event.get("usage"):
            counts = count_in(usage, "prompt_tokens"), count_in(usage, "completion_tokens")
            return EventSummary(parts, finish, *counts)
        return EventSummary(parts, finish, logprob=least_logprob(event))

    def adopt(self, event: Json) -> Json:
        return self._envelope | {"choices": [event["choices"][0] | {"finish_reason": None}]}

    def fold(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            merge(self._choice, choice, _TEXTS)
        self._whole |= {name: value for name, value in event.items() if value is not None}

    def whole(self) -> Json:
        return self._whole | {"object": self._whole_kind, "choices": [self._choice]}

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        usage = {
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.completion_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        }
        last = self._envelope | {"choices": [self._last_choice(outcome.reason)]}
        counts = self._envelope | {"choices": [], "usage": usage}
        return [last, counts] if self.needs_prompt_tokens else [last]


class ChatDialect(_OpenAIDialect):
    _whole_kind = CHAT
    has_reasoning_prefill = True

    def __init__(self, path: str, body: Json) -> None:
        super().__init__(path, body)
        self._reasoning_field = "reasoning_content"
        self._call: Json | None = None  # the first fragment of the latest

    @property
    def messages(self) -> list[Json]:
        return list(self.body["messages"])

    def probe(self, question: str) -> Dialect | None:
        # Servers differ on whether they continue a last message of the client's own.
        if any(last.get("role") == "assistant" for last in self.body["messages"][-1:]):
            return None
        model = {"model": self.body["model"]} if "model" in self.body else {}
        messages = [{"role": "user", "content": question}]
        return ChatDialect(self.path, model | {"messages": messages})

    def _changes(self, retry: RetryRequest) -> Json:
        self._call = None
        changes: Json = {"logprobs": True, "top_logprobs": 1} if retry.logprobs else {}
        if retry.continues:
            message = {"role": "assistant", "content": retry.content}
            if retry.reasoning:
                message |= dict.fromkeys(("reasoning_content", "reasoning"), retry.reasoning)
            changes["messages"] = [*self.body["messages"], message]
            # Unless it is told, llama-server goes on with the reasoning of an empty message.
            changes["continue_final_message"] = "content" if retry.ends_reasoning else True
            changes["add_generation_prompt"] = False
        elif retry.ends_reasoning:
            given = self.body.get("chat_template_kwargs")
            variables = given if isinstance(given, dict) else {}
            changes["chat_template_kwargs"] = variables | {"enable_thinking": False}
            if self.is_ollama:
                changes["reasoning_effort"] = "none"
        return changes

    def _parts(self, choice: Json) -> list[MessagePart]:
        delta = choice.get("delta") or choice.get("message") or {}
        reasoning = delta.get("reasoning_content")
        if not reasoning and (reasoning := delta.get("reasoning")):
            self._reasoning_field = "reasoning"
        parts = text_parts(reasoning, delta.get("content"))
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            if _begins_call(call, self._call):
                self._call = call
                parts.append(MessagePart(PartKind.CALL, str(function.get("name") or ""), call))
            if arguments := function.get("arguments"):
                parts.append(MessagePart(PartKind.ARGUMENTS, str(arguments), self._call))
        return parts

    def events_of(self, part: MessagePart) -> list[Json]:
        delta: Json
        if part.call is None:
            name = self._reasoning_field if part.kind is PartKind.REASONING else "content"
            delta = {name: part.text}
        elif part.kind is PartKind.CALL:
            delta = {"tool_calls": [part.call | {"function": {"name": part.text, "arguments": ""}}]}
        else:
            fragment = {"index": part.call.get("index", 0), "function": {"arguments": part.text}}
            delta = {"tool_calls": [fragment]}
        return [self._envelope | {"choices": [chat_choice(0, delta)]}]

    def _last_choice(self, reason: str) -> Json:
        return chat_choice(0, {}, finish_reason=reason)

    def whole(self) -> Json:
        message = self._choice.pop("delta", None) or {}
        calls: list[Json] = []
        for fragment in message.pop("tool_calls", None) or ():
            same = (each for each in reversed(calls) if not _begins_call(fragment, each))
            if (call := next(same, None)) is None:
                calls.append(call := {"function": {"arguments": ""}})
            function = {name: text for name, text in fragment.get("function", {}).items() if text}
            given = {name: value for name, value in fragment.items() if value != ""}
            merge(call, given | {"function": function}, _TEXTS)
        message |= {"role": "assistant", "content": message.get("content") or ""}
        if not self.is_ollama:  # which alone numbers the calls of a whole answer
            calls = [{k: v for k, v in each.items() if k != "index"} for each in calls]
        if calls:
            message["tool_calls"] = calls
        self._choice["message"] = message
        return super().whole()


def _begins_call(fragment: Json, last: Json | None) -> bool:
    if last is None or fragment.get("index") != last.get("index"):
        return True
    return bool(fragment.get("id")) and fragment["id"] != last.get("id")


class TextDialect(_OpenAIDialect):
    _whole_kind = TEXT

    @property
    def _text(self) -> str | None:
        given = self.body.get("prompt")
        only = given[0] if isinstance(given, list) and len(given) == 1 else given
        return only if isinstance(only, str) else None

    @property
    def messages(self) -> list[Json]:
        return [{"role": PROMPT, "content": self._text}]

    @property
    def obstacle(self) -> str | None:
        given = self.body.get("prompt")
        is_batch = isinstance(given, list) and any(type(each) is not int for each in given[1:])
        return "a list of prompts" if is_batch else super().obstacle

    def probe(self, question: str) -> Dialect | None:
        if self._text is None or self.body.get("suffix"):
            return None
        model = {"model": self.body["model"]} if "model" in self.body else {}
        return TextDialect(self.path, model | {"prompt": f"{question}\n"})

    def _changes(self, retry: RetryRequest) -> Json:
        changes: Json = {"logprobs": 1} if retry.logprobs else {}
        return changes | ({"prompt": self.prompt + retry.content} if retry.content else {})

    def _parts(self, choice: Json) -> list[MessagePart]:
        return text_parts(None, choice.get("text"))

    def events_of(self, part: MessagePart) -> list[Json]:
        return [self._envelope | {"choices": [text_choice(0, part.text)]}]

    def _last_choice(self, reason: str) -> Json:
        return text_choice(0, "", finish_reason=reason)
