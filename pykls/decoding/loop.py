"""The decoding loop: sample, watch, rewind."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pykls.decoding.answer import Answer
from pykls.decoding.boundaries import ends_character
from pykls.decoding.chain import Chain
from pykls.decoding.checks import Logits, Tokens
from pykls.decoding.detector import Finding, Watcher
from pykls.decoding.events import Alarm, Report
from pykls.decoding.remedy import Policy, Remedy, Situation

# The most text that a stream holds back while the evidence of a runaway grows.
MAX_HELD_BYTES = 1024
# Tokens for the model to finish a character, or a closing of its own, before we write ours.
_MOST_CLOSING_DELAY = 12

StopTest = Callable[[Tokens, Logits], bool]


class Model(Protocol):
    def logits_after(self, tokens: Tokens) -> Logits:
        """The next token's logits, valid until the next call. `tokens` may be any sequence."""

    def expect(self, guesses: Sequence[int]) -> None:
        """A hint at the tokens to come, which may speed up the next calls."""

    def rest_at(self, tokens: Tokens) -> None:
        """Leave the model as if it had never read past `tokens`."""


@dataclass
class Course:
    """How an answer came about. It holds nothing of the model's, so it may outlive the decoder."""

    answer: Answer
    prompt_tokens: int
    # For each token that was decoded, the answer's length and what the detector made of it.
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    alarm_steps: list[int] = field(default_factory=list)  # the number of findings before each


class Decoder:
    """Decodes one answer. Without a policy, alarms are only reported."""

    def __init__(
        self,
        model: Model,
        chain: Chain,
        situation: Situation,
        prompt: Tokens,
        *,
        seed: int,
        watcher: Watcher | None = None,
        policy: Policy | None = None,
        should_stop: StopTest | None = None,
        context_limit: float = math.inf,
        reasoning_limit: Callable[[Answer], bool] | None = None,
    ) -> None:
        self.answer = situation.answer
        self.course = Course(self.answer, len(prompt))
        self.ended_by: str | None = None  # set once no more tokens will be decoded
        self._model = model
        self._chain = chain
        self._situation = situation
        self._seed = seed
        self._watcher = watcher
        self._policy = policy
        self._should_stop = should_stop
        self._context_limit = context_limit
        self._reasoning_limit = reasoning_limit
        self._sequence = prompt.copy()  # then the answer, then spare room
        self._prompt_length = len(prompt)
        self._sent = 0
        self._suspect_from = 0
        self._remedy: Remedy | None = None  # the latest, while it lasts
        self._closed_reasoning_at = math.inf
        self._closing_delay = 0
        self._discarded = 0
        self._model_is_ahead = False

    @property
    def finished(self) -> bool:
        return self.ended_by is not None or self.answer.ending is not None

    def step(self) -> Alarm | None:
        """Decode one more token, and act on the alarm that it may raise."""
        answer = self.answer
        length = self._prompt_length + len(answer)
        if length > self._context_limit:
            self.ended_by = "length"
            return None
        inserted = self._next_inserted()
        if inserted is None and (closing := self._closing()):
            return self._apply(closing)

        context = self._sequence[:length]
        logits = self._model.logits_after(context)
        self._model_is_ahead = False
        token = self._pick(logits, context) if inserted is None else self._chain.force(inserted)
        if self._should_stop and self._should_stop(context, logits.copy()):
            self.ended_by = "stop"
            return None
        finding = self._append(token)

        if inserted is not None:
            self._end_if_due()
        if finding is None or inserted is not None or answer.ending in ("eos", "stop"):
            return None
        if self._policy is None:
            return self._apply(Remedy("none", len(answer))) if finding.alarm else None
        remedy = self._policy.react(finding, self._sent, self._discarded)
        return self._apply(remedy) if remedy else None

    def _next_inserted(self) -> int | None:
        if self._remedy is None:
            return None
        waiting = self._remedy.insertion[len(self.answer) - self._remedy.keep :]
        return waiting[0] if waiting else None

    def _closing(self) -> Remedy | None:
        answer, limit = self.answer, self._reasoning_limit
        if not (limit and answer.block.is_open and limit(answer)):
            return None
        if answer.block.is_closing or not ends_character(answer, len(answer)):
            self._closing_delay += 1
            if self._closing_delay <= _MOST_CLOSING_DELAY:
                return None
        way_out = self._situation.insertion(answer.block.way_out, len(answer))
        return Remedy("close_reasoning", len(answer), way_out) if way_out else None

    def _pick(self, logits: Logits, context: Tokens) -> int:
        remedy = self._remedy
        if remedy and len(self.answer) >= remedy.keep + (
            remedy.detour.tokens if remedy.detour else 0
        ):
            self._chain.end_detour()
            self._remedy = None
        return self._chain.sample(logits, context)

    def _append(self, token: int) -> Finding | None:
        answer = self.answer
        length = self._prompt_length + len(answer)
        if length == len(self._sequence):
            self._sequence = np.resize(self._sequence, 2 * length)
        self._sequence[length] = token
        is_reasoning = answer.block.is_open
        answer.append(token)
        if self._watcher is None:
            return None
        finding = self._watcher.step(token, answer.piece(token), self._chain.entropy, is_reasoning)
        self.course.findings.append((len(answer), finding))
        self._suspect_from = finding.suspect_from
        return finding

    def _apply(self, remedy: Remedy) -> Alarm:
        alarm = Alarm(len(self.answer), remedy.keep, remedy.name)
        self.course.alarms.append(alarm)
        self.course.alarm_steps.append(len(self.course.findings))
        if remedy.name == "none":
            return alarm
        if remedy.keep < len(self.answer):
            self._rewind(remedy.keep)
        self._remedy = remedy
        self._chain.end_detour()
        if detour := remedy.detour:
            self._chain.begin_detour(detour.picking, detour.seed, detour.steering)
        if remedy.name == "close_reasoning":
            self._closed_reasoning_at = remedy.keep
        self._end_if_due()
        return alarm

    def _end_if_due(self) -> None:
        if self._remedy and self._next_inserted() is None:
            self.ended_by = self._remedy.stop_cause

    def _rewind(self, length: int) -> None:
        self._discarded += len(self.answer) - length
        self.answer.truncate(length)
        self._chain.rewind(length)
        if self._watcher:
            self._watcher.rewind(length)
        if self._remedy and length < self._remedy.keep:
            self._remedy = None
        if length < self._closed_reasoning_at:
            self._closed_reasoning_at = math.inf
        self._suspect_from = length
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
        held_bytes = len(self.answer.data) - self.answer.offset(self._sent)
        is_few = max(held_bytes, len(self.answer) - self._sent) < MAX_HELD_BYTES
        return whole or (self._sent >= self._suspect_from and is_few)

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
        if stop_cause in ("eos", "stop") and self._closed_reasoning_at < math.inf:
            stop_cause = "wrapped_up"
        kept = len(self.answer) - self.answer.at_eos
        alarms = list(self.course.alarms)
        return Report(alarms, kept + self._discarded, self._discarded, self._seed, stop_cause)
