"""/v1/chat/completions"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from pykls.chat.model import ChatModel
from pykls.compat.request import template_variables
from pykls.guard.calls import stuck_calls
from pykls.server import requests
from pykls.server.errors import ApiError
from pykls.server.generation import Generation, Served
from pykls.server.messages import as_text, for_template, template_knows_tools
from pykls.server.reasoning import ReasoningSplitter
from pykls.server.schemas import call_grammar, json_grammar
from pykls.server.tools import CallFinder
from pykls.server.worker import Json, Work


def chat(served: Served, request: requests.ChatRequest) -> Work:
    return _Chat(served, request).results


class _Chat:
    def __init__(self, served: Served, request: requests.ChatRequest) -> None:
        self._request = request
        self._generation = Generation(
            served, request, request.max_completion_tokens or request.max_tokens
        )
        llm, arguments = served.llm, self._generation.arguments
        self._functions, must_call = _callable_functions(request)
        parts = {"messages": True, "tools": True, "functions": True}
        served.check_length(len(request.model_dump_json(include=parts, exclude_defaults=True)))
        arguments["messages"] = for_template(llm, request.messages, self._functions)
        history = (message.model_dump() for message in request.messages)
        self._generation.oversight["stuck_calls"] = stuck_calls(history)
        arguments["chat_template_kwargs"] = as_text(
            llm, template_variables(request.chat_template_kwargs)
        )
        if self._functions and template_knows_tools(llm):
            tools = [requests.Tool(function=each).model_dump() for each in self._functions]
            arguments["tools"] = as_text(llm, tools)
        if request.logprobs:
            served.check_logprobs()
            arguments |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        wanted = request.response_format
        if must_call:
            arguments["grammar"] = call_grammar(self._functions)
        elif wanted and wanted.type != "text":
            arguments["grammar"] = json_grammar((wanted.json_schema or wanted).shape)

    def results(self) -> Generator[Json, None, None]:
        generation = self._generation
        with generation.running() as llm:
            response: Any = llm.create_chat_completion(**generation.arguments)
            if not self._request.stream:
                yield self._whole(llm, response["choices"][0])
                return
            with closing(response):
                yield from self._chunks(llm, (chunk["choices"][0] for chunk in response))

    def _reader(self, llm: ChatModel) -> "_Reader":
        is_constrained = "grammar" in self._generation.arguments
        return _Reader(
            ReasoningSplitter(llm, is_constrained),
            CallFinder(self._functions, self._request.parallel_tool_calls),
            is_legacy=bool(self._request.functions),
        )

    def _whole(self, llm: ChatModel, choice: Json) -> Json:
        delta, reason = self._reader(llm).read(
            choice["message"]["content"], choice["finish_reason"]
        )
        has_call = "tool_calls" in delta or "function_call" in delta
        message = {"role": "assistant", "content": None if has_call else ""} | delta
        choices = [choice | {"message": message, "finish_reason": reason}]
        generation = self._generation
        whole = generation.envelope("chatcmpl", "chat.completion", choices)
        return whole | generation.usage() | generation.report()

    def _chunks(self, llm: ChatModel, choices: Iterator[Json]) -> Iterator[Json]:
        reader = self._reader(llm)
        for choice in choices:
            if "role" in choice["delta"]:
                yield self._chunk({"role": "assistant", "content": ""})
                continue
            piece, reason = choice["delta"].get("content", ""), choice["finish_reason"]
            delta, reason = reader.read(self._generation.streamed(piece, bool(reason)), reason)
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
            if delta or choice["logprobs"]:
                yield self._chunk(delta, logprobs=choice["logprobs"])
            if reason:
                yield self._chunk({}, finish_reason=reason) | self._generation.report()
        if self._request.stream_options.include_usage:
            yield self._chunk({}) | {"choices": []} | self._generation.usage()

    def _chunk(self, delta: Json, **fields: Any) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        return self._generation.envelope("chatcmpl", "chat.completion.chunk", [choice])


class _Reader:
    """Sorts the model's text into reasoning, content and calls."""

    def __init__(self, splitter: ReasoningSplitter, finder: CallFinder, is_legacy: bool) -> None:
        self._splitter, self._finder, self._is_legacy = splitter, finder, is_legacy

    def read(self, text: str, finish_reason: str | None) -> tuple[Json, str | None]:
        reasoning, content = self._splitter.feed(text, is_last=finish_reason is not None)
        delta: Json = {"reasoning_content": reasoning, "content": self._finder.feed(content)}
        if finish_reason:
            rest, calls = self._finder.finish()
            delta["content"] += rest
            if calls:
                key = "function_call" if self._is_legacy else "tool_calls"
                delta[key] = calls[0]["function"] if self._is_legacy else calls
                finish_reason = key if finish_reason == "stop" else finish_reason
        return {name: value for name, value in delta.items() if value}, finish_reason


def _callable_functions(request: requests.ChatRequest) -> tuple[list[requests.Function], bool]:
    """And whether one must be called."""
    functions = [tool.function for tool in request.tools] + request.functions
    choice = request.function_call or request.tool_choice
    if choice == "required" and not functions:
        raise ApiError(400, 'tool_choice is "required", but there are no tools')
    if isinstance(choice, str):
        return [] if choice == "none" else functions, choice == "required"
    name = choice.name if isinstance(choice, requests.Named) else choice.function.name
    if chosen := [function for function in functions if function.name == name]:
        return chosen[:1], True
    raise ApiError(400, f"tool_choice names {name}, which is not among the tools")
