"""From messages to the tokens of a prompt."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pykls.backend.vocab import Vocab
from pykls.gguf.shards import ModelFile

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
_ABSENT = dict.fromkeys(("tools", "tool_choice", "functions", "function_call"))
_RESERVED = {
    *_ABSENT,
    *("messages", "bos_token", "eos_token", "add_generation_prompt"),
    *("raise_exception", "strftime_now"),
}


def template_of(file: ModelFile) -> str:
    return str(file.metadata.get("tokenizer.chat_template", ""))


def template_variables(given: object, reserved: Collection[str] = ()) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"chat_template_kwargs must map names to values, got {given!r:.80}")
    if taken := sorted(_RESERVED.union(reserved).intersection(given)):
        raise ValueError(f"chat_template_kwargs cannot set {', '.join(taken)}")
    return dict(given)


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, vocab: Vocab, origin: str) -> None:
        self.source, self._vocab = source, vocab
        # A model may spell out the token that ends its turn.
        self.stop = [vocab.name(vocab.eos)] if source and vocab.eos >= 0 else []
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals |= _ABSENT | {
            "bos_token": vocab.name(vocab.bos),
            "eos_token": vocab.name(vocab.eos),
            "add_generation_prompt": True,
            "raise_exception": _raise,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        try:
            self._template = environment.from_string(source or _FALLBACK)
        except (TemplateError, RecursionError) as error:
            raise ValueError(f"the chat template {origin} is not valid: {error}") from None

    def prompt(self, messages: Sequence[Any], variables: Mapping[str, Any] = {}) -> list[int]:
        try:
            text = self._template.render({**variables, "messages": messages})
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template failed: {error}") from None
        first, *others = (part.encode() for part in text.split(_SEAM))
        tokens = self._vocab.tokenize(first, add_special=not self.source, special=True)
        for part in others:
            tokens += self._vocab.tokenize(part, add_special=False, special=True)
        return tokens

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
        names = self._vocab.control_names()
        # There may be a thousand, so most characters must be ruled out before each is tried.
        starts, wholes = (
            "|".join(re.escape(each) for each in group if each) or "(?!)"
            for group in ({name[:1] for name in names}, names)
        )
        return re.compile(f"(?={starts})(?={wholes}).", re.DOTALL)
