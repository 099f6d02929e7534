"""Gives the client one response, as a stream or whole."""

import json
from contextlib import suppress

import aiohttp
from aiohttp import web

from pykls.server.app import cut_off
from pykls.server.dialects.dialect import MISSHAPEN, Dialect, PartKind
from pykls.server.dialects.framing import Json, event_in
from pykls.server.errors import ApiError
from pykls.server.proxy.answer import Outgoing
from pykls.server.proxy.upstream import end_to_end


class ServerFailure(Exception):
    """The server's own error, in the middle of a stream."""

    def __init__(self, frame: bytes, body: Json) -> None:
        self.frame, self.body = frame, body
        code = body["error"].get("code") if isinstance(body["error"], dict) else None
        self.status = code if isinstance(code, int) and 400 <= code < 600 else 500


class Delivery:
    def __init__(
        self, request: web.Request, dialect: Dialect, first: aiohttp.ClientResponse
    ) -> None:
        self._request, self._dialect = request, dialect
        self._headers = end_to_end(first.headers)
        self._headers.popall("Content-Length", None)
        self._stream = web.StreamResponse(headers=self._headers) if dialect.is_streamed else None
        self._folds = not dialect.is_streamed or dialect.repeats_text_at_end
        self._unwritten: list[bytes] = []

    async def begin(self) -> None:
        if self._stream is not None:
            await self._stream.prepare(self._request)

    def add(self, outgoing: list[Outgoing]) -> None:
        for each in outgoing:
            if isinstance(each, bytes):
                self._add_frame(each)
            elif each.kind is not PartKind.CALL_END:
                for event in self._dialect.events_of(each):
                    self._add_frame(self._dialect.frame(event))

    def _add_frame(self, frame: bytes) -> None:
        if self._folds and (event := event_in(frame)):
            with suppress(*MISSHAPEN):
                self._dialect.fold(event)
        if self._stream is not None:
            self._unwritten.append(frame)

    async def flush(self) -> None:
        if self._stream is not None and self._unwritten:
            data, self._unwritten = b"".join(self._unwritten), []
            await self._stream.write(data)

    async def finish(self, report: Json) -> web.StreamResponse:
        if self._stream is None:
            return self._json(self._dialect.whole() | {"pykls": report}, 200)
        await self.flush()
        return self._stream

    async def fail(self, error: ApiError | ServerFailure) -> web.StreamResponse:
        if isinstance(error, ServerFailure):
            body, frame = error.body, error.frame
        else:
            frame = self._dialect.frame(body := self._dialect.failure(error))
        if self._stream is None:
            return self._json(body, error.status)
        self._unwritten.append(frame)
        await self.flush()
        cut_off(self._request)
        return self._stream

    def _json(self, body: Json, status: int) -> web.Response:
        self._headers["Content-Type"] = "application/json; charset=utf-8"
        # Python's escape for half a surrogate pair is also JSON's.
        data = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        return web.Response(body=data, status=status, headers=self._headers)
