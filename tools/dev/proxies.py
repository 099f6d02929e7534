"""Runs `pykls proxy`, and stand-ins for the servers behind it, on loopback ports."""

import asyncio
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from pykls.server.app import bind, url_of

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class RunningProxy:
    url: str
    log: list[str]


@contextmanager
def proxy_process(url: str) -> Iterator[RunningProxy]:
    command = [sys.executable, "-m", "pykls", "proxy", url, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        first = process.stderr.readline()
        if not first.startswith("Guarding"):
            raise RuntimeError(f"the proxy did not start: {first}")
        running = RunningProxy(first.split()[-1], [])
        reader = threading.Thread(target=running.log.extend, args=[process.stderr])
        reader.start()
        try:
            yield running
        finally:
            process.terminate()
            reader.join()


@contextmanager
def in_thread(serve: Callable[[asyncio.Event], Awaitable[None]]) -> Iterator[None]:
    """`serve` runs in a loop of its own, until its event is set."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    thread = threading.Thread(target=lambda: loop.run_until_complete(serve(stop)))
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


@contextmanager
def stand_in(handler: Handler) -> Iterator[str]:
    """Gives the URL at which `handler` answers every route."""

    async def serve(stop: asyncio.Event) -> None:
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=2048).start()
        await stop.wait()
        await runner.cleanup()

    with bind("127.0.0.1", 0) as listener, in_thread(serve):
        yield url_of(listener)
