"""The turns of a chat, of which the model reads as many as its context holds."""

import time
from bisect import bisect_left
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from pykls.backend.samplers import RANDOM_SEED
from pykls.chat.model import MOST_CHARS_PER_TOKEN, ChatModel
from pykls.chat.saved import Chat
from pykls.chat.template import Prompt
from pykls.engine.events import Delta, Event, Report, Retract, Text
from pykls.engine.sequence import Sequence
from pykls.engine.trace import DecodeTrace
from pykls.receipts.record import Record
from pykls.sampling.params import SamplingParams


class Conversation:
    def __init__(
        self,
        model: ChatModel,
        system: str | None,
        sampling: SamplingParams,
        max_tokens: int | None,
        notify: Callable[[str], None],
        with_receipts: bool = False,
    ) -> None:
        self.answer = ""  # the latest, as far as it got
        self.seconds = 0.0  # that it took, from its first text on
        self.trace: DecodeTrace | None = None
        self.report: Report | None = None  # once it has ended
        self.receipt: Record | None = None  # unless it was cut short
        self.chat = Chat(system or "")
        self.shows_thought = True
        self.max_tokens = max_tokens
        self.sampling = sampling  # of the next answer
        self._model = model
        self._notify = notify
        self._with_receipts = with_receipts
        self._sequence: Sequence | None = None
        self._dropped = 0  # the oldest turns, which the model no longer reads

    def resume(self, chat: Chat) -> None:
        self.chat, self._dropped, self.trace, self.receipt = chat, 0, None, None

    def set_system(self, system: str) -> None:
        """The turns stay. So does the old prompt, if the new one leaves no room for a message."""
        before, self.chat.system = self.chat.system, system
        try:
            self.check_fits("?")
        except BaseException:
            self.chat.system = before
            raise

    def undo(self) -> str:
        """Take the last turn back, and return its question. Turns that it pushed out return."""
        if not self.chat.turns:
            raise ValueError("there is nothing to undo")
        question, _ = self.chat.turns.pop()
        self.resume(self.chat)
        return question

    def ask(self, question: str) -> Generator[Event, None, None]:
        """Yield the events of the answer. One that is cut short stays in the chat as it is."""
        self.answer, self.seconds, self.report, self.receipt = "", 0.0, None, None
        self._make_room(question)
        model, sampling = self._model, self.sampling
        self.sampling = replace(sampling, seed=(sampling.seed + 1) % RANDOM_SEED)
        prompt = self._prompt(self._dropped, question)
        limits: dict[str, Any] = {"max_tokens": self.max_tokens, "stop": model.template.stop}
        limits["guard"] = replace(model.guard, messages=self._messages(self._dropped, question))
        if sampling.grammar and sampling.grammar.is_schema and prompt.may_reason:
            limits["reasons_first"] = prompt.opened or model.template.reasoning
        request = model.request(prompt.tokens, sampling, receipt=self._with_receipts, **limits)
        sequence = model.engine.add(request)
        began, self._sequence = None, sequence
        try:
            with closing(model.engine.run(sequence)) as events:
                for event in events:
                    assert not isinstance(event, Delta)
                    began, self.trace = began or time.perf_counter(), sequence.trace
                    if isinstance(event, Text):
                        self.answer += event.text
                    elif isinstance(event, Retract):
                        self.answer = self.answer[: -event.chars]
                    yield event
            if request.receipt:
                self.receipt = model.receipts.issue(sequence, model.n_ctx)
        finally:
            self.seconds = time.perf_counter() - began if began else 0.0
            if began:
                self.report = sequence.report()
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

    def answer_now(self) -> None:
        if self._sequence:
            self._sequence.early_exit.is_wanted_now = True

    @property
    def is_asking(self) -> bool:
        """Whether the answer waits for the guard's side questions."""
        return bool(self._sequence and self._sequence.has_question)

    @property
    def is_thinking(self) -> bool:
        return bool(self.trace and self.trace.answer.block.is_open)

    @property
    def thought(self) -> str:
        return self.trace.answer.thought if self.trace else ""

    @property
    def is_cramped(self) -> bool:
        """Whether the context, and not the token limit, bounded the latest answer."""
        return bool(self.trace and self.trace.answer.max_tokens != self.max_tokens)

    @property
    def reply(self) -> str:
        """The answer without its reasoning, which templates expect to be left out of a chat."""
        chars = self.trace.answer.reasoning_chars if self.trace else 0
        return self.answer[chars:].lstrip() if chars else self.answer

    def check_fits(self, question: str) -> None:
        context = self._model.n_ctx
        chars = len(self.chat.system) + len(question)
        if chars > context * MOST_CHARS_PER_TOKEN:
            raise _too_long(f"{chars:,} characters", context)
        if (alone := len(self._prompt(len(self.chat.turns), question).tokens)) >= context:
            raise _too_long(f"{alone:,} tokens", context)

    def _prompt(self, dropped: int, question: str) -> Prompt:
        return self._model.chat_prompt(self._messages(dropped, question))

    def _messages(self, dropped: int, question: str) -> list[dict[str, str]]:
        said = [("system", self.chat.system)] if self.chat.system else []
        for asked, reply in self.chat.turns[dropped:]:
            said += [("user", asked), ("assistant", reply)]
        said.append(("user", question))
        return [{"role": role, "content": text} for role, text in said]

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
        context = self._model.n_ctx

        def free_tokens(dropped: int) -> int:
            return context - len(self._prompt(dropped, question).tokens)

        wanted = min(self.max_tokens or context, context // 4)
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
