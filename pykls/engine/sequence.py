"""The decoding loop: sample, watch, rewind."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pykls.backend.arrays import Logits, Tokens
from pykls.engine.answer import Answer
from pykls.engine.answer_context import AnswerContext
from pykls.engine.events import Alarm, Report
from pykls.engine.steering import Steering
from pykls.guard.endings import ends_character
from pykls.guard.finding import Finding, Watcher
from pykls.guard.remedy import Policy, Remedy
from pykls.sampling.chain import Chain

# The most text that a stream holds back while the evidence of a runaway grows.
MAX_HELD_BYTES = 4096
# Tokens for the model to finish a character, or a closing of its own, before we write ours.
_MOST_CLOSING_DELAY = 12

StopTest = Callable[[Tokens, Logits], bool]


class Model(Protocol):
    def logits_after(self, tokens: Tokens) -> Logits:
        """The next token's logits, valid until the next call. `tokens` may be any sequence."""

    def set_draft(self, guesses: Sequence[int]) -> None:
        """A hint at the tokens to come, which may speed up the next calls."""

    def truncate(self, tokens: Tokens) -> None:
        """Leave the model as if it had never read past `tokens`."""


@dataclass
class DecodeTrace:
    """How an answer came about. It holds nothing of the model's, so it may outlive the decoder."""

    answer: Answer
    prompt_tokens: int
    # For each token that was decoded, the answer's length and what the detector made of it.
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    alarm_steps: list[int] = field(default_factory=list)  # the number of findings before each
    erased: list[bytes] = field(default_factory=list)  # the visible text that each took back


@dataclass(frozen=True)
class _Plan:
    """A remedy, in tokens."""

    keep: int
    insertion: list[int]
    lasts: int
    stop_cause: str | None


