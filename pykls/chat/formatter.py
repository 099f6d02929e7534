"""Renders OpenAI's messages with one template, in the spellings that it turns out to read."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pykls._text import parse_json
from pykls.chat import probes
from pykls.chat.call_spelling import CALL_CLOSING, CALL_OPENING, taught_spelling
from pykls.chat.jinja import compiled
from pykls.chat.probes import Json
from pykls.guard.request import text_in

_AS_PART = "content"  # the reasoning is a part of the content
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", _AS_PART)
# What llama-server's one variable stands for, each with whether it means the same or the opposite.
_PRESERVING = {"preserve_thinking": True} | dict.fromkeys(
    ("clear_thinking", "truncate_history_thinking", "drop_thinking"), False
)
# A template that only says how to call makes a small model call for ever.
_AFTER_RESULTS = (
    "\n\nIf these results answer my question, reply in one or more plain sentences, with no "
    "function call. If not, make only the next call, with values from these results."
)
_LANGUAGES = ("source_lang_code", "target_lang_code")  # TranslateGemma wants them in the content


@dataclass(frozen=True)
class Caps:
    """What a template can read."""

    string_content: bool = True
    system_role: bool = True
    tools: bool = True
    tool_calls: bool = True
    object_arguments: bool = True
    null_content: bool = False  # it writes calls only where there is no content
    reasoning_field: str = "reasoning_content"
    needs_reasoning: bool = False  # in every answer, if only an empty one
    reasons_beside_content: bool = True  # in an answer with calls
    thinking: bool = True  # the default of enable_thinking


class Formatter:
    def __init__(self, source: str, origin: str = "", bos: str = "", eos: str = "") -> None:
        self.source, self._render = source, compiled(source, origin)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self.caps, self._spell_calls = Caps(), taught_spelling("")
        self._learn_caps()
        if self.caps.tools and not self.caps.tool_calls:
            self._spell_calls = taught_spelling(self.probe(probes.user(), tools=True))

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] = {},
        add_generation_prompt: bool = True,
    ) -> str:
        """A template may change the messages and tools that it is given."""
        given: Json = _with_aliases(variables, self.caps.thinking) | self._tokens
        given |= {"tools": tools} if tools and self.caps.tools else {}
        given["messages"] = said = self._adapted(messages, tools, variables)
        try:
            text = self._render(given | {"add_generation_prompt": add_generation_prompt})
        except ValueError as error:
            calls = (call for each in said for call in each.get("tool_calls", ()))
            for function in (call["function"] for call in calls if self.caps.object_arguments):
                if not isinstance(function["arguments"], dict):
                    cause = f"the arguments of a call of {function['name']} are no JSON object"
                    raise ValueError(f"{cause}, so {error}") from None
            raise
        # Gemma 4's opens no turn after a result that a message of its own has closed.
        is_unopened = add_generation_prompt and text.endswith("<turn|>\n")
        return text + "<|turn>model\n" if is_unopened else text

    def probe(self, *messages: Json, tools: bool | list[Json] = False, **variables: Any) -> str:
        """Empty if the template refuses. A generation prompt follows all but an answer."""
        try:
            return self.render(
                copy.deepcopy(messages),
                probes.tools() if tools is True else copy.deepcopy(tools or []),
                variables,
                add_generation_prompt=messages[-1]["role"] != "assistant",
            )
        except ValueError:
            return ""

    def after_question(self, *messages: Json, **options: Any) -> str:
        return self.probe(probes.user(), *messages, **options).split(probes.QUESTION, 1)[-1]

    def _learn_caps(self) -> None:
        def shows(word: str, *messages: Json, tools: bool = False, **changes: Any) -> bool:
            """If so, the changes stay."""
            before, self.caps = self.caps, replace(self.caps, **changes)
            text = self.probe(*messages, tools=tools)
            # One that prints a list or a dict as it is has not read it.
            is_dumped = re.search(rf"""('{probes.KEY}'|['"]t(ext|hinking)['"]): .{word}""", text)
            is_shown = word in text and not is_dumped
            self.caps = self.caps if is_shown else before
            return is_shown

        user, assistant, question = probes.user(), probes.assistant, probes.QUESTION
        if not shows(question, user):
            shows(question, user, string_content=False)
        if not shows(probes.SYSTEM, {"role": "system", "content": probes.SYSTEM}, user):
            self.caps = replace(self.caps, system_role=False)
        if not shows(probes.CONTENT, user, assistant(probes.CONTENT)):
            shows(probes.CONTENT, user, assistant(probes.CONTENT), needs_reasoning=True)

        arguments = [{probes.KEY: probes.VALUE}]
        call, lists_tools = assistant(calls=arguments), shows(probes.NAME, user, tools=True)
        writes_calls = any(
            shows(probes.VALUE, user, call, tools=True, object_arguments=kind, null_content=null)
            for null in (False, True)
            for kind in (True, False)
        )
        self.caps = replace(self.caps, tools=lists_tools, tool_calls=writes_calls)

        answers = [assistant(probes.CONTENT, probes.REASONING)]
        answers += [assistant("", probes.REASONING, arguments)] * writes_calls
        reasons = any(
            shows(probes.REASONING, user, each, tools="tool_calls" in each, reasoning_field=field)
            for field in _REASONING_FIELDS
            for each in answers
        )
        full = assistant(probes.CONTENT, probes.REASONING, arguments)
        if reasons and writes_calls and not self.probe(user, full, tools=True):
            self.caps = replace(self.caps, reasons_beside_content=False)
        if not reasons and self.after_question() == self.after_question(enable_thinking=False):
            self.caps = replace(self.caps, thinking=False)

    def _adapted(
        self, messages: Sequence[Json], tools: Sequence[Json], variables: Mapping[str, Any]
    ) -> list[Json]:
        caps, has_results = self.caps, any(each["role"] == "tool" for each in messages)
        if not caps.tool_calls:
            messages = list(_results_as_text(messages, caps.tools))
            messages = [_calls_as_text(each, self._spell_calls) for each in messages]
        said = [self._message(each) for each in messages]
        if tools and not caps.tools:
            said = _with_instructions(said, tools, has_results)
        if not caps.system_role and len(said) > 1 and said[0]["role"] == "system":
            system, first, *rest = said
            said = [first | {"content": f"{text_of(system)}\n{text_of(first)}"}, *rest]
        if not caps.string_content:
            is_translator = _LANGUAGES[0] in self.source
            codes = {name: variables.get(name, "en-GB") for name in _LANGUAGES * is_translator}
            for each in said:
                if each["role"] == "user" or not is_translator:
                    each["content"] = [part | codes for part in _as_parts(each["content"] or "")]
        return said

    def _message(self, given: Json) -> Json:
        caps, message = self.caps, dict(given)
        if message["role"] == "developer" and "<|channel|>" not in self.source:
            message["role"] = "system"
        if caps.string_content:
            message["content"] = text_of(message)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_call(each, caps.object_arguments) for each in calls]
            if caps.null_content:
                message["content"] = None
        reasoning = message.get("reasoning_content", "")
        if caps.reasoning_field == _AS_PART and reasoning:
            thought = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thought, *_as_parts(message["content"] or [])]
        elif reasoning or (caps.needs_reasoning and message["role"] == "assistant"):
            message[caps.reasoning_field] = reasoning
        if reasoning and calls and not caps.reasons_beside_content:
            message["content"] = ""
        return message


