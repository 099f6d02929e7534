"""Ends reasoning when its answer is settled or its tokens are spent, and sees that it stays so."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from pykls._checks import INT32_MAX, check_integer
from pykls.guard.endings import ends_character, sentence_starts
from pykls.guard.remedy import Host, Remedy, Steps
from pykls.guard.request import UserRequest
from pykls.guard.settings import MAX_MARKER_CHARS, ExitLimits
from pykls.guard.trials import SURE, TRIAL_LEAD, Trial, joined

# Whatever is written inside the block, a model derives its answer again. So this begins the answer.
FINAL_ANSWER = b"**Final Answer:**"
_BEFORE_BOX = FINAL_ANSWER + b" $"

Budget = int | Literal["auto"] | None


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: Budget = None
    message: str | None = None  # written before the closing tag, in place of our own lead

    def __post_init__(self) -> None:
        if self.tokens not in (None, "auto"):
            try:
                check_integer("reasoning_budget", self.tokens, 0)
            except ValueError as error:
                raise ValueError(str(error).replace("be an", 'be None, "auto" or an', 1)) from None
        if not isinstance(self.message, str | None):
            raise TypeError(f"reasoning_budget_message must be a string, got {self.message!r:.80}")
        length = len(self.message or "")
        check_integer("the length of reasoning_budget_message", length, 0, MAX_MARKER_CHARS)

    @classmethod
    def of(cls, tokens: Budget, message: str | None) -> "ReasoningBudget":
        """In llama.cpp's spelling, where -1 is no limit."""
        return cls(None if tokens == -1 else tokens, message)


def _statement(result: bytes | None) -> bytes:
    return _BEFORE_BOX + TRIAL_LEAD + (result or b"") + b"}$"


def stops_a_statement(stop: str) -> bool:
    return stop.encode(errors="replace") in _statement(None)


