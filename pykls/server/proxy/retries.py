"""Turns the guard's remedies into new requests, as far as the server allows."""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import replace

from pykls.guard.remedy import Remedy
from pykls.server.proxy.answer import RelayedAnswer
from pykls.server.proxy.probe import Abilities
from pykls.server.wire.dialect import Dialect, PartKind, RetryRequest, RetrySampling

_NATS_PER_STRENGTH = 4.0
_TEMPERATURE_PER_STRENGTH = 0.4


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
    room = max(answer.max_tokens - answer.tokens_in(remedy.keep), 1)
    is_separate = answer.last_kind is PartKind.REASONING
    request = RetryRequest(
        max_tokens=room if dialect.max_tokens else None,
        sampling=_sampling(remedy, answer, dialect),
        ends_reasoning=is_separate and remedy.name == "close_reasoning",
        may_call=not (override and override.forbids_calls),
    )
    is_able = abilities.continues if content else abilities.continues_reasoning
    # A server's grammar would start again at the first new token.
    if kept and is_able and dialect.schema is None and (content or is_separate):
        yield replace(request, reasoning=reasoning, content=content)
    if not content.strip() and not (kept and is_separate and not request.ends_reasoning):
        yield request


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
