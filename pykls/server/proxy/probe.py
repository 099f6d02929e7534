"""Asks a server on the side: whether it can continue an answer, and the guard's questions."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from pykls._text import parse_json
from pykls.guard.referee import Hearing, Referee
from pykls.guard.remedy import Opinion
from pykls.guard.request import UserRequest
from pykls.server.dialects.dialect import (
    MISSHAPEN,
    Dialect,
    EventSummary,
    PartKind,
    RetryRequest,
    RetrySampling,
    listed_logprobs,
)
from pykls.server.dialects.framing import Json, event_in
from pykls.server.dialects.ollama import OllamaChatDialect
from pykls.server.dialects.openai import ChatDialect
from pykls.server.errors import ApiError
from pykls.server.proxy.upstream import FAILURES, Caller, Upstream

# A server answers with these when it does not take a request's fields. Others say nothing on that.
REFUSALS = (400, 422, 500, 501)

_START, _END = "The quick brown fox jumps over the lazy", " dog"
_QUESTION = f"Say exactly this: {_START}{_END}."
GREEDY = RetrySampling(seed=0, temperature=0, strength=0)
_GREEDY = RetryRequest(3, GREEDY)
_MOST_SECONDS = 120
_FRESH_SECONDS = 600  # a model may be replaced under its name
_MOST_REMEMBERED = 256
_MOST_MODELS_AT_START = 4
_LISTING_SECONDS = 10


@dataclass(frozen=True)
class Abilities:
    continues: bool = False
    continues_reasoning: bool = False
    echoes: bool = False  # its reply begins with the text that it was handed
    inlines_reasoning: bool = False  # it goes on from a thought that is spelled out as content
    has_logprobs: bool = False

    @property
    def keeps_thought(self) -> bool:
        return self.continues_reasoning or self.inlines_reasoning

    def __str__(self) -> str:
        afresh = "at a reasoning budget it answers afresh, and auto does nothing"
        if not self.continues:
            return f"cannot continue an answer, so a loop is asked for afresh or ended; {afresh}"
        if not self.keeps_thought:
            return f"can continue an answer, but no reasoning, so {afresh}"
        auto = " and auto work" if self.has_logprobs else " works, but auto needs logprobs"
        return f"can continue an answer and its reasoning, so a reasoning budget{auto}"


def _name(probe: Dialect) -> str:
    name = f"{probe.path}{' raw' if probe.body.get('raw') else ''}"
    return name + (f", model {probe.body['model']!r:.200}" if "model" in probe.body else "")


def _check_status(status: int) -> None:
    if status not in (200, *REFUSALS):
        raise ApiError(status, f"the server answered with status {status}")


async def summaries(
    upstream: Upstream, caller: Caller, dialect: Dialect, retry: RetryRequest
) -> list[EventSummary]:
    """Of the events of a short answer. There are none if the server refuses the request."""
    path, body = dialect.request(retry)
    with closing(await upstream.post(path, caller, body)) as response:
        _check_status(response.status)
        found: list[EventSummary] = []
        if response.status == 200 and response.content_type == dialect.media_type:
            async for frames in upstream.frames(response):
                with suppress(*MISSHAPEN):
                    found += [dialect.read(event) for each in frames if (event := event_in(each))]
        return found


class Prober:
    """It depends on the route and on the model's template, so each pair is probed."""

    def __init__(self, upstream: Upstream, log: Callable[[str], None]) -> None:
        self._upstream, self._log = upstream, log
        self._known: dict[str, tuple[float, Abilities]] = {}
        self._referee = lru_cache(_MOST_REMEMBERED)(lambda _model: Referee())

    async def opinion(
        self, dialect: Dialect, caller: Caller, request: UserRequest
    ) -> tuple[Opinion, int]:
        """With the number of tokens that the model read for it."""
        hearing, read = Hearing(self._referee(str(dialect.body.get("model"))), request), 0
        with suppress(ApiError, asyncio.TimeoutError, *FAILURES, *MISSHAPEN):
            while messages := hearing.question:
                path, body = dialect.side_question(messages)
                reply = await asyncio.wait_for(self._reply(path, caller, body), _MOST_SECONDS)
                read += (reply.get("usage") or {}).get(
                    "prompt_tokens", reply.get("prompt_eval_count", 0)
                )
                listed = listed_logprobs(reply) or [{}]
                hearing.hear(
                    [(each["token"], each["logprob"]) for each in listed[0].get("top_logprobs", ())]
                )
        return hearing.opinion, read

    async def _reply(self, path: str, caller: Caller, body: Json) -> Any:
        """Empty if the server refuses."""
        with closing(await self._upstream.post(path, caller, body)) as response:
            _check_status(response.status)
            is_whole = response.status == 200 and response.content_type == "application/json"
            return parse_json(await response.read()) if is_whole else {}

    def known(self, dialect: Dialect) -> Abilities | None:
        """However long ago it was found."""
        probe = dialect.probe(_QUESTION)
        return self._known.get(_name(probe), (0, None))[1] if probe else Abilities()

    async def abilities(self, dialect: Dialect, caller: Caller) -> Abilities:
        if (probe := dialect.probe(_QUESTION)) is None:
            return Abilities()
        when, before = self._known.get(name := _name(probe), (0, None))
        if before and time.monotonic() - when < _FRESH_SECONDS:
            return before
        try:
            found = await asyncio.wait_for(self._probe(probe, caller), _MOST_SECONDS)
        except (ApiError, asyncio.TimeoutError) as error:
            self._log(f"{name}: not probed, since {str(error) or 'the server was too slow'}")
            return before or Abilities()
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[name] = time.monotonic(), found
        if found != before:
            self._log(f"{name}: {found}")
        return found

    async def _probe(self, probe: Dialect, caller: Caller) -> Abilities:
        async def reply(kind: PartKind, retry: RetryRequest) -> str:
            events = await summaries(self._upstream, caller, probe, retry)
            return "".join(part.text for each in events for part in each.parts if part.kind is kind)

        # A new turn does not begin with a space.
        endings = (_END, _START + _END)
        text = await reply(PartKind.CONTENT, replace(_GREEDY, content=_START))
        if not text.startswith(endings):
            return Abilities()
        reasoning = ""
        if probe.has_reasoning_prefill:
            reasoning = await reply(PartKind.REASONING, replace(_GREEDY, reasoning=_START))
        shown: Any = {}
        if probe.is_ollama and not probe.body.get("raw"):  # it closes a thought that it is handed
            with suppress(ApiError, *FAILURES, *MISSHAPEN):
                shown = await self._reply("/api/show", caller, {"model": probe.body["model"]})
        scored = replace(_GREEDY, content=_START, logprobs=True)
        events = await summaries(self._upstream, caller, probe, scored)
        return Abilities(
            continues=True,
            continues_reasoning=reasoning.startswith(endings),
            echoes=text.startswith(_START),
            inlines_reasoning=isinstance(shown, dict) and "</think>" in str(shown.get("template")),
            has_logprobs=any(each.logprob > -math.inf for each in events),
        )

    async def at_start(self) -> None:
        """Probes what is loaded. Loading one of many models might evict another."""
        try:
            dialects = await asyncio.wait_for(self._chats(), _LISTING_SECONDS)
        except (ApiError, asyncio.TimeoutError, *FAILURES, *MISSHAPEN) as error:
            cause = error if isinstance(error, ApiError) else "the server lists no models"
            self._log(f"Not probed yet: {cause}. Each model is probed at its first alarm")
            return
        for dialect in dialects[:_MOST_MODELS_AT_START]:
            await self.abilities(dialect, Caller({"Content-Type": "application/json"}))
        if not dialects:
            self._log("No model is loaded yet. Each is probed at its first alarm")

    async def _chats(self) -> list[Dialect]:
        models = (await self._get("/v1/models"))["data"] or []
        try:
            loaded = (await self._get("/api/ps"))["models"]
        except (ApiError, *MISSHAPEN):
            # llama-server's router and LM Studio list models that they would have to load.
            usual = {"value": "loaded"} if len(models) == 1 else {}
            names = [m["id"] for m in models if m.get("status", usual).get("value") == "loaded"]
            bodies = [{"model": name, "messages": []} for name in names]
            return [ChatDialect("/v1/chat/completions", body) for body in bodies]
        # ollama loads a model anew for another context length.
        bodies = [
            {"model": each["name"], "options": {"num_ctx": each.get("context_length")}}
            for each in loaded
        ]
        if not loaded and len(models) == 1:
            bodies = [{"model": models[0]["id"]}]
        return [OllamaChatDialect("/api/chat", body) for body in bodies]

    async def _get(self, path: str) -> Any:
        with closing(await self._upstream.send("GET", path, {})) as response:
            if response.status != 200:
                raise ApiError(502, f"the server answered {path} with status {response.status}")
            return parse_json(await response.read())
