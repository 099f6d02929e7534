"""Listens, until the process is told to stop."""

import socket
from contextlib import closing

import uvicorn

from pykls.server.local.access import Access
from pykls.server.local.app import create_app
from pykls.server.local.served import Served
from pykls.server.local.worker import Worker


class Server(uvicorn.Server):
    def __init__(self, served: Served, access: Access) -> None:
        self._worker, self._grammars = Worker(served.llm.engine), served.llm.vocab.grammars
        app = create_app(served, self._worker, access)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=2)
        )

    def serve_on(self, listener: socket.socket) -> None:
        with closing(self._worker):
            self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        self._grammars.close()
        await super().shutdown(sockets)
