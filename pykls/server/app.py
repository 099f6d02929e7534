"""The HTTP application. A local model or another server stands behind it."""

import asyncio
import ipaddress
import json
import logging
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aiohttp import web

from pykls.server.dialects.framing import Json
from pykls.server.dialects.routes import dialect_of
from pykls.server.errors import ApiError

MAX_HEADER_BYTES = 65_536
HEADERS = web.RequestKey[dict[str, str]]("headers")  # for its response, whatever that is

_SHUTDOWN_SECONDS = 1.0
_BACKLOG = 2048
# No public DNS has these, so no web page can point one at this machine.
_PRIVATE_DOMAINS = ("localhost", "local", "internal")


class Responder(Protocol):
    log: Callable[[str], None]

    def running(self, stop: asyncio.Event) -> AbstractAsyncContextManager[None]:
        """Outlasts all requests, which have a second to end once `stop` is set."""

    async def respond(self, request: web.Request) -> web.StreamResponse: ...


def bind(host: str, port: int) -> socket.socket:
    """Before anything slow, so that a port in use is told at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(
            f"cannot listen on {host} port {port}: {cause}; try --host or --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.json_response(text=json.dumps(body, default=float), status=status)


def cut_off(request: web.Request) -> None:
    """Closes the connection before the body's end, so that it cannot pass for whole."""
    if request.transport:
        request.transport.abort() if request.protocol.writing_paused else request.transport.close()


def _check_host(request: web.Request, allowed: Collection[str]) -> None:
    """Against DNS rebinding, by which a page passes a name of its own off as this machine's."""
    name = request.headers.get("Host", "localhost").lower()
    name = (
        name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0].rstrip(".")
    )
    known = {"*", name} & {socket.gethostname().lower(), *map(str.lower, allowed)}
    if not known and name.rpartition(".")[2] not in _PRIVATE_DOMAINS:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            raise ApiError(
                403, f"the host {name} needs a server started with --allow-host"
            ) from None


def _handler(
    responder: Responder, hosts: Collection[str]
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            _check_host(request, hosts)
            return await responder.respond(request)
        except ApiError as error:
            failure = error
        except ConnectionError:  # the client has left
            return web.Response(status=499)
        except Exception as error:
            # Its message may quote the request.
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} in {place.name}, line {place.lineno}"
            failure = ApiError(500, f"pykls failed: {cause}")
        if failure.status >= 500:
            responder.log(f"{request.path:.200}: {failure}")
        if request.writer.output_size:
            cut_off(request)
        return json_response(dialect_of(request.path).failure(failure), failure.status)

    return handle


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(HEADERS, {}))


async def serve_on(
    listener: socket.socket, responder: Responder, stop: asyncio.Event, hosts: Collection[str] = ()
) -> None:
    """On loopback, `hosts` are the names that it answers to, beside this machine's."""
    hosts = hosts if is_loopback(listener.getsockname()[0]) else "*"
    app = web.Application()
    app.router.add_route("*", "/{path:(?s:.*)}", _handler(responder, hosts))
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        # aiohttp's log quotes a malformed header, which may hold a key.
        logger=logging.Logger("pykls.server", logging.CRITICAL + 1),
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        shutdown_timeout=_SHUTDOWN_SECONDS,
    )
    await runner.setup()
    async with responder.running(stop):
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            await stop.wait()
        finally:
            stop.set()
            await runner.cleanup()


def run(listener: socket.socket, responder: Responder, hosts: Collection[str]) -> None:
    """Until the process is told to stop."""

    async def serve() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            if sys.platform == "win32":
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
            else:
                loop.add_signal_handler(number, stop.set)
        await serve_on(listener, responder, stop, hosts)

    asyncio.run(serve())
