"""The routes, and how results travel over HTTP."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pykls.server import requests
from pykls.server.dialects.framing import DONE, EVENT_STREAM, Json, sse
from pykls.server.errors import ApiError, as_api_error
from pykls.server.local import extras
from pykls.server.local.access import Access
from pykls.server.local.chat import chat
from pykls.server.local.completions import complete
from pykls.server.local.served import Served
from pykls.server.local.worker import Job, Work, Worker

# It gives the result, or the work that the model must do for it.
_Handler = Callable[[Served, Any], Json | Work]
_Endpoint = Callable[[Request], Awaitable[Response]]

_POSTS: dict[str, tuple[type[requests.Body], _Handler]] = {
    "/v1/chat/completions": (requests.ChatRequest, chat),
    "/v1/completions": (requests.CompletionRequest, complete),
    "/v1/embeddings": (requests.EmbeddingRequest, extras.embed),
    "/extras/tokenize": (requests.Tokenize, extras.tokenize),
    "/extras/tokenize/count": (requests.Tokenize, extras.count_tokens),
    "/extras/detokenize": (requests.Detokenize, extras.detokenize),
}
_OF_LLAMA_SERVER = {
    *("completion", "infill", "tokenize", "detokenize", "apply-template", "embedding", "rerank"),
    *("reranking", "props", "slots", "metrics", "lora-adapters", "responses", "messages"),
}


def create_app(served: Served, worker: Worker, access: Access) -> Starlette:
    def guarded(endpoint: _Endpoint) -> _Endpoint:
        async def respond(request: Request) -> Response:
            try:
                access.check(request)
                return await endpoint(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return _refused(as_api_error(error))

        return respond

    def posted(fields: type[requests.Body], handler: _Handler) -> _Endpoint:
        def prepare(data: bytes) -> tuple[Json | Work, bool]:
            parsed = fields.model_validate(requests.parse_body(data))
            served.ignores(parsed.unknown_fields)
            return handler(served, parsed), getattr(parsed, "stream", False)

        async def respond(request: Request) -> Response:
            data = await worker.unless_stopped(_body(request))
            work, is_streamed = await worker.unless_stopped(run_in_threadpool(prepare, data))
            if isinstance(work, dict):
                return _json(work)
            job = worker.submit(work)
            # A failure before the first result still gets its own status.
            first = await _first_result(job, request)
            return _EventStream(job, first) if is_streamed else _json(first)

        return respond

    async def models(request: Request) -> Response:
        model = {"id": served.name, "object": "model", "created": 0, "owned_by": "me"}
        return _json(model if request.path_params else {"object": "list", "data": [model]})

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    routes = [Route(path, guarded(posted(*how)), methods=["POST"]) for path, how in _POSTS.items()]
    routes += [Route(path, guarded(models)) for path in ("/v1/models", "/v1/models/{name:path}")]
    cors = Middleware(
        CORSMiddleware,
        allow_origin_regex=access.origin_pattern,
        allow_methods=["*"],
        allow_headers=["*"],
    )
    return Starlette(
        routes=[*routes, Route("/health", health)],
        middleware=[cors],
        exception_handlers={HTTPException: _no_route},
    )


def _no_route(request: Request, error: Any) -> Response:
    cause = f"{request.method} {request.url.path}: {error.detail}. The API is under /v1"
    if request.url.path.removeprefix("/v1").strip("/").partition("/")[0] in _OF_LLAMA_SERVER:
        cause += ". This route is llama-server's; `pykls proxy` in front of that passes it on"
    return _refused(ApiError(error.status_code, cause))


def _json(body: Json | None, status: int = 200) -> Response:
    return Response(json.dumps(body, default=float), status, media_type="application/json")


def _refused(error: ApiError) -> Response:
    return _json(error.body, error.status)


async def _body(request: Request) -> bytes:
    limit = requests.MAX_BODY_BYTES
    too_large = ApiError(413, f"the request is over the limit of {limit >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > limit:
            raise too_large
    return bytes(data)


async def _first_result(job: Job, request: Request) -> Json | None:
    result = asyncio.ensure_future(job.next())
    gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
    try:
        await asyncio.wait((result, gone), return_when=asyncio.FIRST_COMPLETED)
    finally:
        job.is_abandoned = not result.done()
        result.cancel()
        gone.cancel()
    if job.is_abandoned:
        raise ClientDisconnect
    return result.result()


class _EventStream(StreamingResponse):
    def __init__(self, job: Job, first: Json | None) -> None:
        self._job = job
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(self._events(first), media_type=EVENT_STREAM, headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._job.is_abandoned = True

    async def _events(self, result: Json | None) -> AsyncIterator[bytes]:
        try:
            while result is not None:
                yield sse(result)
                result = await self._job.next()
        except ApiError as error:
            yield sse(error.body)
        yield DONE
