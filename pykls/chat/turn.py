"""One chat completion, for the server and for `Llama`: its prompt, its grammar and its choices."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pykls.backend.grammar_host import GrammarSource, Matcher
from pykls.chat.call_finder import LearnedCalls
from pykls.chat.fields import ChatFields, Function, Named, Tool
from pykls.chat.formatter import text_of
from pykls.chat.json_schema import call_grammar
from pykls.chat.logprobs import chat_logprobs
from pykls.chat.message_reader import MessageReader
from pykls.chat.parser import OutputParser
from pykls.chat.probes import Json
from pykls.chat.template import ChatTemplate, template_variables
from pykls.engine.answer import Answer
from pykls.engine.guard_config import GuardConfig


class ChatTurn:
    def __init__(
        self,
        request: ChatFields,
        template: ChatTemplate,
        variables: Mapping[str, Any],
        guard: GuardConfig,
        grammar: GrammarSource | None,
    ) -> None:
        """A call that must be made takes the place of the `grammar`."""
        self._request, vocab = request, template.vocab
        functions, must_call = _callable_functions(request)
        effort = request.reasoning_effort
        given = {"reasoning_effort": effort} if effort else {}
        given |= template_variables(request.chat_template_kwargs)
        messages = [each.as_json() for each in request.messages]
        schemas = {each.name: each.parameters for each in functions}
        if must_call:
            grammar = call_grammar(vocab.grammars, schemas)
        continues, prefix = _is_continued(request, messages) and not must_call, []
        if continues and grammar and grammar.is_schema:
            prefix = vocab.insertable(text_of(messages[-1]).encode())
            matcher = Matcher(vocab.grammars, grammar, vocab.end_tokens)
            if matcher.allowed_among([], prefix, []) is None:
                if request.continue_final_message:
                    raise ValueError("the message to continue does not fit the JSON schema")
                continues, prefix = False, []
        tools = [Tool(function=each).model_dump() for each in functions]
        said, tools, given = template.as_text([messages, tools, given])
        prompt = template.for_request(
            said, tools, {**variables, **given}, continues, request.add_generation_prompt
        )
        self.prompt, self.grammar = prompt.tokens, grammar

        form = template.output_format(has_tools=bool(functions))
        finder = partial(LearnedCalls, form, schemas) if functions else None
        self.guard = replace(
            guard, messages=messages, new_call_finder=finder, has_tools=bool(functions)
        )
        # Fields of the engine's `Request`.
        self.options: Json = {"opened": prompt.opened, "grammar_prefix": prefix}
        self.options["logprobs"] = request.top_logprobs if request.logprobs else None
        if grammar and grammar.is_schema and prompt.may_reason:
            self.options["reasons_first"] = prompt.opened or template.reasoning
        # GBNF spells out the whole answer, so all of that is content.
        is_free = not grammar or grammar.is_schema
        opened = prompt.opened if is_free else None
        # Under the guard a call is sent whole or not at all.
        self._sends_parts = sends_parts = request.stream and not guard.guard
        self._new_parser = partial(
            OutputParser, form, schemas, opened, is_free, prompt.is_continued, sends_parts
        )
        # A model that has not learned to wait for a result makes its next call with a guess.
        caps, asked = template.for_tools.caps, request.parallel_tool_calls
        self._is_parallel = caps.tool_calls or not caps.tools if asked is None else asked
        self._readers: dict[int, MessageReader] = {}

    def choices(
        self, index: int, answer: Answer, tokens: slice, reason: str | None
    ) -> Iterator[Json]:
        """Those of a stream's next chunks, or the one of a whole answer, which has a `reason`."""
        request, empty = self._request, {"index": index, "logprobs": None, "finish_reason": None}
        if index not in self._readers:
            most_calls = None if self._is_parallel else 1
            parser = self._new_parser()
            self._readers[index] = MessageReader(parser, most_calls, bool(request.functions))
            if request.stream:
                yield empty | {"delta": {"role": "assistant", "content": ""}}
        reader = self._readers[index]
        reader.read(answer, tokens, is_last=reason is not None)
        found, reason = answer.logprobs[tokens], reader.finish_reason(reason)
        has_logprobs = request.logprobs and (found or not request.stream)
        scored = empty | {"logprobs": chat_logprobs(answer.vocab, found) if has_logprobs else None}
        if not request.stream:
            yield scored | {"message": reader.message(), "finish_reason": reason}
            return
        if (delta := reader.delta(self._sends_parts)) or has_logprobs:
            yield scored | {"delta": delta}
        if reason:
            yield empty | {"delta": {}, "finish_reason": reason}


def _is_continued(request: ChatFields, messages: list[Json]) -> bool:
    """Whether the last message is the start of the answer."""
    last, roles = messages[-1], [each["role"] for each in messages[-2:]]
    can_go_on = last["role"] == "assistant" and "tool_calls" not in last and len(messages) > 1
    if request.continue_final_message and not can_go_on:
        cause = "needs a last message from the assistant, after another, with no calls"
        raise ValueError(f"continue_final_message {cause}")
    if request.continue_final_message is None:
        return can_go_on and roles[0] != "assistant"
    return request.continue_final_message


def _callable_functions(request: ChatFields) -> tuple[list[Function], bool]:
    """And whether one must be called."""
    functions = [tool.function for tool in request.tools] + request.functions
    choice = request.function_call or request.tool_choice
    if choice == "required" and not functions:
        raise ValueError('tool_choice is "required", but there are no tools')
    if isinstance(choice, str):
        return [] if choice == "none" else functions, choice == "required"
    name = choice.name if isinstance(choice, Named) else choice.function.name
    if chosen := [function for function in functions if function.name == name]:
        return chosen[:1], True
    raise ValueError(f"tool_choice names {name}, which is not among the tools")