class Decoder:
    """Decodes one answer. Without a policy, alarms are only reported."""

    def __init__(
        self,
        model: Model,
        chain: Chain,
        context: AnswerContext,
        prompt: Tokens,
        *,
        seed: int,
        watcher: Watcher | None = None,
        policy: Policy | None = None,
        should_stop: StopTest | None = None,
        context_limit: float = math.inf,
        reasoning_limit: Callable[[Answer], bool] | None = None,
    ) -> None:
        self.answer = context.answer
        self.trace = DecodeTrace(self.answer, len(prompt))
        self.ended_by: str | None = None  # set once no more tokens will be decoded
        self._model = model
        self._chain = chain
        self._context = context
        self._seed = seed
        self._watcher = watcher
        self._policy = policy
        self._should_stop = should_stop
        self._context_limit = context_limit
        self._reasoning_limit = reasoning_limit
        self._sequence = prompt.copy()  # then the answer, then spare room
        self._prompt_length = len(prompt)
        self._plan: _Plan | None = None  # the latest, while it lasts
        self._closed_at = math.inf  # where we closed a block or a structure
        self._closing_delay = 0
        self._model_is_ahead = False

    @property
    def _sent(self) -> int:
        return self._context.sent_tokens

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

        sequence = self._sequence[:length]
        logits = self._model.logits_after(sequence)
        self._model_is_ahead = False
        token = self._pick(logits, sequence) if inserted is None else self._chain.force(inserted)
        if self._should_stop and self._should_stop(sequence, logits.copy()):
            self.ended_by = "stop"
            return None
        finding = self._append(token)

        if inserted is not None:
            self._end_if_due()
        if finding is None or inserted is not None or answer.ending in ("eos", "stop"):
            return None
        if self._policy is None:
            is_capped = answer.ending == "length" and self._watcher and self._watcher.at_limit()
            has_alarm = finding.runaway or is_capped
            return self._apply(Remedy("none", len(answer.text))) if has_alarm else None
        remedy = self._policy.react(finding)
        return self._apply(remedy) if remedy else None

    def _next_inserted(self) -> int | None:
        if self._plan is None:
            return None
        waiting = self._plan.insertion[len(self.answer) - self._plan.keep :]
        return waiting[0] if waiting else None

    def _closing(self) -> Remedy | None:
        answer, limit = self.answer, self._reasoning_limit
        if not (limit and answer.block.is_open and limit(answer)) or self._context.grammar:
            return None
        if answer.block.is_closing or not ends_character(answer.data, len(answer.data)):
            self._closing_delay += 1
            if self._closing_delay <= _MOST_CLOSING_DELAY:
                return None
        remedy = Remedy("close_reasoning", len(answer.text), answer.block.way_out)
        return remedy if self._context.can_write(remedy.keep, remedy.insertion) else None

    def _pick(self, logits: Logits, sequence: Tokens) -> int:
        if self._plan and len(self.answer) >= self._plan.keep + self._plan.lasts:
            self._chain.end_override()
            self._plan = None
        return self._chain.sample(logits, sequence)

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
        finding = self._watcher.step(answer.piece(token), is_reasoning, token, self._chain.entropy)
        self.trace.findings.append((len(answer), finding))
        return finding

    def _apply(self, remedy: Remedy) -> Alarm:
        answer, context, override = self.answer, self._context, remedy.override
        if remedy.insertion or remedy.stop_cause:
            keep, insertion = context.as_tokens(remedy.keep, remedy.insertion)
        else:
            keep, insertion = answer.tokens_within(remedy.keep), []
        alarm = Alarm(len(answer), keep, remedy.name)
        self.trace.alarms.append(alarm)
        self.trace.alarm_steps.append(len(self.trace.findings))
        self.trace.erased.append(bytes(answer.data[answer.offset(keep) :]))
        if remedy.name == "none":
            return alarm
        tried = self._sequence[: self._prompt_length + len(answer)]
        steering = None
        if override and override.penalty:
            steering = Steering(tried, len(answer) - keep, override, answer.piece, answer.is_end)
        if keep < len(answer):
            self._rewind(keep)
        self._plan = _Plan(keep, insertion, override.tokens if override else 0, remedy.stop_cause)
        self._chain.end_override()
        if override:
            picking, seed = context.picking(override), context.seed(override.attempt)
            self._chain.begin_override(picking, seed, steering)
        if remedy.name in ("close_reasoning", "close"):
            self._closed_at = min(self._closed_at, keep)
        self._end_if_due()
        return alarm

    def _end_if_due(self) -> None:
        if self._plan and self._next_inserted() is None:
            self.ended_by = self._plan.stop_cause

    def _rewind(self, length: int) -> None:
        self._context.discarded_tokens += len(self.answer) - length
        self.answer.truncate(length)
        self._chain.rewind(length)
        if self._watcher:
            self._watcher.rewind(length)
        if self._plan and length < self._plan.keep:
            self._plan = None
        if length < self._closed_at:
            self._closed_at = math.inf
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
            self._context.sent_tokens += 1
            self._chain.commit(self._sent)
            guesses = yield self.answer.tokens[self._sent - 1]
            if guesses is not None:
                self.drop_unsent()
                self._model.set_draft(guesses)

    def _holds(self, whole: bool) -> bool:
        answer = self.answer
        if self._policy is None or self._watcher is None or self.finished:
            return False
        if whole:
            return True
        is_few = len(answer.text) - self._context.sent < MAX_HELD_BYTES
        return is_few and answer.text_offset(self._sent + 1) > self._watcher.suspect_from()

    def drop_unsent(self) -> None:
        """Undo all work past the last token sent, as if there had been no looking ahead."""
        if self._sent < len(self.answer):
            self._rewind(self._sent)
            self.ended_by = None
        if self._model_is_ahead:
            self._model_is_ahead = False
            # The last token sent is read only when the next one is wanted.
            self._model.truncate(self._sequence[: self._prompt_length + max(self._sent - 1, 0)])

    def report(self, stop_cause: str) -> Report:
        if stop_cause in ("eos", "stop") and self._closed_at < math.inf:
            stop_cause = "wrapped_up"
        kept = len(self.answer) - self.answer.at_eos
        alarms, discarded = list(self.trace.alarms), self._context.discarded_tokens
        return Report(alarms, kept + discarded, discarded, self._seed, stop_cause)
