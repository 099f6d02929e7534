"""One conversation with tools, through each API's own client, as its documentation has it.

Each function takes a server's root, and yields the model's turns until one has no call.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import anthropic
import ollama
import openai

_OPTIONS: dict[str, Any] = {"api_key": "key", "max_retries": 0, "timeout": 3600}
_MOST_TOKENS = 1024


class ModelTurn(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, Any]]  # names and arguments


@dataclass(frozen=True)
class Errand:
    request: str
    functions: list[Any]  # each with a name, a description and parameters
    result: Callable[[str, Any], str]
    streams: bool = True
    model: str = "any"

    @property
    def messages(self) -> list[Any]:
        return [{"role": "user", "content": self.request}]

    @property
    def tools(self) -> list[Any]:
        return [{"type": "function", "function": each} for each in self.functions]


def chat_turns(create: Callable[..., Any], errand: Errand) -> Iterator[ModelTurn]:
    messages = errand.messages
    while True:
        reply = create(
            messages=messages, tools=errand.tools, temperature=0, max_tokens=_MOST_TOKENS
        )
        message = reply.choices[0].message
        made = message.tool_calls or []
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in made]
        yield ModelTurn(getattr(message, "reasoning_content", ""), message.content or "", calls)
        if not calls:
            return
        messages.append(message.model_dump(exclude_none=True))
        for each, call in zip(made, calls, strict=True):
            result = errand.result(*call)
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})


def _chat(url: str, errand: Errand) -> Iterator[ModelTurn]:
    def create(**fields: Any) -> Any:
        if not errand.streams:
            return client.chat.completions.create(model=errand.model, **fields)
        with client.chat.completions.stream(model=errand.model, **fields) as stream:
            return stream.until_done().current_completion_snapshot

    with openai.OpenAI(base_url=f"{url}/v1", **_OPTIONS) as client:
        yield from chat_turns(create, errand)


def _responses(url: str, errand: Errand) -> Iterator[ModelTurn]:
    items = errand.messages
    fields: dict[str, Any] = {"model": errand.model, "input": items, "temperature": 0}
    fields["tools"] = [{"type": "function"} | each for each in errand.functions]
    fields["max_output_tokens"] = _MOST_TOKENS
    with openai.OpenAI(base_url=f"{url}/v1", **_OPTIONS) as client:
        while True:
            reply: Any
            if errand.streams:
                with client.responses.stream(**fields) as stream:
                    last: Any = list(stream)[-1]
                    reply = last.response
            else:
                reply = client.responses.create(**fields)
            made = [each for each in reply.output if each.type == "function_call"]
            calls = [(each.name, json.loads(each.arguments)) for each in made]
            thoughts = (each.content for each in reply.output if each.type == "reasoning")
            thought = "".join(part.text for each in thoughts for part in each)
            yield ModelTurn(thought, reply.output_text, calls)
            if not calls:
                return
            items += reply.output
            for each, call in zip(made, calls, strict=True):
                result = {"call_id": each.call_id, "output": errand.result(*call)}
                items.append({"type": "function_call_output"} | result)


def _anthropic(url: str, errand: Errand) -> Iterator[ModelTurn]:
    messages = errand.messages
    fields: dict[str, Any] = {"model": errand.model, "messages": messages}
    fields |= {"max_tokens": _MOST_TOKENS, "extra_body": {"temperature": 0}}
    fields["tools"] = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in errand.functions
    ]
    with anthropic.Anthropic(base_url=url, **_OPTIONS) as client:
        while True:
            if errand.streams:
                with client.messages.stream(**fields) as stream:
                    blocks: list[Any] = stream.get_final_message().content
            else:
                blocks = client.messages.create(**fields).content
            made = [each for each in blocks if each.type == "tool_use"]
            thought = "".join(each.thinking for each in blocks if each.type == "thinking")
            text = "".join(each.text for each in blocks if each.type == "text")
            yield ModelTurn(thought, text, [(each.name, each.input) for each in made])
            if not made:
                return
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": e.id,
                    "content": errand.result(e.name, e.input),
                }
                for e in made
            ]
            messages += [{"role": "assistant", "content": blocks}]
            messages += [{"role": "user", "content": results}]


def _ollama(url: str, errand: Errand) -> Iterator[ModelTurn]:
    messages, client = errand.messages, ollama.Client(url, trust_env=False)
    fields: dict[str, Any] = {"tools": errand.tools, "stream": errand.streams}
    fields["options"] = {"temperature": 0, "num_predict": _MOST_TOKENS}
    while True:
        reply = client.chat(errand.model, messages, **fields)
        parts = [each.message for each in (reply if errand.streams else [reply])]
        made = [call for each in parts for call in each.tool_calls or ()]
        calls = [(each.function.name, each.function.arguments) for each in made]
        thought = "".join(each.thinking or "" for each in parts)
        text = "".join(each.content or "" for each in parts)
        yield ModelTurn(thought, text, calls)
        if not calls:
            return
        said = {"content": text, "thinking": thought, "tool_calls": made}
        messages.append({"role": "assistant"} | said)
        for call in calls:
            messages.append({"role": "tool", "tool_name": call[0], "content": errand.result(*call)})


CLIENTS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "ollama": _ollama}
