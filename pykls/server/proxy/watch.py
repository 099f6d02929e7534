"""Shows each event of an answer to the guard, and says when that wants to step in."""

from dataclasses import replace

from pykls.guard.endings import ends_whole
from pykls.guard.finding import Cause, Finding, Runaway
from pykls.guard.policy import Escalation
from pykls.guard.remedy import Remedy
from pykls.guard.settings import Guard
from pykls.guard.wrap_up import wrap_up
from pykls.server.proxy.answer import RelayedAnswer
from pykls.server.wire.dialect import MessagePart, PartKind

RESUME = "resume"  # no alarm: a try has lasted its time, and the client's sampling returns

_NOTHING = Finding(None, (), 0.0)
_CALL_END = MessagePart(PartKind.CALL_END, "")
_OLLAMAS_REPEATS = 30


class AnswerWatch:
    def __init__(self, answer: RelayedAnswer, guard: Guard) -> None:
        self.is_stuck = False  # the latest remedy is for a call that earlier turns kept making
        self.override_ends: int | None = None  # in tokens
        self._answer, self._guard = answer, guard
        self._policy: Escalation | None = None
        self._finding = _NOTHING
        self._has_let_pass = False
        self._last_sentence_from: int | None = None

    @property
    def may_retry(self) -> bool:
        return self._guard.max_retries > 0 and self._last_sentence_from is None

    def end_after_sentence(self) -> None:
        self._last_sentence_from = len(self._answer.text)

    def start_afresh(self) -> None:
        """What the policy knows is of the text that was dropped."""
        retries = max(self._guard.max_retries - len(self._answer.alarms), 0)
        guard = replace(self._guard, max_retries=retries)
        self._policy = Escalation(guard, self._answer, self._answer.detector)
        self._answer.detector.is_wary = False

    def step(self, parts: list[MessagePart]) -> Remedy | None:
        """One event's. Those after an alarm are dropped."""
        answer = self._answer
        for index, part in enumerate(parts):
            if answer.is_in_call and part.kind is PartKind.CALL:
                # A model that makes another call beside it is not stuck.
                answer.detector.allow_stuck_calls()
                if remedy := self._react(answer.append(_CALL_END, 0)):
                    return remedy
            if remedy := self._react(answer.append(part, tokens=int(index == 0))):
                return remedy
        return None

    def override_end(self) -> Remedy | None:
        answer = self._answer
        if self.override_ends is None or answer.tokens_in() < self.override_ends:
            return None
        last = answer.parts[-1]
        if last.kind is not PartKind.CONTENT or last.text[-1].isspace():  # templates trim that
            return None
        self.override_ends = None
        return Remedy(RESUME, len(answer.text))

    def finish(self, reason: str) -> Remedy | None:
        answer = self._answer
        if reason == "length" and self._last_sentence_from is not None:
            keep = max(self._last_sentence_from, answer.sent)
            return Remedy("give_up", keep, stop_cause="gave_up")
        if reason == "length":
            # The cap may be the server's own, or the end of its context.
            answer.max_tokens = answer.tokens_in()
            return self._decide(self._finding) if answer.parts else None
        return self._decide(answer.append(_CALL_END, 0)) if answer.is_in_call else None

    def after_repeated_token(self) -> Remedy | None:
        """ollama drops an answer, with an error or without, once a token has come 30 times."""
        answer = self._answer
        last = {part.text.strip() for part in answer.parts[-_OLLAMAS_REPEATS:]}
        if len(answer.parts) < _OLLAMAS_REPEATS or len(last) > 1:
            return None
        others = (at for at, part in enumerate(answer.parts, 1) if part.text.strip() not in last)
        onset = answer.size_of(max(others, default=0))
        finding = _NOTHING._replace(runaway=Runaway(Cause.LOOP, onset))
        return self._decide(finding) or Remedy("give_up", len(answer.text), stop_cause="gave_up")

    def _react(self, finding: Finding | None) -> Remedy | None:
        # At the cap, the server's next event tells whether the answer ended by itself.
        if self._answer.tokens_in() >= self._answer.max_tokens:
            self._finding = finding or _NOTHING
            return None
        return self._decide(finding)

    def _decide(self, finding: Finding | None) -> Remedy | None:
        if finding is None:
            return None
        if self._last_sentence_from is not None:
            last = self._answer.detector.last_piece_start
            is_over = last > self._last_sentence_from and ends_whole(self._answer.text, last)
            return wrap_up(self._answer, last) if is_over else None
        self._policy = self._policy or Escalation(self._guard, self._answer, self._answer.detector)
        self._finding, runaway = _NOTHING, finding.runaway
        remedy = self._policy.react(finding)
        if remedy is None:
            return None
        self.is_stuck = runaway is not None and runaway.cause is Cause.STUCK_CALL
        # "close" has the model write on under its grammar, which no server can.
        if remedy.name not in ("none", "close"):
            return remedy
        if not self._has_let_pass:
            self._has_let_pass = True
            self._answer.apply(Remedy("none", len(self._answer.text)))
        return None
