"""From messages to the tokens of a prompt."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pykls.backend.vocab import Vocab
from pykls.chat.formatter import Formatter, text_of
from pykls.chat.output_format import OutputFormat, learn_format
from pykls.chat.probes import Json
from pykls.chat.reasoning import delimiters_in, own_delimiters
from pykls.gguf.shards import ModelFile
from pykls.guard.reasoning import Delimiters, opened_by

# Noncharacters, which Unicode sets aside for a program's own use.
_SEAM = "\ufdef\ufdd0"
# For a model that has none: Llama 2's format, which is llama-cpp-python's choice too.
_FALLBACK = (
    "{% set system = messages | selectattr('role', '==', 'system') | map(attribute='content')"
    " | first %}{{ '[INST] <<SYS>>\n' ~ system ~ '\n<</SYS>> ' if system else ' ' }}"
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "{% set role = '<s>[INST]' if m.role == 'user' else '[/INST]' %}"
    "{{ m.content if system and loop.first else role ~ m.content ~ ' ' }}"
    "{{ loop.cycle(' ', '</s>') }}{% endfor %}[/INST]"
)
_RESERVED = {
    *("tools", "tool_choice", "functions", "function_call"),
    *("messages", "bos_token", "eos_token", "add_generation_prompt"),
    *("raise_exception", "strftime_now"),
}


def template_of(file: ModelFile) -> str:
    return str(file.metadata.get("tokenizer.chat_template") or tool_template_of(file))


def tool_template_of(file: ModelFile) -> str:
    return str(file.metadata.get("tokenizer.chat_template.tool_use", ""))


def template_variables(given: object, reserved: Collection[str] = ()) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"chat_template_kwargs must map names to values, got {given!r:.80}")
    if taken := sorted(_RESERVED.union(reserved).intersection(given)):
        raise ValueError(f"chat_template_kwargs cannot set {', '.join(taken)}")
    return dict(given)


def thinking_switch(is_on: bool) -> dict[str, Any]:
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)  # templates differ in the name


class Prompt(NamedTuple):
    tokens: list[int]
    opened: Delimiters | None  # a reasoning block in which it ends
    may_reason: bool  # its answer may yet open one
    is_continued: bool  # it ends in text of that answer


class ChatTemplate:
    def __init__(self, source: str, vocab: Vocab, origin: str, tool_source: str = "") -> None:
        """`tool_source` is another template, for requests with tools."""
        self.source, self.vocab = source, vocab
        # A model may spell out the token that ends its turn.
        self.stop = [vocab.name(vocab.eos)] if source and vocab.eos >= 0 else []
        names = vocab.name(vocab.bos), vocab.name(vocab.eos)
        self._plain = self.for_tools = Formatter(source or _FALLBACK, origin, *names)
        if tool_source not in ("", source):
            self.for_tools = Formatter(tool_source, origin, *names)
        self.delimiters = delimiters_in(self._plain)
        self.reasoning = own_delimiters(source, self.delimiters)
        self._formats: dict[Formatter, OutputFormat] = {}

    def output_format(self, has_tools: bool) -> OutputFormat:
        formatter = self.for_tools if has_tools else self._plain
        if formatter not in self._formats:
            self._formats[formatter] = learn_format(formatter, self.delimiters)
        return self._formats[formatter]

    def prompt(self, messages: Sequence[Json], variables: Mapping[str, Any] = {}) -> list[int]:
        return self._tokens(self._plain.render(messages, (), variables))

    def for_request(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
        add_generation_prompt: bool = True,
    ) -> Prompt:
        """If it `continues`, the last message is the start of the answer."""
        formatter = self.for_tools if tools else self._plain
        earlier = messages[:-1] if continues else messages
        text = formatter.render(earlier, tools, variables, continues or add_generation_prompt)
        opened = opened_by(text[-1024:].encode(), self.delimiters)
        is_closed = any(text.rstrip().endswith(each.closing.decode()) for each in self.delimiters)
        content = text_of(messages[-1]) if continues else ""
        reasoning = messages[-1].get("reasoning_content", "") if continues else ""
        block = opened or (None if is_closed else self.reasoning)
        if block and content.lstrip().startswith(block.opening.decode()):  # spelled out
            text += content.lstrip()[len(block.opening) :] if opened else content
            opened = None if block.closing.decode() in content else block
            return Prompt(self._tokens(text), opened, opened is not None, is_continued=True)
        if block and not opened and (reasoning or (content and block.way_in)):
            text, opened = text + (block.way_in or block.opening).decode(), block
        text += reasoning if opened else ""
        if content:
            header = "" if is_closed else self.output_format(bool(tools)).header
            text += (opened.way_out.decode() if opened else header) + content
            opened = None
        is_continued = bool(content or (reasoning and opened))
        return Prompt(self._tokens(text), opened, not (is_closed or content), is_continued)

    def side_question(self, messages: Sequence[Json]) -> list[int]:
        """A prompt whose next token is the reply, with no reasoning before it."""
        prompt = self.for_request(self.as_text([*messages]), variables={"enable_thinking": False})
        return prompt.tokens + (
            self.vocab.insertable(prompt.opened.way_out) if prompt.opened else []
        )

    def _tokens(self, text: str) -> list[int]:
        if not text:
            raise ValueError("the chat template wrote nothing for these messages")
        vocab = self.vocab
        first, *others = (part.encode() for part in text.split(_SEAM))
        tokens = vocab.tokenize(first, add_special=not self.source, special=True)
        for part in others:
            tokens += vocab.tokenize(part, add_special=False, special=True)
        lacks_start = vocab.adds_bos and vocab.bos >= 0 and tokens[:1] != [vocab.bos]
        return [vocab.bos] * lacks_start + tokens

    def as_text(self, value: Any) -> Any:
        """With no string in it that `prompt` would read as `<|im_end|>` or its like."""
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.as_text(inner) for inner in value]
        if isinstance(value, str):
            return self._control_tokens.sub(lambda found: found[0] + _SEAM, value)
        return value

    def count_control_tokens(self, text: str) -> int:
        return sum(1 for _ in self._control_tokens.finditer(text))

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each."""
        names = self.vocab.control_names()
        # There may be a thousand, so most characters must be ruled out before each is tried.
        starts, wholes = (
            "|".join(re.escape(each) for each in group if each) or "(?!)"
            for group in ({name[:1] for name in names}, names)
        )
        return re.compile(f"(?={starts})(?={wholes}).", re.DOTALL)
