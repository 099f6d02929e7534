"""Decides for each request whether it is guarded or just forwarded."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from aiohttp import web
from yarl import URL

from pykls._text import parse_json
from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.settings import Guard
from pykls.server.dialects.dialect import MISSHAPEN, Dialect
from pykls.server.dialects.framing import Json
from pykls.server.dialects.routes import GENERATING
from pykls.server.errors import ApiError, as_api_error
from pykls.server.proxy.answer import RelayedAnswer
from pykls.server.proxy.exchange import Exchange
from pykls.server.proxy.forwarding import forward, relay, target
from pykls.server.proxy.probe import REFUSALS, Prober
from pykls.server.proxy.retries import retrier_of
from pykls.server.proxy.upstream import Caller, Upstream
from pykls.server.requests import BudgetFields, GuardField

MAX_GUARDED_BYTES = 64 * 2**20

_MAY_GENERATE = re.compile("chat|completion|generate|infill|invocations")


class Proxy:
    def __init__(
        self, root: URL, guard: Guard, budget: ReasoningBudget, log: Callable[[str], None]
    ) -> None:
        self._upstream, self._guard, self._budget, self.log = Upstream(root), guard, budget, log
        self._prober, self._log_once = Prober(self._upstream, log), lru_cache(256)(log)

    @asynccontextmanager
    async def running(self, stop: asyncio.Event) -> AsyncIterator[None]:
        probing = asyncio.ensure_future(self._prober.at_start())
        try:
            yield
        finally:
            probing.cancel()
            await self._upstream.close()

    async def respond(self, request: web.Request) -> web.StreamResponse:
        path, is_post = request.path, request.method == "POST"
        if is_post and path in GENERATING:
            return await self._completion(request, GENERATING[path])
        data = request.content if request.body_exists else None
        response = await forward(request, self._upstream, data)
        if is_post and response.status == 200 and _MAY_GENERATE.search(path):
            self._log_once(f"{path:.200}: not guarded, since the proxy does not know this route")
        return response

    async def _completion(self, request: web.Request, kind: type[Dialect]) -> web.StreamResponse:
        data = bytearray()
        while piece := await request.content.readany():
            data += piece
            if len(data) > MAX_GUARDED_BYTES:
                cause = f"it is over {MAX_GUARDED_BYTES >> 20} MiB"
                return await self._unguarded(request, _rejoined(bytes(data), request), cause)
        original, body = bytes(data), None
        with suppress(ValueError):
            body = parse_json(original)
        if not isinstance(body, dict):
            return await self._unguarded(request, original, "it is no JSON object, or too deep")
        guard, (asked, budget) = self._guard_for(body), self._budget_for(body)
        if own := body.keys() & {"guard", "reasoning_budget"}:
            body = {name: value for name, value in body.items() if name not in own}
            original = json.dumps(body).encode()
        if guard is None and budget.tokens is None:
            return await forward(request, self._upstream, original)

        async def unguarded(cause: str) -> web.StreamResponse:
            data = original
            if isinstance(budget.tokens, int) and self._upstream.is_llama_server:
                data = json.dumps(kind.with_own_budget(body, budget)).encode()
            elif isinstance(budget.tokens, int) and asked:
                raise ApiError(400, f"reasoning_budget cannot be kept, since {cause}")
            return await self._unguarded(request, data, cause)

        query = "".join(target(request).partition("?")[1:])
        caller = Caller(self._upstream.headers_for(request.headers), query)
        try:
            dialect = kind(request.path, body)
            obstacle = dialect.obstacle
            lost = None if dialect.is_streamed else dialect.lost_in_stream
            retrier = retrier_of(dialect)
            if isinstance(budget.tokens, int) and not retrier.can_retry:
                obstacle = "fields with which no answer can be continued"
            answer = RelayedAnswer(dialect, guard, budget, self._prober.known(retrier))
            exchange = Exchange(
                dialect, retrier, answer, caller, self._upstream, self._prober, self.log
            )
        except MISSHAPEN:
            obstacle = "fields of a shape that is not known"
        if obstacle:
            return await unguarded(f"it has {obstacle}")

        loss = f"llama-server's stream would lose {lost}"
        if lost and self._upstream.is_llama_server:
            return await unguarded(loss)
        streamed = original if dialect.is_streamed else dialect.streamed()
        first = await self._upstream.post(request.path, caller, streamed)
        if lost and self._upstream.is_llama_server:  # this was its first answer
            first.close()
            return await unguarded(loss)
        # A server that ignores `stream` sends one document, and knows its length.
        is_document = first.content_type == "application/json" and first.content_length
        is_stream = first.status == 200 and not is_document
        is_plain = first.headers.get("Content-Encoding", "identity") == "identity"
        if is_stream and is_plain and first.content_type == dialect.media_type:
            return await exchange.run(request, first)
        if not dialect.is_streamed and (is_stream or first.status in REFUSALS):
            first.close()
            return await unguarded("the server would not stream it")
        return await relay(request, first)

    def _guard_for(self, body: Json) -> Guard | None:
        if body.get("guard") is None:
            return self._guard
        try:
            given = GuardField.model_validate({"guard": body["guard"]}).guard
            if given is None or isinstance(given, bool):
                return self._guard if given else None
            return replace(self._guard, **given.model_dump(exclude_none=True))
        except ValueError as error:
            raise as_api_error(error) from None

    def _budget_for(self, body: Json) -> tuple[bool, ReasoningBudget]:
        """Also whether the request asks for it. A server's own spellings are left to the server."""
        options = body["options"] if isinstance(body.get("options"), dict) else {}
        names = "reasoning_budget", "reasoning_budget_message"
        given = {name: body.get(name, options.get(name)) for name in names}
        try:
            fields = BudgetFields.model_validate(given)
            return fields.reasoning_budget is not None, fields.budget(self._budget)
        except ValueError as error:
            raise as_api_error(error) from None

    async def _unguarded(self, request: web.Request, data: Any, cause: str) -> web.StreamResponse:
        response = await forward(request, self._upstream, data)
        if response.status == 200:
            self.log(f"{request.path}: not guarded, since {cause}")
        return response


async def _rejoined(start: bytes, request: web.Request) -> AsyncIterator[bytes]:
    yield start
    async for piece in request.content.iter_any():
        yield piece
