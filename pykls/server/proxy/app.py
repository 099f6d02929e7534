"""Decides for each request whether it is guarded or just forwarded."""

import asyncio
import json
import logging
import signal
import socket
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aiohttp import web
from yarl import URL

from pykls._text import parse_json
from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.settings import Guard
from pykls.server.dialects.anthropic import MessagesDialect
from pykls.server.dialects.dialect import MISSHAPEN, Dialect
from pykls.server.dialects.framing import Json
from pykls.server.dialects.ollama import OllamaChatDialect, OllamaGenerateDialect
from pykls.server.dialects.openai import ChatDialect, TextDialect
from pykls.server.dialects.responses import ResponsesDialect
from pykls.server.errors import ApiError, as_api_error
from pykls.server.proxy.answer import RelayedAnswer
from pykls.server.proxy.exchange import Exchange
from pykls.server.proxy.forwarding import cut_off, forward, relay, target
from pykls.server.proxy.probe import REFUSALS, Prober
from pykls.server.proxy.upstream import MAX_HEADER_BYTES, Caller, Upstream
from pykls.server.requests import BudgetFields, GuardField

MAX_GUARDED_BYTES = 64 * 2**20

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatDialect,
    "/chat/completions": ChatDialect,
    "/v1/completions": TextDialect,
    "/api/chat": OllamaChatDialect,
    "/api/generate": OllamaGenerateDialect,
    "/v1/responses": ResponsesDialect,
    "/responses": ResponsesDialect,
    "/v1/messages": MessagesDialect,
}
_SHUTDOWN_SECONDS = 1.0
_BACKLOG = 2048


class Proxy:
    def __init__(
        self, root: URL, guard: Guard, budget: ReasoningBudget, log: Callable[[str], None]
    ) -> None:
        self._upstream, self._guard, self._budget, self._log = Upstream(root), guard, budget, log
        self._prober = Prober(self._upstream, log)

    async def serve_on(self, listener: socket.socket, stop: asyncio.Event) -> None:
        app = web.Application()
        app.router.add_route("*", "/{path:(?s:.*)}", self._respond)
        # aiohttp's log quotes a malformed header, which may hold a key.
        silent = logging.Logger("pykls.proxy", logging.CRITICAL + 1)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=silent,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await runner.setup()
        probing = asyncio.ensure_future(self._prober.at_start())
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            await stop.wait()
        finally:
            probing.cancel()
            await runner.cleanup()
            await self._upstream.close()

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        kind = _DIALECTS.get(request.path) if request.method == "POST" else None
        try:
            if kind is None:
                data = request.content if request.body_exists else None
                return await forward(request, self._upstream, data)
            return await self._completion(request, kind)
        except ApiError as error:
            failure = error
            self._log(f"{request.path:.200}: {error}")
        except ConnectionError:  # the client has left
            return web.Response(status=499)
        except Exception as error:
            # Its message may quote the request.
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} in {place.name}, line {place.lineno}"
            failure = ApiError(500, f"the proxy failed: {cause}")
            self._log(f"{request.path:.200}: {failure}")
        if request.writer.output_size:
            cut_off(request)
        kind = kind or (OllamaChatDialect if request.path.startswith("/api/") else ChatDialect)
        return web.json_response(kind.failure(failure), status=failure.status)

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

        if isinstance(budget.tokens, int) and not kind.can_retry:
            return await unguarded("no answer on this route can be continued")
        query = "".join(target(request).partition("?")[1:])
        caller = Caller(self._upstream.headers_for(request.headers), query)
        try:
            dialect = kind(request.path, body)
            obstacle = dialect.obstacle
            lost = None if dialect.is_streamed else dialect.lost_in_stream
            answer = RelayedAnswer(dialect, guard, budget, self._prober.known(dialect))
            exchange = Exchange(dialect, answer, caller, self._upstream, self._prober, self._log)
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
        is_stream = first.status == 200 and first.content_type != "application/json"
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
            self._log(f"{request.path}: not guarded, since {cause}")
        return response


async def _rejoined(start: bytes, request: web.Request) -> AsyncIterator[bytes]:
    yield start
    async for piece in request.content.iter_any():
        yield piece


def run_proxy(
    root: URL,
    guard: Guard,
    budget: ReasoningBudget,
    listener: socket.socket,
    log: Callable[[str], None],
) -> None:
    """Until the process is told to stop."""

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):  # on Windows, Ctrl-C raises instead
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await Proxy(root, guard, budget, log).serve_on(listener, stop)

    asyncio.run(serve())
