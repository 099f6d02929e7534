"""Turns the guard's remedies into new requests, as far as the server allows."""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pykls.guard.remedy import Remedy, SamplingOverride
from pykls.guard.wrap_up import wrap_up
from pykls.server.proxy.answer import RelayedAnswer
from pykls.server.proxy.probe import Abilities
from pykls.server.wire.dialect import Dialect, MessagePart, PartKind, RetryRequest, RetrySampling

_USUAL_PENALTY = 4.0  # the guard's first try, in nats
_STRONGEST = 2.0
_TEMPERATURE_PER_STRENGTH = 0.4
_TEMPERATURE_FOR_A_CALL = 1.0
_MOST_FRESH_STARTS = 2
_LEAST_FRESH_TOKENS = 128
_LAST_SENTENCE_TOKENS = 64
_LEAST_SENTENCE_TOKENS = 16


class RetryPlan(NamedTuple):
    remedy: Remedy
    request: RetryRequest
    starts_afresh: bool = False
    ends_sentence: bool = False


def _text_of(parts: list[MessagePart], kind: PartKind) -> str:
    return "".join(part.text for part in parts if part.kind is kind)


def _has_calls(parts: list[MessagePart]) -> bool:
    return any(part.kind is PartKind.CALL for part in parts)


class RetryPlanner:
    def __init__(self, dialect: Dialect, answer: RelayedAnswer) -> None:
        self._dialect, self._answer = dialect, answer
        self._fresh_starts = self._closings = self._call_tries = 0

    def fitted(self, remedy: Remedy) -> Remedy:
        """Half a call can be neither continued nor passed off as whole."""
        start = self._answer.call_start(remedy.keep)
        if start is None:
            return remedy
        if remedy.stop_cause or start < self._answer.sent:
            return Remedy("give_up", max(start, self._answer.sent), stop_cause="gave_up")
        return replace(remedy, keep=start, insertion=b"")

    def ending(self, remedy: Remedy) -> Remedy:
        """For when no request can carry it out."""
        answer, keep = self._answer, remedy.keep
        kept = answer.parts[: answer.parts_within(keep)]
        if kept and kept[-1].kind is PartKind.CALL_END:
            return Remedy("wrap_up", keep, stop_cause="wrapped_up")
        found = wrap_up(answer, keep) if answer.way_out is None else None
        if not (found and found.stop_cause):
            found = Remedy("give_up", keep, stop_cause="gave_up")
        return self.fitted(found)

    def plans(self, remedy: Remedy, abilities: Abilities) -> Iterator[RetryPlan]:
        """The best first. The next is for a server that refuses it."""
        answer = self._answer
        if not self._dialect.can_retry:
            return
        is_separate = answer.last_kind is PartKind.REASONING
        if remedy.name != "close_reasoning" or not is_separate:
            yield from self._continuing(remedy, abilities, self._sampling(remedy.override))
        if remedy.override and not (is_separate and answer.sent):
            yield from self._afresh(remedy)
        if is_separate:
            yield from self._closing(replace(remedy, insertion=b"\n"), abilities)

    def may_end_sentence(self, remedy: Remedy) -> bool:
        """Whether the guard gives up only because the sound text stops within a sentence."""
        answer = self._answer
        is_prose = answer.way_out is None and answer.last_kind is PartKind.CONTENT
        has_room = answer.tokens_in(remedy.keep) + _LEAST_SENTENCE_TOKENS <= answer.max_tokens
        return remedy.name == "give_up" and is_prose and has_room and self._dialect.can_retry

    def plans_to_end_sentence(self, remedy: Remedy, abilities: Abilities) -> Iterator[RetryPlan]:
        override = SamplingOverride(_LAST_SENTENCE_TOKENS, 0, penalty=_USUAL_PENALTY * _STRONGEST)
        remedy = Remedy("resample", remedy.keep)
        for plan in self._continuing(remedy, abilities, self._sampling(override)):
            cap = min(plan.request.max_tokens or override.tokens, override.tokens)
            request = replace(plan.request, max_tokens=cap)
            yield RetryPlan(remedy, request, ends_sentence=True)

    def plans_for_stuck_call(self, remedy: Remedy, abilities: Abilities) -> Iterator[RetryPlan]:
        """Penalties would break the call's syntax. So it is chance first, and then no tools."""
        self._call_tries += 1
        temperature = max(self._answer.temperature, _TEMPERATURE_FOR_A_CALL)
        sampling = RetrySampling(self._seed(self._call_tries), temperature, 0)
        request = RetryRequest(sampling=sampling, may_call=self._call_tries == 1)
        if self._is_unsent():
            cap = self._cap(self._answer.tokens_in(self._answer.sent))
            yield RetryPlan(Remedy("resample", self._answer.sent), replace(request, max_tokens=cap))
        else:
            for plan in self._continuing(remedy, abilities, sampling):
                yield plan._replace(request=replace(plan.request, may_call=request.may_call))

    def _continuing(
        self, remedy: Remedy, abilities: Abilities, sampling: RetrySampling | None
    ) -> Iterator[RetryPlan]:
        kept = self._answer.kept_by(remedy)
        reasoning, content = _text_of(kept, PartKind.REASONING), _text_of(kept, PartKind.CONTENT)
        is_able = abilities.continues if content else abilities.continues_reasoning
        # A server's grammar would start again at the first new token.
        is_free = not (self._answer.is_constrained or _has_calls(kept))
        if not kept or (is_able and is_free):
            cap = self._cap(self._answer.tokens_in(remedy.keep))
            yield RetryPlan(remedy, RetryRequest(cap, sampling, reasoning, content))

    def _afresh(self, remedy: Remedy) -> Iterator[RetryPlan]:
        """Only with room for an answer twice as long as the sound part that is lost."""
        answer = self._answer
        room = answer.max_tokens - answer.decoded_tokens
        is_worth_it = room >= max(2 * answer.tokens_in(remedy.keep), _LEAST_FRESH_TOKENS)
        if is_worth_it and self._is_unsent() and self._fresh_starts < _MOST_FRESH_STARTS:
            self._fresh_starts += 1
            penalty = _USUAL_PENALTY * self._fresh_starts
            sampling = self._sampling(SamplingOverride(0, self._fresh_starts, penalty=penalty))
            request = RetryRequest(self._cap(answer.decoded_tokens), sampling)
            yield RetryPlan(Remedy("resample", answer.sent), request, starts_afresh=True)

    def _closing(self, remedy: Remedy, abilities: Abilities) -> Iterator[RetryPlan]:
        """With the reasoning in the prompt if that can be, and else with thinking turned off."""
        answer = self._answer
        remedy = Remedy("close_reasoning", remedy.keep, remedy.insertion)
        request = RetryRequest(self._cap(answer.tokens_in(remedy.keep) + 1), ends_reasoning=True)
        if abilities.continues_reasoning and not answer.is_constrained and not self._closings:
            self._closings = 1
            reasoning = _text_of(answer.kept_by(remedy), PartKind.REASONING)
            yield RetryPlan(remedy, replace(request, reasoning=reasoning))
        if self._closings < 2:
            self._closings = 2
            yield RetryPlan(remedy, request)

    def _is_unsent(self) -> bool:
        """The client has none of the answer proper."""
        sent = self._answer.parts[: self._answer.parts_within(self._answer.sent)]
        return not (_text_of(sent, PartKind.CONTENT).strip() or _has_calls(sent))

    def _cap(self, used: int) -> int | None:
        return max(self._answer.max_tokens - used, 1) if self._dialect.max_tokens else None

    def _sampling(self, override: SamplingOverride | None) -> RetrySampling | None:
        if override is None:
            return None
        strength = min(override.penalty / _USUAL_PENALTY, _STRONGEST)
        least = override.temperature or _TEMPERATURE_PER_STRENGTH * strength
        temperature = round(max(self._answer.temperature, least), 3)
        return RetrySampling(self._seed(override.attempt), temperature, strength)

    def _seed(self, attempt: int) -> int:
        """A request that can be repeated has retries that can."""
        seed = self._dialect.sampling.get("seed")
        if seed in (None, -1) and self._answer.temperature > 0:
            return secrets.randbits(31)
        material = f"{seed} {attempt} {len(self._answer.alarms)}".encode(errors="replace")
        return int.from_bytes(hashlib.sha256(material).digest()[:4], "little") >> 1
