"""/v1/chat/completions"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from pykls.backend.grammar_host import Matcher
from pykls.chat.call_finder import LearnedCalls
from pykls.chat.formatter import text_of
from pykls.chat.json_schema import call_grammar
from pykls.chat.parser import OutputParser
from pykls.chat.template import template_variables
from pykls.server import requests
from pykls.server.errors import ApiError
from pykls.server.generation import Generation, Piece, grammar_of
from pykls.server.logprobs import chat_logprobs
from pykls.server.messages import MessageReader, as_json
from pykls.server.served import Served
from pykls.server.wire.framing import Json
from pykls.server.wire.openai import CHAT, CHAT_CHUNK, chat_choice
from pykls.server.worker import Work


def chat(served: Served, request: requests.ChatRequest) -> Work:
    return _ChatCompletion(served, request).results()


class _ChatCompletion:
    def __init__(self, served: Served, request: requests.ChatRequest) -> None:
        self._served, self._request, llm = served, request, served.llm
        functions, must_call = _callable_functions(request)
        parts = {"messages": True, "tools": True, "functions": True}
        served.check_length(len(request.model_dump_json(include=parts, exclude_defaults=True)))
        effort = request.reasoning_effort
        variables = {"reasoning_effort": effort} if effort else {}
        variables |= template_variables(request.chat_template_kwargs)
        messages = [as_json(each) for each in request.messages]
        schemas = {each.name: each.parameters for each in functions}
        vocab = llm.vocab
        grammar = (
            call_grammar(vocab.grammars, schemas) if must_call else grammar_of(served, request)
        )
        continues, prefix = _is_continued(request, messages) and not must_call, []
        if continues and grammar and grammar.is_schema:
            prefix = vocab.insertable(text_of(messages[-1]).encode())
            matcher = Matcher(vocab.grammars, grammar, vocab.end_tokens)
            if matcher.allowed_among([], prefix, []) is None:
                if request.continue_final_message:
                    raise ApiError(400, "the message to continue does not fit the JSON schema")
                continues, prefix = False, []
        prompt = llm.chat_prompt(
            messages,
            [requests.Tool(function=each).model_dump() for each in functions],
            variables,
            continues=continues,
            add_generation_prompt=request.add_generation_prompt,
        )
        generation = Generation(served, request, [prompt.tokens], "chatcmpl", grammar)
        self._generation = generation
        generation.stop += llm.template.stop

        form = llm.template.output_format(has_tools=bool(functions))
        finder = partial(LearnedCalls, form, schemas) if functions else None
        generation.guard = replace(generation.guard, messages=messages, new_call_finder=finder)
        self._options: Json = {"opened": prompt.opened, "grammar_prefix": prefix}
        if grammar and grammar.is_schema and prompt.may_reason:
            self._options["reasons_first"] = prompt.opened or llm.template.reasoning
        # GBNF spells out the whole answer, so all of that is content.
        is_free = not grammar or grammar.is_schema
        opened = prompt.opened if is_free else None
        # Under the guard a call is sent whole or not at all.
        self._sends_parts = sends_parts = request.stream and not generation.guard.guard
        self._new_parser = partial(
            OutputParser, form, schemas, opened, is_free, prompt.is_continued, sends_parts
        )
        self._readers: dict[int, MessageReader] = {}

    def results(self) -> Work:
        request, generation, choices = self._request, self._generation, []
        caps = (request.max_completion_tokens, request.max_tokens, self._served.max_tokens)
        cap = next((each for each in caps if each is not None), None)
        logprobs = request.top_logprobs if request.logprobs else None
        with closing(generation.pieces(cap, logprobs=logprobs, **self._options)) as pieces:
            for piece in pieces:
                if piece is None:
                    yield None
                elif request.stream:
                    yield from self._chunks(piece)
                else:
                    choices.append(self._choice(piece))
        if not request.stream:
            yield generation.whole(CHAT, choices)
        elif request.stream_options.include_usage:
            yield generation.envelope(CHAT_CHUNK, []) | generation.usage()

    def _read(self, piece: Piece) -> tuple[MessageReader, Json | None, str | None]:
        """With its logprobs, and why the answer ended."""
        request, answer = self._request, piece.sequence.answer
        if piece.index not in self._readers:
            most_calls = None if request.parallel_tool_calls else 1
            parser = self._new_parser()
            self._readers[piece.index] = MessageReader(parser, most_calls, bool(request.functions))
        reader = self._readers[piece.index]
        reader.read(answer, piece.tokens, is_last=piece.report is not None)
        found = answer.logprobs[piece.tokens]
        has_logprobs = request.logprobs and (found or not request.stream)
        logprobs = chat_logprobs(answer.vocab, found) if has_logprobs else None
        return reader, logprobs, reader.finish_reason(piece.finish_reason)

    def _choice(self, piece: Piece) -> Json:
        reader, logprobs, reason = self._read(piece)
        return {
            "index": piece.index,
            "message": reader.message(),
            "logprobs": logprobs,
            "finish_reason": reason,
            **self._generation.receipt(piece),
        }

    def _chunks(self, piece: Piece) -> Work:
        def chunk(delta: Json, **fields: Any) -> Json:
            choice = chat_choice(piece.index, delta, **fields)
            if "finish_reason" not in fields:
                return self._generation.chunk(CHAT_CHUNK, choice)
            choice |= self._generation.receipt(piece)
            return self._generation.chunk(CHAT_CHUNK, choice, piece.report)

        if piece.index not in self._readers:
            yield chunk({"role": "assistant", "content": ""})
        reader, logprobs, reason = self._read(piece)
        if (delta := reader.delta(self._sends_parts)) or logprobs:
            yield chunk(delta, logprobs=logprobs)
        if reason:
            yield chunk({}, finish_reason=reason)


def _is_continued(request: requests.ChatRequest, messages: list[Json]) -> bool:
    """Whether the last message is the start of the answer."""
    last, roles = messages[-1], [each["role"] for each in messages[-2:]]
    can_go_on = last["role"] == "assistant" and "tool_calls" not in last and len(messages) > 1
    if request.continue_final_message and not can_go_on:
        cause = "needs a last message from the assistant, after another, with no calls"
        raise ApiError(400, f"continue_final_message {cause}")
    if request.continue_final_message is None:
        return can_go_on and roles[0] != "assistant"
    return request.continue_final_message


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
