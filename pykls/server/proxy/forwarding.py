"""Passes a request and its answer on as they are."""

import asyncio
from contextlib import closing, suppress
from typing import Any

import aiohttp
from aiohttp import web

from pykls.server.app import cut_off
from pykls.server.dialects.framing import MAX_FRAME_BYTES
from pykls.server.proxy.upstream import FAILURES, Upstream, end_to_end

_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def forward(request: web.Request, upstream: Upstream, data: Any) -> web.StreamResponse:
    headers = upstream.headers_for(request.headers)
    if isinstance(data, bytes):
        headers.popall("Content-Length", None)
    if request.headers.get("Upgrade", "").lower() == "websocket":
        return await _tunnel(request, upstream)
    return await relay(request, await upstream.send(request.method, target(request), headers, data))


def target(request: web.Request) -> str:
    """Its path and query as they came, and never a host that the request line names."""
    raw = request.raw_path
    return raw if raw.startswith("/") else request.rel_url.raw_path_qs


async def relay(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    with closing(answer):
        headers = end_to_end(answer.headers)
        response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
        try:
            await response.prepare(request)
            while data := await answer.content.readany():
                await response.write(data)
        except FAILURES:
            cut_off(request)
        return response


async def _tunnel(request: web.Request, upstream: Upstream) -> web.StreamResponse:
    headers = upstream.headers_for(request.headers)
    for name in ("Key", "Version", "Extensions"):
        headers.popall(f"Sec-WebSocket-{name}", None)
    offered = ",".join(headers.popall("Sec-WebSocket-Protocol", [])).replace(",", " ").split()
    server = await upstream.web_socket(target(request), headers, offered)
    if isinstance(server, aiohttp.ClientResponse):
        return await relay(request, server)
    async with server:
        protocols = [server.protocol] if server.protocol else []
        client = web.WebSocketResponse(protocols=protocols, max_msg_size=MAX_FRAME_BYTES)
        await client.prepare(request)
        await asyncio.gather(_carry(client, server), _carry(server, client))
        return client


async def _carry(source: _WebSocket, sink: _WebSocket) -> None:
    with suppress(*FAILURES):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    codes = aiohttp.WSCloseCode
    code = source.close_code or codes.OK
    # The code for a broken connection may not be sent.
    await sink.close(code=codes.INTERNAL_ERROR if code == codes.ABNORMAL_CLOSURE else code)
