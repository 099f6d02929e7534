"""One thread owns the model, and answers requests in the order of their arrival."""

import asyncio
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

from pykls.chat.model import Abandoned, ChatModel
from pykls.server.errors import ApiError, as_api_error

MAX_WAITING = 64

Json = dict[str, Any]
Work = Callable[[], Generator[Json, None, None]]


class Job:
    """Buffers its results, so that a client who reads slowly keeps nobody waiting."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.is_abandoned = False
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Json | ApiError | None] = asyncio.Queue()

    def put(self, result: Json | ApiError | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    async def next(self) -> Json | None:
        result = await self._results.get()
        if isinstance(result, ApiError):
            raise result
        return result


class Worker:
    def __init__(self, llm: ChatModel) -> None:
        self._llm = llm
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="pykls model", daemon=True)
        self._thread.start()

    def submit(self, work: Work) -> Job:
        if sum(not job.is_abandoned for job in list(self._unfinished)) > MAX_WAITING:
            raise ApiError(429, f"{MAX_WAITING} requests are waiting; try again", "server_busy")
        job = Job(work)
        self._unfinished.add(job)
        self._jobs.put(job)
        return job

    def stop(self) -> None:
        """Ends all answers, with an error that their clients see."""
        self._is_closing = True

    def close(self) -> None:
        """Returns once the model is no longer in use."""
        self.stop()
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            self._serve(job)
            self._unfinished.discard(job)

    def _serve(self, job: Job) -> None:
        self._llm.is_abandoned = lambda: job.is_abandoned or self._is_closing
        try:
            if self._llm.is_abandoned():
                raise Abandoned
            with closing(job.work()) as results:
                for result in results:
                    job.put(result)
        except Abandoned:
            job.put(ApiError(503, "the server is stopping"))
        except Exception as error:
            job.put(as_api_error(error))
        else:
            job.put(None)
