"""/v1/chat/completions"""

from contextlib import closing
from dataclasses import replace
from typing import Any

from pykls.chat.template import template_variables
from pykls.guard.calls import stuck_calls
from pykls.server import requests
from pykls.server.errors import ApiError
from pykls.server.generation import Generation, Piece
from pykls.server.logprobs import chat_logprobs
from pykls.server.messages import for_template, template_knows_tools
from pykls.server.reasoning import ReasoningSplitter
from pykls.server.schemas import call_grammar, json_grammar
from pykls.server.served import Served
from pykls.server.tools import CallFinder
from pykls.server.worker import Json, Work

_CHUNK = "chat.completion.chunk"


def chat(served: Served, request: requests.ChatRequest) -> Work:
    return _ChatCompletion(served, request).results()


class _ChatCompletion:
    def __init__(self, served: Served, request: requests.ChatRequest) -> None:
        self._served, self._request, llm = served, request, served.llm
        self._functions, must_call = _callable_functions(request)
        parts = {"messages": True, "tools": True, "functions": True}
        served.check_length(len(request.model_dump_json(include=parts, exclude_defaults=True)))
        variables = request.model_dump(include={"reasoning_effort"}, exclude_none=True)
        variables |= template_variables(request.chat_template_kwargs)
        if self._functions and template_knows_tools(llm):
            variables["tools"] = [
                requests.Tool(function=each).model_dump() for each in self._functions
            ]
        prompt = llm.chat_prompt(for_template(llm, request.messages, self._functions), variables)

        self._generation = generation = Generation(served, request, [prompt], "chatcmpl")
        history = (message.model_dump() for message in request.messages)
        generation.guard = replace(generation.guard, stuck_calls=stuck_calls(history))
        generation.stop += llm.template.stop
        grammar, wanted = generation.sampling.grammar, request.response_format
        if must_call:
            grammar = call_grammar(self._functions)
        elif wanted and wanted.type != "text":
            grammar = json_grammar((wanted.json_schema or wanted).shape)
        generation.sampling = replace(generation.sampling, grammar=grammar)
        self._readers: dict[int, _Reader] = {}

    def results(self) -> Work:
        request, generation, choices = self._request, self._generation, []
        caps = (request.max_completion_tokens, request.max_tokens, self._served.max_tokens)
        cap = next((each for each in caps if each is not None), None)
        logprobs = request.top_logprobs if request.logprobs else None
        with closing(generation.pieces(cap, logprobs=logprobs)) as pieces:
            for piece in pieces:
                if piece is None:
                    yield None
                elif request.stream:
                    yield from self._chunks(piece)
                else:
                    choices.append(self._choice(piece))
        if not request.stream:
            yield generation.whole("chat.completion", choices)
        elif request.stream_options.include_usage:
            yield generation.envelope(_CHUNK, []) | generation.usage()

    def _read(self, piece: Piece) -> tuple[Json, Json | None, str | None]:
        """What it adds to the message, its logprobs, and why the answer ended."""
        request, answer = self._request, piece.sequence.answer
        if piece.index not in self._readers:
            self._readers[piece.index] = _Reader(
                ReasoningSplitter(answer, self._generation.sampling.grammar is not None),
                CallFinder(self._functions, request.parallel_tool_calls),
                is_legacy=bool(request.functions),
            )
        delta, reason = self._readers[piece.index].read(piece.text, piece.finish_reason)
        found = answer.logprobs[piece.tokens]
        has_logprobs = request.logprobs and (found or not request.stream)
        return delta, chat_logprobs(answer.vocab, found) if has_logprobs else None, reason

    def _choice(self, piece: Piece) -> Json:
        delta, logprobs, reason = self._read(piece)
        has_call = "tool_calls" in delta or "function_call" in delta
        message = {"role": "assistant", "content": None if has_call else ""} | delta
        return {
            "index": piece.index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _chunks(self, piece: Piece) -> Work:
        def chunk(delta: Json, **fields: Any) -> Json:
            choice = {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": None}
            report = piece.report if "finish_reason" in fields else None
            return self._generation.chunk(_CHUNK, choice | fields, report)

        if piece.index not in self._readers:
            yield chunk({"role": "assistant", "content": ""})
        delta, logprobs, reason = self._read(piece)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        if delta or logprobs:
            yield chunk(delta, logprobs=logprobs)
        if reason:
            yield chunk({}, finish_reason=reason)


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
