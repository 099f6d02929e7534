"""Turns the guard's remedies into new requests, as far as the server allows."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pykls.guard.remedy import Remedy
from pykls.guard.trials import MOST_TRIAL_TOKENS, TRIAL_LEAD, Trial
from pykls.server.dialects.dialect import Dialect, PartKind, RetryRequest, RetrySampling
from pykls.server.dialects.openai import ChatDialect
from pykls.server.errors import ApiError
from pykls.server.proxy.answer import THINK, RelayedAnswer
from pykls.server.proxy.probe import GREEDY, Abilities

_NATS_PER_STRENGTH = 4.0
_TEMPERATURE_PER_STRENGTH = 0.4


def retrier_of(dialect: Dialect) -> Dialect:
    """Where an API has no way to go on with an answer, the server's chat route does that."""
    with suppress(ApiError):
        if not dialect.can_retry:
            return ChatDialect("/v1/chat/completions", dialect.as_openai())
    return dialect


def requests_for(
    remedy: Remedy, answer: RelayedAnswer, dialect: Dialect, abilities: Abilities
) -> Iterator[RetryRequest]:
    """The best first. The next is for a server that refuses it."""
    kept, override = answer.kept_by(remedy), remedy.override
    reasoning, content = (
        "".join(part.text for part in kept if part.kind is kind)
        for kind in (PartKind.REASONING, PartKind.CONTENT)
    )
    if not dialect.can_retry or any(part.call is not None for part in kept):
        return
    room = max(answer.room_after(remedy.keep, remedy.insertion + remedy.lead), 1)
    is_closing = answer.is_separate and remedy.name == "close_reasoning"
    in_thought = is_closing or answer.last_kind is PartKind.REASONING
    request = RetryRequest(
        max_tokens=room if dialect.max_tokens else None,
        sampling=_sampling(remedy, answer, dialect),
        ends_reasoning=is_closing,
        may_call=not (override and override.forbids_calls),
    )
    is_able = abilities.keeps_thought if in_thought else abilities.continues
    # A server's grammar would start again at the first new token.
    if (reasoning + content).strip() and is_able and dialect.schema is None:
        if reasoning and abilities.inlines_reasoning:
            is_open = not (content or is_closing)
            ending = "" if is_open else THINK.way_out.decode() + content
            thought = f"<think>\n{reasoning.lstrip() if is_open else reasoning.strip()}"
            yield replace(
                request, content=thought + ending, ends_reasoning=False, thinks_on=is_open
            )
        else:
            yield replace(request, reasoning=reasoning, content=content)
    if not content.strip() and not (kept and in_thought and not is_closing):
        yield request


def request_for(
    trial: Trial, answer: RelayedAnswer, dialect: Dialect, abilities: Abilities
) -> RetryRequest | None:
    name = "conclude" if answer.way_out is None else "close_reasoning"
    remedy = Remedy(name, trial.keep, trial.insertion, lead=TRIAL_LEAD)
    request = next(requests_for(remedy, answer, dialect, abilities), None)
    return request and replace(
        request, max_tokens=MOST_TRIAL_TOKENS, sampling=GREEDY, logprobs=answer.can_try
    )


def _sampling(remedy: Remedy, answer: RelayedAnswer, dialect: Dialect) -> RetrySampling | None:
    if (override := remedy.override) is None:
        return None
    # A request that can be repeated has retries that can.
    given = dialect.sampling.get("seed")
    digest = hashlib.sha256(f"{given} {override.attempt}".encode(errors="replace")).digest()
    is_random = given in (None, -1) and answer.temperature > 0
    seed = secrets.randbits(31) if is_random else int.from_bytes(digest[:4], "little") >> 1
    strength = min(override.penalty / _NATS_PER_STRENGTH, 2)
    least = override.temperature or _TEMPERATURE_PER_STRENGTH * strength
    # A server's penalties would last through the call, and break its syntax.
    strength *= remedy.rule != "stuck_call"
    return RetrySampling(seed, round(max(answer.temperature, least), 3), strength)
