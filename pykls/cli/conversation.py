"""The turns of a chat, kept within the model's context."""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property
from typing import Any

import llama_cpp
from jinja2 import TemplateError
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from pykls._upstream import context_limit
from pykls.decoding.events import Event, Retract, Text
from pykls.llama import Llama, chat_prompt, latest_course

# No vocabulary packs ordinary text this tightly, so a longer message is refused untokenized.
_MOST_CHARS_PER_TOKEN = 32
# A noncharacter, which Unicode sets aside for a program's own use.
_SEAM = "\ufdd0"
_SEEDS = llama_cpp.LLAMA_DEFAULT_SEED  # itself no seed


class ChatModel(Llama):
    """Keeps `<|im_end|>` and its like in a message from being read as control tokens."""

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

    def as_text(self, content: str) -> str:
        return self._control_tokens.sub(lambda found: found[0] + _SEAM, content)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        first, *others = text.split(_SEAM.encode())
        tokens = super().tokenize(first, add_bos, special)
        for part in others:
            tokens += super().tokenize(part, False, special)
        return tokens

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each."""
        vocab: Any = llama_cpp.llama_model_get_vocab(self.model)
        kinds = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        names = [
            re.escape(llama_cpp.llama_vocab_get_text(vocab, token).decode(errors="replace"))
            for token in range(self.n_vocab())
            if llama_cpp.llama_vocab_get_attr(vocab, token) & kinds
        ]
        return re.compile(f"(?={'|'.join(filter(None, names)) or '(?!)'}).", re.DOTALL)


class Conversation:
    def __init__(
        self,
        model: ChatModel,
        system: str | None,
        seed: int,
        sampling: dict[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        self.answer = ""  # the latest, as far as it got
        self._model = model
        self._system = [self._message("system", system)] if system else []
        self._seed = seed
        self._sampling = sampling
        self._notify = notify
        self._turns: list[Any] = []

    def ask(self, question: str) -> Generator[Event, None, None]:
        """Yield the events of the answer. One that is cut short stays in the chat as it is."""
        self.answer = ""
        message = self._message("user", question)
        self._make_room(message)
        seed, self._seed = self._seed, (self._seed + 1) % _SEEDS
        messages = [*self._system, *self._turns, message]
        try:
            with closing(
                self._model.stream_events(messages, seed=seed, **self._sampling)
            ) as events:
                for event in events:
                    if isinstance(event, Text):
                        self.answer += event.text
                    elif isinstance(event, Retract):
                        self.answer = self.answer[: -event.chars]
                    yield event
        finally:
            if self.answer:
                self._turns += [message, self._message("assistant", self.reply)]

    @property
    def reasoning_chars(self) -> int:
        course = latest_course(self._model)
        return course.answer.reasoning_chars if course else 0

    @property
    def reply(self) -> str:
        """The answer without its reasoning, which templates expect to be left out of a chat."""
        chars = self.reasoning_chars
        return self.answer[chars:].lstrip() if chars else self.answer

    def _message(self, role: str, content: str) -> Any:
        return {"role": role, "content": self._model.as_text(content)}

    def _count_tokens(self, messages: list[Any]) -> int:
        return len(chat_prompt(self._model, messages))

    def _make_room(self, message: Any) -> None:
        context = context_limit(self._model)
        chars = sum(len(each["content"]) for each in [*self._system, message])
        if chars > context * _MOST_CHARS_PER_TOKEN:
            raise _too_long(f"{chars:,} characters", context)
        alone = self._count_tokens([*self._system, message])
        if alone >= context:
            raise _too_long(f"{alone:,} tokens", context)

        def free_tokens(dropped: int) -> int:
            messages = [*self._system, *self._turns[2 * dropped :], message]
            return context - self._count_tokens(messages)

        wanted = min(self._sampling.get("max_tokens") or context, context // 4)
        if not self._turns or free_tokens(0) >= wanted:
            return
        # Dropping makes the model read all that is left again, so leave room for further turns.
        turns = len(self._turns) // 2
        dropped = bisect_left(range(turns), wanted + context // 8, key=free_tokens)
        del self._turns[: 2 * dropped]
        oldest = "turn" if dropped == 1 else f"{dropped} turns"
        self._notify(f"[the context is full: dropped the oldest {oldest}]")


def _too_long(size: str, context: int) -> ValueError:
    return ValueError(
        f"the prompt has {size}, but the context holds {context:,} tokens; shorten it or raise -c"
    )
