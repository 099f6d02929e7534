"""The decoding loop: sample, watch, rewind."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

import numpy as np

from pykls.decoding.answer import Answer
from pykls.decoding.chain import Chain
from pykls.decoding.checks import Logits, Tokens
from pykls.decoding.events import Alarm, Report
from pykls.decoding.guard import Policy

# The most tokens that a stream holds back while the evidence of a runaway grows.
MAX_HELD_TOKENS = 192

StopTest = Callable[[Tokens, Logits], bool]


class Model(Protocol):
    def logits_after(self, tokens: Tokens) -> Logits:
        """The next token's logits, valid until the next call. `tokens` may be any sequence."""

    def expect(self, guesses: Sequence[int]) -> None:
        """A hint at the tokens to come, which may speed up the next calls."""

    def rest_at(self, tokens: Tokens) -> None:
        """Leave the model as if it had never read past `tokens`."""


class Decoder:
    """Decodes one answer. Without a policy, alarms are only reported."""

    def __init__(
        self,
        model: Model,
        chain: Chain,
        answer: Answer,
        prompt: Tokens,
        *,
        seed: int,
        policy: Policy | None = None,
        should_stop: StopTest | None = None,
        context_limit: float = math.inf,
    ) -> None:
        self.answer = answer
        self.ended_by: str | None = None  # set once no more tokens will be decoded
        self._model = model
        self._chain = chain
        self._seed = seed
        self._policy = policy
        self._should_stop = should_stop
        self._context_limit = context_limit
        self._sequence = prompt.copy()  # then the answer, then spare room
        self._prompt_length = len(prompt)
        self._sent = 0
        self._onset = 0
        self._detour_end: int | None = None
        self._alarms: list[Alarm] = []
        self._discarded = 0
        self._model_is_ahead = False

    @property
    def finished(self) -> bool:
        return self.ended_by is not None or self.answer.ending is not None

    def step(self) -> Alarm | None:
        """Decode one more token, and act on the alarm that it may raise."""
        length = self._prompt_length + len(self.answer)
        if length > self._context_limit:
            self.ended_by = "length"
            return None
        context = self._sequence[:length]
        logits = self._model.logits_after(context)
        self._model_is_ahead = False
        if len(self.answer) == self._detour_end:
            self._chain.end_detour()
        token = self._chain.sample(logits, context)
        if self._should_stop and self._should_stop(context, logits.copy()):
            self.ended_by = "stop"
            return None
        if length == len(self._sequence):
            self._sequence = np.resize(self._sequence, 2 * length)
        self._sequence[length] = token
        self.answer.append(token)

        reading = self._chain.reading()
        self._onset = reading.onset
        # A retry that is repeating itself when the cap cuts it off would have raised an alarm soon.
        is_wary = self._policy is not None and self._policy.is_wary
        relapsed = is_wary and reading.has_evidence and self.answer.ending == "length"
        if not (reading.alarm or relapsed) or self.answer.ending in ("eos", "stop"):
            return None
        self._alarms.append(self._remedy())
        return self._alarms[-1]

    def _remedy(self) -> Alarm:
        position = len(self.answer)
        if self._policy is None:
            return Alarm(position, position, "none")
        retry = self._policy.retry(self._onset)
        self._rewind(retry.keep if retry else self._onset)
        if retry is None:
            self.ended_by = "gave_up"
            return Alarm(position, len(self.answer), "give_up")
        self._chain.begin_detour(retry.picking, retry.seed)
        self._chain.set_limits(retry.monitor)
        self._detour_end = len(self.answer) + retry.tokens
        return Alarm(position, len(self.answer), "resample")

    def _rewind(self, length: int) -> None:
        length = max(length, self._sent)
        self._discarded += len(self.answer) - length
        self.answer.truncate(length)
        self._chain.rewind(length)
        self._onset = self._chain.reading().onset
        self._model_is_ahead = True

    def tokens(self, whole: bool) -> Generator[int, Sequence[int] | None, None]:
        """Yield tokens that will never be taken back. A reader may send in guesses at the next.

        With `whole`, nothing is yielded before the answer is finished. A reader that goes on past
        the expected end gets more.
        """
        while True:
            while self.ended_by is None and (self._sent == len(self.answer) or self._holds(whole)):
                self.step()
            if self._sent == len(self.answer):
                return
            self._sent += 1
            self._chain.settle(self._sent)
            guesses = yield self.answer.tokens[self._sent - 1]
            if guesses is not None:
                self.drop_unsent()
                self._model.expect(guesses)

    def _holds(self, whole: bool) -> bool:
        if self._policy is None or self.finished:
            return False
        suspect = self._sent >= self._onset
        return whole or (suspect and len(self.answer) - self._sent < MAX_HELD_TOKENS)

    def drop_unsent(self) -> None:
        """Undo all work past the last token sent, as if there had been no looking ahead."""
        if self._sent < len(self.answer):
            self._rewind(self._sent)
            self.ended_by = None
        if self._model_is_ahead:
            self._model_is_ahead = False
            # The last token sent is read only when the next one is wanted.
            self._model.rest_at(self._sequence[: self._prompt_length + max(self._sent - 1, 0)])

    def report(self, stop_cause: str) -> Report:
        kept = len(self.answer) - self.answer.at_eos
        return Report(
            list(self._alarms), kept + self._discarded, self._discarded, self._seed, stop_cause
        )