class EarlyExit:
    """For one answer. It needs no detector, so a budget holds with the guard off."""

    def __init__(
        self, budget: ReasoningBudget, request: UserRequest, keeps_room: bool, is_prose: bool
    ) -> None:
        """Unless the answer `is_prose`, it may have to begin with a call or a JSON value."""
        self.is_wanted_now = False
        self._budget, self._request, self._limits = budget, request, ExitLimits()
        self.keeps_room, self._is_prose = keeps_room, is_prose
        self._latest: Trial | None = None
        self._tried_at = self._failures = self._strays = 0
        self._closed: tuple[int, bytes] | None = None  # where we ended the thought, and with what

    def steps(self, host: Host, ending: str | None, guards: Steps) -> Steps:
        """After each token that the model chose: ours, and then the guard's."""
        for step in chain(() if host.grammar else self._own(host, ending), guards):
            if isinstance(step, Remedy) and step.name == "close_reasoning" and host.way_out:
                self._closed = step.keep, host.way_out
            yield step

    def final_up_to(self, host: Host) -> int:
        """How many bytes a stream can send, and not want back."""
        text, final = host.text, len(host.text)
        if not host.grammar and host.tokens_in() >= self._limit(host) - self._limits.sentence:
            final = self._cut(host)
        if host.way_out is not None or not (self._closed and (tags := self._tags(host))):
            return final
        is_short = len(text) - host.start < self._limits.afterthought
        if is_short and b"\n\n" not in text[host.start :].lstrip():
            return self._closed[0]
        begun = (n for tag in tags for n in range(1, len(tag)) if text.endswith(tag[:n]))
        return min(final, len(text) - max(begun, default=0))

    def _own(self, host: Host, ending: str | None) -> Steps:
        if (way_out := host.way_out) is None:
            yield from self._against_stray_tags(host) if self._closed else ()
            yield from self._when_cut_off(host) if ending == "length" else ()
        elif ending == "eos":
            return
        elif self._closed and host.tokens_in() >= self._limit(host):  # a server thinks on
            yield Remedy("give_up", len(host.text), stop_cause="length", rule="reasoning_budget")
        elif self.is_wanted_now or host.tokens_in() >= self._limit(host):
            yield from self._when_spent(host, way_out)
        elif self._budget.tokens == "auto" and host.text.endswith(b"\n\n"):
            yield from self._if_settled(host, way_out)

    def _limit(self, host: Host) -> int:
        """The length at which the reasoning has to end, or else what follows it."""
        budget, limit, (least, most) = self._budget.tokens, INT32_MAX, self._limits.reserve
        if host.way_out is None:
            may_conclude = self.keeps_room and self._is_prose and host.start
            return host.max_tokens - self._limits.conclusion if may_conclude else limit
        if self.keeps_room:
            limit = host.max_tokens - min(max(host.max_tokens // 4, least), most)
        if budget is not None and budget != "auto":
            limit = min(limit, host.tokens_in(host.start) + budget)
        return limit

    def _cut(self, host: Host) -> int:
        """The end of the last sentence within the limit, or else of a word."""
        text, limit = host.text, min(self._limit(host), host.tokens_in())
        earliest = (limit if self.is_wanted_now else self._limit(host)) - self._limits.sentence
        first, last = (
            max(bisect_left(range(len(text)), tokens, key=host.tokens_in), host.start)
            for tokens in (earliest, limit)
        )
        ends = (at for at in sentence_starts(text, first, last) if text[host.start : at].strip())
        at = max(ends, default=text.rfind(b" ", first, last + 1))
        at = last if at < 0 else at
        at = next(at for at in range(at, -1, -1) if ends_character(text, at))
        return max(len(text[:at].rstrip()), min(first, at), host.sent)

    def _when_spent(self, host: Host, way_out: bytes) -> Steps:
        text, message, cut = host.text, self._budget.message, self._cut(host)
        if host.delimiters and host.delimiters.closing.startswith(text[host.start :].strip()):
            return  # the model may be about to skip its reasoning
        said = f"\n\n{message.lstrip()}".encode(errors="replace") if message else b""
        if not host.can_write(cut, said + way_out):
            said, message = b"", None
        if not host.can_write(cut, insertion := said + way_out):
            return
        remedy = Remedy("close_reasoning", cut, insertion, rule="reasoning_budget")
        if self._is_prose and message is None and self._budget.tokens != 0:
            yield (trial := Trial(text, cut, way_out, least=-math.inf))
            if trial.result:
                has_room = host.max_tokens - host.tokens_in(cut) > self._limits.derivation
                stated = _statement(trial.result)
                leads = FINAL_ANSWER if has_room and trial.logprob < SURE else stated, trial.result
                fitting = (each for each in leads if host.can_write(cut, insertion + each))
                yield replace(remedy, lead=next(fitting, b""))
        yield remedy
        yield Remedy("give_up", cut, stop_cause="length", rule="reasoning_budget")

    def _when_cut_off(self, host: Host) -> Steps:
        """A derivation that does not fit gives its last sentences for its result."""
        earliest = host.tokens_in(host.start) + self._limits.sentence
        if not earliest <= self._limit(host) <= host.tokens_in():
            return
        cut, label = self._cut(host), b"\n\n" + _BEFORE_BOX
        trial = Trial(host.text, cut, label, SURE)
        yield from [trial] if host.can_write(cut, label + TRIAL_LEAD) else ()
        said = b"\n\n" + _statement(trial.result)
        is_new = said.lstrip() not in host.text[host.start :]
        if trial.result and is_new and host.can_write(cut, said):
            yield Remedy("conclude", cut, said, stop_cause="length", rule="cut_off")

    def _if_settled(self, host: Host, way_out: bytes) -> Steps:
        """Two trials in a row are sure of one answer. One is too few: it may be a step's result."""
        limits, text, tokens = self._limits, host.text, host.tokens_in()
        if tokens < self._tried_at:  # the guard has rewound
            self._latest, self._tried_at = None, tokens
        earlier = self._latest and self._latest.answer
        gap = limits.trial_gap + (0 if earlier else limits.gap_per_failure * self._failures)
        if tokens - self._tried_at < gap or not host.can_try:
            return
        self._latest, self._tried_at = Trial(text, len(text), way_out, SURE), tokens
        yield self._latest
        self._failures += self._latest.answer is None
        insertion = joined(text, way_out)
        if earlier and earlier == self._latest.answer and host.can_write(len(text), insertion):
            yield Remedy("close_reasoning", len(text), insertion, rule="settled")

    def _tags(self, host: Host) -> list[bytes]:
        """Those that have no place in the answer. In a format with headers, they have one."""
        found, asked = host.delimiters, f"{self._request.earlier}{self._request.text}"
        if not found or found.header or found.closing.decode() in asked:
            return []
        return [] if found.opening.decode() in asked else [found.opening, found.closing]

    def _against_stray_tags(self, host: Host) -> Steps:
        assert self._closed
        text, (cut, way_out), tags = host.text, self._closed, self._tags(host)
        recent = max(host.start, host.sent, len(text) - self._limits.afterthought)
        if not (places := [at for tag in tags if (at := text.find(tag, recent)) >= 0]):
            return
        at, self._strays = min(places), self._strays + 1
        if self._strays <= self._limits.strays:
            # What came before a second closing tag was still thought, so it joins the rest.
            thought = b"\n\n" + bytes(text[host.start : at]).strip() + way_out
            if text.startswith(tags[1], at) and cut >= host.sent and host.can_write(cut, thought):
                yield Remedy("close_reasoning", cut, thought, rule="stray_tag")
            lead = b"\n\n" * bool(text[host.start : at].strip()) + FINAL_ANSWER
            if host.can_write(at, lead):
                yield Remedy("close_reasoning", at, lead=lead, rule="stray_tag")
        yield Remedy("give_up", at, stop_cause="gave_up", rule="stray_tag")
