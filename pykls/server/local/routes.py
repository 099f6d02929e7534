"""The routes of `pykls serve`, and how their results travel."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web

from pykls.engine.request import Requester
from pykls.server import requests
from pykls.server.app import HEADERS, cut_off, json_response
from pykls.server.dialects.dialect import Dialect
from pykls.server.dialects.framing import Json
from pykls.server.dialects.routes import GENERATING, dialect_of
from pykls.server.errors import ApiError, as_api_error
from pykls.server.local import extras, listings
from pykls.server.local.access import Access
from pykls.server.local.chat import ChatCompletion
from pykls.server.local.completions import TextCompletion
from pykls.server.local.served import Served
from pykls.server.local.translation import count_tokens, translated
from pykls.server.local.worker import Job, Work, Worker

MOST_UNREAD_SECONDS = 60
HEARTBEAT_SECONDS = 10

_ADMISSION_SECONDS = 0.5

# Each gives its result, or the work that the model must do for it.
_POSTS: dict[str, Callable[[Served, Any], Json | Work]] = {
    "/v1/chat/completions": lambda served, body: ChatCompletion(served, body).results(),
    "/v1/completions": lambda served, body: TextCompletion(served, body).results(),
    **{
        path: partial(translated, partial(GENERATING[path], path))
        for path in ("/v1/responses", "/v1/messages", "/api/chat", "/api/generate")
    },
    "/v1/messages/count_tokens": count_tokens,
    "/v1/embeddings": extras.embed,
    "/api/embed": extras.embed_for_ollama,
    "/api/embeddings": extras.embed_for_ollama,
    "/api/show": lambda served, _: listings.shown(served),
    "/extras/tokenize": extras.tokenize,
    "/extras/tokenize/count": lambda *given: {"count": len(extras.tokenize(*given)["tokens"])},
    "/extras/detokenize": extras.detokenize,
}
_GETS: dict[str, Callable[[Served], Json]] = {
    "/v1/models": listings.models,
    "/api/tags": listings.tags,
    "/api/ps": listings.tags,
    "/api/version": lambda _: listings.VERSION,
    "/health": lambda _: {"status": "ok"},
}


class LocalServer:
    def __init__(self, served: Served, access: Access) -> None:
        self._served, self._access, self.log = served, access, served.log

    @asynccontextmanager
    async def running(self, stop: asyncio.Event) -> AsyncIterator[None]:
        async def end_all() -> None:
            await stop.wait()
            self._worker.stop()
            self._served.llm.vocab.grammars.close()

        self._worker = Worker(self._served.llm.engine)
        ending = asyncio.ensure_future(end_all())
        with closing(self._worker):
            yield
            await ending

    async def respond(self, request: web.Request) -> web.StreamResponse:
        request[HEADERS] = self._access.cors_headers(request)
        is_open = request.method == "OPTIONS" or request.path in ("/", "/health")
        key = "" if is_open else self._access.key_of(request)
        if request.method == "POST" and request.path in _POSTS:
            return await self._posted(request, key)
        return self._looked_up(request)

    def _looked_up(self, request: web.Request) -> web.Response:
        path, served = request.path, self._served
        if path == "/" or request.method == "OPTIONS":
            routes = [*(f"POST {each}" for each in _POSTS), *(f"GET {each}" for each in _GETS)]
            return web.Response(text=listings.front_page(served, request.host, routes))
        if request.method == "GET" and path.startswith("/v1/models/"):
            return json_response(listings.models(served)["data"][0])
        if request.method in ("GET", "HEAD") and path in _GETS:
            return json_response(_GETS[path](served))
        status = 405 if path in _GETS or path in _POSTS else 404
        advice = "GET / lists the routes. For llama-server's own, put `pykls proxy` in front of it"
        raise ApiError(status, f"there is no route {request.method} {path:.200}; {advice}")

    async def _posted(self, request: web.Request, key: str) -> web.StreamResponse:
        served = replace(self._served, requester=Requester(key))
        path, worker, dialect = request.path, self._worker, dialect_of(request.path)

        def prepare(data: bytes) -> tuple[Json | Work, bool]:
            try:
                body = requests.parse_body(data)
                return _POSTS[path](served, body), path in GENERATING and dialect.streams(body)
            except Exception as error:
                raise as_api_error(error) from None

        data = await worker.unless_stopped(_body(request))
        work, is_streamed = await worker.unless_stopped(asyncio.to_thread(prepare, data))
        if isinstance(work, dict):
            return json_response(work)
        job = Job(work, served.requester, dialect.frame if is_streamed else None)
        with closing(worker.submit(job)):
            if is_streamed:
                return await _stream(request, job, dialect)
            while not (results := await job.next(HEARTBEAT_SECONDS)):
                pass
            return json_response(results[0])


async def _body(request: web.Request) -> bytes:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= (limit := requests.MAX_BODY_BYTES):
            return await request.clone(client_max_size=limit).read()
    raise ApiError(413, f"the request is over the limit of {limit >> 20} MiB")


async def _stream(request: web.Request, job: Job, dialect: type[Dialect]) -> web.StreamResponse:
    frames = await job.next(_ADMISSION_SECONDS, or_admitted=True)  # so a refusal has its status
    headers = {"Content-Type": dialect.media_type, "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"})
    await response.prepare(request)
    # The system would buffer megabytes for a client that does not read.
    with suppress(AttributeError, OSError):
        request.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)

    async def send(data: bytes) -> None:
        # A timer costs far less than the task that `wait_for` would start for each token.
        timer = asyncio.get_running_loop().call_later(MOST_UNREAD_SECONDS, cut_off, request)
        await response.write(data)
        timer.cancel()

    try:
        await send(b"".join(frames))
        while not job.is_over:
            frames = await job.next(HEARTBEAT_SECONDS)
            await send(b"".join(frames) if frames or job.is_over else dialect.heartbeat)
    except ApiError as error:
        await send(dialect.frame(dialect.failure(error)))
    await send(dialect.last_frame)
    return response
