"""One guarded answer: the client's request, any retries, and the ending."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain

import aiohttp
from aiohttp import web

from pykls.engine.events import Report, finish_reason
from pykls.guard.remedy import Question, Remedy, Steps
from pykls.guard.trials import TRIAL_LEAD, Trial
from pykls.server.dialects.dialect import (
    MISSHAPEN,
    AnswerEnd,
    Dialect,
    EventSummary,
    PartKind,
    RetryRequest,
)
from pykls.server.dialects.framing import Json, event_in
from pykls.server.errors import ApiError
from pykls.server.proxy.answer import RelayedAnswer, estimated_tokens
from pykls.server.proxy.attempt import Attempt
from pykls.server.proxy.delivery import Delivery, ServerFailure
from pykls.server.proxy.probe import Abilities, Prober, summaries
from pykls.server.proxy.retries import request_for, requests_for
from pykls.server.proxy.upstream import Caller, Upstream

MAX_EVENTS = 2**21

_OLLAMAS_REPEATS = 30


def _summary(dialect: Dialect, frame: bytes, event: Json) -> EventSummary:
    try:
        if frame.startswith(b"event: error") and "error" not in event:
            event = {"error": event}
        if failure := dialect.error_in(event):
            raise ServerFailure(frame, failure)
        return dialect.read(event)
    except MISSHAPEN:
        return EventSummary([])


class Exchange:
    def __init__(
        self,
        dialect: Dialect,
        retrier: Dialect,
        answer: RelayedAnswer,
        caller: Caller,
        upstream: Upstream,
        prober: Prober,
        log: Callable[[str], None],
    ) -> None:
        self._dialect, self._retrier, self._caller = dialect, retrier, caller
        self._upstream, self._prober, self._log = upstream, prober, log
        self._answer = answer
        self._asking: asyncio.Future[None] | None = None
        self._side_tokens = 0
        self._attempt = Attempt()
        self._prompt_tokens: int | None = None
        self._stop_cause: str | None = None  # if we ended it
        self._began = time.monotonic()
        self._prompt_seconds = 0.0

    async def run(self, request: web.Request, first: aiohttp.ClientResponse) -> web.StreamResponse:
        answer, delivery = self._answer, Delivery(request, self._dialect, first)
        response: aiohttp.ClientResponse | None = first
        try:
            while response is not None:
                with closing(response):  # which makes the server stop
                    await delivery.begin()
                    steps = await self._read(response, delivery)
                response = await self._carry_out(steps) if steps else None
        except (ApiError, ServerFailure) as error:
            cause = error if isinstance(error, ApiError) else "the server sent an error"
            self._log(f"{self._dialect.path}: {cause}")
            answer.end_call(is_sure=False)
            delivery.add(answer.release(everything=True))
            return await delivery.fail(error)
        finally:
            if self._asking:
                self._asking.cancel()
        return await self._finish(delivery)

    async def _read(self, response: aiohttp.ClientResponse, delivery: Delivery) -> Steps | None:
        """To the first remedy, or else to the end."""
        answer, attempt, dialect = self._answer, self._attempt, self._dialect
        async for frames in self._upstream.frames(response):
            for frame in frames:
                if steps := self._take(frame, delivery):
                    return steps
                if dialect.is_streamed or not answer.parts:
                    delivery.add(answer.release())
            await delivery.flush()
        if attempt.finish is None:
            return self._if_dropped(self._upstream.broke_off("it ended before the answer did"))
        is_capped = attempt.finish == "length"
        answer.end_call(is_sure=not is_capped)
        if is_capped:  # perhaps by the server's own limit, or its context
            answer.max_tokens = answer.tokens_in()
        return self._react("length" if is_capped else "eos")

    def _if_dropped(self, error: Exception) -> Steps:
        """ollama drops an answer, with an error or without, once a token has come 30 times."""
        last = [part.text.strip() for part in self._answer.parts[-_OLLAMAS_REPEATS:]]
        if last != last[:1] * _OLLAMAS_REPEATS or not last:
            raise error
        cut = Remedy("give_up", self._answer.size, stop_cause="gave_up", rule="dropped")
        return chain(self._react("length") or (), [cut])

    def _react(self, ending: str | None = None) -> Steps | None:
        """The guard's steps, from the first for which this request has to end."""
        answer = self._answer
        # At the cap, the server's next event tells whether the answer ended by itself.
        if ending is None and answer.tokens_in() >= answer.max_tokens:
            return None
        if answer.needs_probe and not ending:  # a server with one slot would make the probe wait
            return self._resuming(0)
        for step in (steps := answer.steps(ending)):
            if isinstance(step, Trial):
                return chain([step], steps, () if ending else self._resuming(answer.size))
            if isinstance(step, Question):
                self._asking = self._asking or asyncio.ensure_future(self._ask_the_model())
            if isinstance(step, Remedy) or step.is_last:
                return chain([step], steps)
        return None

    def _resuming(self, keep: int) -> Steps:
        return iter([Remedy("resume", keep), Remedy("give_up", keep, stop_cause="gave_up")])

    async def _try(self, trial: Trial) -> None:
        dialect, abilities = self._retrier, await self._abilities()
        retry = request_for(trial, self._answer, dialect, abilities)
        if not (retry and (response := await self._ask(retry))):
            return
        attempt = Attempt(retry, abilities.echoes)
        self._side_tokens += estimated_tokens(trial.insertion + TRIAL_LEAD)
        with closing(response), suppress(ApiError, ServerFailure):
            async for frames in self._upstream.frames(response):
                for summary in (
                    _summary(dialect, f, event) for f in frames if (event := event_in(f))
                ):
                    for part in attempt.new_parts(summary.parts):
                        self._side_tokens += 1
                        if not trial.hear(part.text.encode(errors="replace"), summary.logprob):
                            return

    async def _abilities(self) -> Abilities:
        self._answer.abilities = await self._prober.abilities(self._retrier, self._caller)
        return self._answer.abilities

    async def _ask_the_model(self) -> None:
        """Beside the answer, which a server with one slot makes it wait for."""
        asked = self._prober.opinion(self._dialect, self._caller, self._answer.request)
        self._answer.opinion, read = await asked
        self._side_tokens += read

    def _take(self, frame: bytes, delivery: Delivery) -> Steps | None:
        answer, attempt, dialect = self._answer, self._attempt, self._dialect
        attempt.events += 1
        if attempt.events > MAX_EVENTS:
            raise self._upstream.broke_off(f"it is over the limit of {MAX_EVENTS:,} events")
        if (event := event_in(frame)) is None:
            if frame.startswith(b"error:"):
                cause = event_in(frame[len(b"error:") :].lstrip()) or frame.decode(errors="replace")
                raise ServerFailure(frame, {"error": cause})
            if attempt.finish or (b"[DONE]" in frame and frame.startswith(b"data:")):
                attempt.tail.append(frame)
            else:
                delivery.add([frame])  # a comment keeps the connection alive, so it cannot wait
            return None
        try:
            summary = _summary(self._retrier if attempt.is_retry else dialect, frame, event)
        except ServerFailure as error:
            if b"token repeat limit" in frame:
                return self._if_dropped(error)
            raise
        parts = attempt.new_parts(summary.parts) if attempt.is_retry else summary.parts
        if parts and dialect.is_ollama and answer.tokens_in() >= answer.max_tokens:
            # It ignores max_completion_tokens.
            cut = Remedy("give_up", answer.size, stop_cause="length")
            return chain(self._react("length") or (), [cut])
        attempt.tokens += bool(parts)
        if parts and not self._prompt_seconds:
            self._prompt_seconds = time.monotonic() - self._began
        if summary.completion_tokens:
            attempt.uncounted_tokens = summary.completion_tokens - attempt.tokens
        if not attempt.is_retry:
            self._prompt_tokens = summary.prompt_tokens or self._prompt_tokens
        for index, part in enumerate(parts):
            ends_call = part.kind is not PartKind.ARGUMENTS and answer.end_call()
            if ends_call and (steps := self._react()):
                return steps
            answer.append(part, tokens=int(index == 0))
            if steps := self._react():
                return steps
        attempt.finish = attempt.finish or summary.finish
        if attempt.finish:
            attempt.tail.append(frame)
        elif not attempt.is_retry:
            answer.hold(frame)
        if attempt.is_retry and parts:
            if parts == summary.parts and self._retrier is dialect:
                answer.hold(dialect.frame(dialect.adopt(event)))
            answer.hold_own_frames()
            if answer.tokens_in() >= attempt.lasts_to and not attempt.finish and answer.may_pause:
                return self._resuming(answer.size)
        return None

    async def _carry_out(self, steps: Steps) -> aiohttp.ClientResponse | None:
        """The first remedy that the server allows. Gives the stream that goes on, if any does."""
        answer, dialect = self._answer, self._retrier
        for step in steps:
            if isinstance(step, Question):
                await asyncio.wait([self._asking or asyncio.ensure_future(self._ask_the_model())])
            elif isinstance(step, Trial):
                await self._try(step)
            elif step.stop_cause or step.name == "none":
                answer.apply(step)
                self._stop_cause = step.stop_cause
                return None
            else:
                abilities = await self._abilities()
                for retry in requests_for(step, answer, dialect, abilities):
                    if response := await self._ask(retry):
                        answer.apply(step)
                        self._attempt = Attempt(retry, abilities.echoes)
                        if step.override and retry.continues and step.rule != "stuck_call":
                            self._attempt.lasts_to = answer.tokens_in() + step.override.tokens
                        return response
        return None

    async def _ask(self, retry: RetryRequest) -> aiohttp.ClientResponse | None:
        path, body = self._retrier.request(retry)
        try:
            response = await self._upstream.post(path, self._caller, body)
        except ApiError as error:
            self._log(f"{self._dialect.path}: a retry failed: {error}")
            return None
        if response.status == 200 and response.content_type == self._retrier.media_type:
            return response
        response.close()
        self._log(f"{self._dialect.path}: a retry got status {response.status}, and no stream")
        return None

    async def _finish(self, delivery: Delivery) -> web.StreamResponse:
        answer, attempt, dialect = self._answer, self._attempt, self._dialect
        is_ours = attempt.is_retry or self._stop_cause is not None
        if is_ours:
            answer.hold_own_frames()
        delivery.add(answer.release(everything=True))
        report = self._report()
        if is_ours:
            await delivery.flush()
            events = dialect.ending(await self._outcome(report))
            frames = [*map(dialect.frame, events), dialect.last_frame]
        else:
            frames = attempt.tail
        delivery.add([*self._with_report(frames, asdict(report))])
        if report.alarms:
            remedies = ", ".join(f"{each.remedy} ({each.rule})" for each in report.alarms)
            self._log(f"{dialect.path}: alarms: {remedies}; end: {report.stop_cause}")
        return await delivery.finish(asdict(report))

    def _with_report(self, frames: list[bytes], report: Json) -> list[bytes]:
        """In the event that finishes the answer."""
        for at, frame in enumerate(frames):
            if (event := event_in(frame)) and _summary(self._dialect, frame, event).finish:
                reporting = self._dialect.frame(self._dialect.with_report(event, report))
                return [*frames[:at], reporting, *frames[at + 1 :]]
        return frames

    def _report(self) -> Report:
        answer, attempt = self._answer, self._attempt
        cause = self._stop_cause or ("length" if attempt.finish == "length" else "eos")
        # Only a request that ends by itself gets the server's count, which is the better one.
        uncounted = 0 if self._stop_cause else attempt.uncounted_tokens
        discarded = answer.discarded_tokens + self._side_tokens
        seed = self._dialect.sampling.get("seed")
        return Report(
            answer.alarms,
            answer.tokens_in() + uncounted + discarded,
            discarded,
            seed if isinstance(seed, int) else -1,
            cause,
        )

    async def _outcome(self, report: Report) -> AnswerEnd:
        if self._prompt_tokens is None and self._dialect.needs_prompt_tokens:
            # A cancelled request never says how long its prompt was. The server has that cached.
            with suppress(ApiError):
                retry = RetryRequest(max_tokens=1)
                events = await summaries(self._upstream, self._caller, self._dialect, retry)
                self._prompt_tokens = max((each.prompt_tokens or 0 for each in events), default=0)
        reason = finish_reason(report)
        if reason == "stop" and self._answer.guard.has_calls:
            reason = "tool_calls"
        kept = report.decoded_tokens - report.discarded_tokens
        reasoned = sum(part.kind is PartKind.REASONING for part in self._answer.parts)
        counts = self._prompt_tokens or 0, kept, min(reasoned, kept)
        return AnswerEnd(reason, *counts, time.monotonic() - self._began, self._prompt_seconds)
