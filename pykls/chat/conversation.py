"""The turns of a chat, of which the model reads as many as its context holds."""

import time
from bisect import bisect_left
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import llama_cpp

from pykls.backend.binding import context_limit
from pykls.chat.model import MOST_CHARS_PER_TOKEN, ChatModel
from pykls.chat.saved import Chat
from pykls.compat.llama import chat_prompt, latest_trace
from pykls.engine.events import Event, Retract, Text

_SEEDS = llama_cpp.LLAMA_DEFAULT_SEED  # itself no seed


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
        self.seconds = 0.0  # that it took, from its first text on
        self.chat = Chat(system or "")
        self._model = model
        self._seed = seed
        self._sampling = sampling
        self._notify = notify
        self._dropped = 0  # the oldest turns, which the model no longer reads

    def resume(self, chat: Chat) -> None:
        self.chat, self._dropped = chat, 0

    def ask(self, question: str) -> Generator[Event, None, None]:
        """Yield the events of the answer. One that is cut short stays in the chat as it is."""
        self.answer, self.seconds = "", 0.0
        self._make_room(question)
        seed, self._seed = self._seed, (self._seed + 1) % _SEEDS
        messages = self._messages(self._dropped, question)
        began = None
        try:
            with closing(
                self._model.stream_events(messages, seed=seed, **self._sampling)
            ) as events:
                for event in events:
                    began = began or time.perf_counter()
                    if isinstance(event, Text):
                        self.answer += event.text
                    elif isinstance(event, Retract):
                        self.answer = self.answer[: -event.chars]
                    yield event
        finally:
            self.seconds = time.perf_counter() - began if began else 0.0
            if began:
                self.chat.turns.append((question, self.reply))

    def ask_again(self) -> Generator[Event, None, None]:
        """The last reply stays unless a new one begins."""
        turns = self.chat.turns
        if not turns:
            raise ValueError("there is no answer yet to write again")
        last = turns.pop()
        count = len(turns)
        self._dropped = min(self._dropped, count)
        try:
            yield from self.ask(last[0])
        finally:
            if len(turns) == count:
                turns.append(last)

    @property
    def reasoning_chars(self) -> int:
        trace = latest_trace(self._model)
        return trace.answer.reasoning_chars if trace else 0

    @property
    def reply(self) -> str:
        """The answer without its reasoning, which templates expect to be left out of a chat."""
        chars = self.reasoning_chars
        return self.answer[chars:].lstrip() if chars else self.answer

    def check_fits(self, question: str) -> None:
        context = context_limit(self._model)
        chars = len(self.chat.system) + len(question)
        if chars > context * MOST_CHARS_PER_TOKEN:
            raise _too_long(f"{chars:,} characters", context)
        if (alone := self._count_tokens(len(self.chat.turns), question)) >= context:
            raise _too_long(f"{alone:,} tokens", context)

    def _messages(self, dropped: int, question: str) -> list[Any]:
        said = [("system", self.chat.system)] if self.chat.system else []
        for asked, reply in self.chat.turns[dropped:]:
            said += [("user", asked), ("assistant", reply)]
        said.append(("user", question))
        return [{"role": role, "content": self._model.as_text(text)} for role, text in said]

    def _count_tokens(self, dropped: int, question: str) -> int:
        return len(chat_prompt(self._model, self._messages(dropped, question)))

    def _first_that_may_fit(self, context: int) -> int:
        """So that a long saved chat is never tokenized whole."""
        room, first = context * MOST_CHARS_PER_TOKEN, len(self.chat.turns)
        while first > self._dropped:
            room -= MOST_CHARS_PER_TOKEN + sum(map(len, self.chat.turns[first - 1]))
            if room < 0:
                break
            first -= 1
        return first

    def _make_room(self, question: str) -> None:
        self.check_fits(question)
        context = context_limit(self._model)

        def free_tokens(dropped: int) -> int:
            return context - self._count_tokens(dropped, question)

        wanted = min(self._sampling.get("max_tokens") or context, context // 4)
        first, turns = self._first_that_may_fit(context), len(self.chat.turns)
        if first < turns and free_tokens(first) < wanted:
            # Dropping makes the model read all that is left again, so leave room for more turns.
            first = bisect_left(range(turns), wanted + context // 8, lo=first, key=free_tokens)
        if count := first - self._dropped:
            self._dropped = first
            oldest = "turn" if count == 1 else f"{count} turns"
            self._notify(f"[the context is full: dropped the oldest {oldest}]")


def _too_long(size: str, context: int) -> ValueError:
    return ValueError(
        f"the prompt has {size}, but the context holds {context:,} tokens; shorten it or raise -c"
    )
