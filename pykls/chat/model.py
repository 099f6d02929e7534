"""A Llama for other people's messages."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import llama_cpp
from jinja2 import TemplateError
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from pykls.compat.llama import Llama

# No vocabulary packs ordinary text this tightly, so a longer message is refused untokenized.
MOST_CHARS_PER_TOKEN = 32
# Noncharacters, which Unicode sets aside for a program's own use.
_SEAM = "\ufdef\ufdd0"


class Abandoned(BaseException):
    """Nobody waits for this answer any more."""


class ChatModel(Llama):
    """Keeps `<|im_end|>` and its like in a message from being read as control tokens."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A new turn may go on from any checkpoint, though stock would read it all again.
        self._checkpoints.matches_stock = False
        self.guard_settings = self._oversight.settings  # also while the guard is off
        self.is_abandoned: Callable[[], bool] = lambda: False
        llama_cpp.llama_set_embeddings(self.ctx, False)  # with them on, there are no logits

    @property
    def template(self) -> str:
        return str(self.metadata.get("tokenizer.chat_template", ""))

    @property
    def is_guarded(self) -> bool:
        return bool(self._oversight.guard)

    @is_guarded.setter
    def is_guarded(self, is_on: bool) -> None:
        self._oversight = replace(self._oversight, guard=is_on and self.guard_settings)

    def use_template(self, template: str, name: str) -> None:
        vocab: Any = llama_cpp.llama_model_get_vocab(self.model)
        start, end = (
            llama_cpp.llama_vocab_get_text(vocab, token).decode() if token >= 0 else ""
            for token in (self.token_bos(), self.token_eos())
        )
        try:
            formatter = Jinja2ChatFormatter(template, end, start, stop_token_ids=[self.token_eos()])
        except (TemplateError, RecursionError) as error:
            raise ValueError(f"the chat template {name} is not valid: {error}") from None
        self.chat_handler = formatter.to_chat_handler()
        self.metadata["tokenizer.chat_template"] = template

    @contextmanager
    def overseen(self, **changes: Any) -> Iterator[None]:
        """With other fields of `GuardConfig` for a while."""
        usual, self._oversight = self._oversight, replace(self._oversight, **changes)
        try:
            yield
        finally:
            self._oversight = usual

    def eval(self, tokens: Sequence[int]) -> None:
        if self.is_abandoned():
            raise Abandoned
        super().eval(tokens)

    def embedding_of(self, text: str) -> Any:
        if self.is_abandoned():
            raise Abandoned
        llama_cpp.llama_set_embeddings(self.ctx, True)
        try:
            return self.embed(text, normalize=True)
        finally:
            llama_cpp.llama_set_embeddings(self.ctx, False)

    def count_control_tokens(self, text: str) -> int:
        return sum(1 for _ in self._control_tokens.finditer(text))

    def as_text(self, content: str) -> str:
        return self._control_tokens.sub(lambda found: found[0] + _SEAM, content)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        first, *others = text.split(_SEAM.encode())
        tokens = super().tokenize(first, add_bos, special)
        for part in others:
            tokens += super().tokenize(part, False, special)
        return tokens

    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        data = super().detokenize(tokens, prev_tokens, special)
        if prev_tokens is None or len(tokens) < 2:
            return data
        # A stock stream waits at a byte that is not UTF-8 until the answer ends, in cubic time.
        text, size = codecs.utf_8_decode(data, "ignore", False)
        return text.encode() + data[size:]

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each."""
        vocab: Any = llama_cpp.llama_model_get_vocab(self.model)
        kinds = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        names = [
            llama_cpp.llama_vocab_get_text(vocab, token).decode(errors="replace")
            for token in range(self.n_vocab())
            if llama_cpp.llama_vocab_get_attr(vocab, token) & kinds
        ]
        # There may be a thousand, so most characters must be ruled out before each is tried.
        starts, wholes = (
            "|".join(re.escape(each) for each in group if each) or "(?!)"
            for group in ({name[:1] for name in names}, names)
        )
        return re.compile(f"(?={starts})(?={wholes}).", re.DOTALL)