def text_of(message: Json) -> str:
    return text_in(message["content"])


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_aliases(variables: Mapping[str, Any], thinking: bool) -> Json:
    """With the defaults and the other spellings that llama-server adds."""
    now, effort = datetime.now(), variables.get("reasoning_effort")
    given: Json = {"date_string": f"{now:%d %b %Y}", "datetime": f"{now:%b %d %Y}"}
    given["enable_thinking"] = thinking and effort != "none"
    if effort:
        given["reasoning_strength"] = effort
    if isinstance(preserves := variables.get("preserve_reasoning"), bool):
        given |= {name: preserves == same for name, same in _PRESERVING.items()}
    return given | dict(variables)


def _call(call: Json, as_object: bool) -> Json:
    arguments = call["function"]["arguments"] or {}  # clients send "" for none
    if as_object and isinstance(arguments, str):
        with suppress(ValueError):  # what the model once wrote need not be JSON
            arguments = parse_json(arguments)
    elif not as_object and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_instructions(
    messages: list[Json], tools: Sequence[Json], has_results: bool
) -> list[Json]:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    example = f'{CALL_OPENING}{{"name": ..., "arguments": {{...}}}}{CALL_CLOSING}'
    text = f"You can call these functions:\n{listed}\nTo call one, write {example}"
    if has_results:  # said any earlier, it makes a small model invent them
        text += "\nOnce you have the results that you need, answer in plain words."
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _results_as_text(messages: Sequence[Json], knows_tools: bool) -> Iterator[Json]:
    """A small model loses its way unless a result is named."""
    names: dict[str, str] = {}  # by the call's id
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        calls = message.get("tool_calls", ())
        names |= {call.get("id", ""): call["function"]["name"] for call in calls}
        if message["role"] == "tool":
            name = message.get("name") or names.get(message.get("tool_call_id", ""), "The function")
            text = f"{name} returned:\n{text_of(message)}"
            text += _AFTER_RESULTS * (knows_tools and following.get("role") != "tool")
            yield message | {"role": "tool" if knows_tools else "user", "content": text}
        else:
            yield message


def _calls_as_text(message: Json, spell: Callable[[list[Json]], str]) -> Json:
    calls = [_call(each, as_object=True)["function"] for each in message.get("tool_calls", ())]
    if not calls:
        return message
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [text_of(message), spell(calls)]))}
