"""One thread owns the engine. Between its steps, each request's work goes on."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any, TypeVar

from pykls.engine.engine import Engine
from pykls.engine.request import Requester
from pykls.server.dialects.framing import Json
from pykls.server.errors import ApiError, as_api_error

MAX_WAITING = 64
MAX_UNREAD = 64  # events

_PAUSE_SECONDS = _TICK = 0.02  # a timer may be a tick early

_Result = TypeVar("_Result")
# It yields its results, and None to wait for the engine's next step.
Work = Generator[Json | None, None, None]


class Job:
    """Buffers its results. While too many are unread, its answers pause."""

    def __init__(
        self, work: Work, requester: Requester, encode: Callable[[Json], bytes] | None
    ) -> None:
        self.work, self.requester, self._encode = work, requester, encode
        self.is_abandoned = False
        self._unread: deque[Any] = deque()
        self._is_admitted = self._is_done = False
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()

    @property
    def is_over(self) -> bool:
        return self._is_done and not self._unread

    def put(self, result: Json | ApiError | None = None, is_last: bool = False) -> None:
        if result is not None:
            encode = self._encode
            self._unread.append(encode(result) if encode and isinstance(result, dict) else result)
        self._is_admitted, self._is_done = True, self._is_done or is_last
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._has_news.set)

    def pause_if_unread(self) -> None:
        self.requester.is_paused = len(self._unread) >= MAX_UNREAD

    async def next(self, seconds: float, or_admitted: bool = False) -> list[Any]:
        """All that is there, once there is something or the time is up."""
        timer = self._loop.call_later(seconds, self._has_news.set)
        while not (self._unread or self._is_done or (or_admitted and self._is_admitted)):
            if self._loop.time() >= timer.when() - _TICK:
                break
            self._has_news.clear()
            await self._has_news.wait()
        timer.cancel()
        results: list[Any] = []
        while self._unread and not isinstance(self._unread[0], ApiError):
            results.append(self._unread.popleft())
        if not results and self._unread and isinstance(self._unread[0], ApiError):
            raise self._unread[0]
        return results

    def close(self) -> None:
        self.is_abandoned = True


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrived: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        self._is_closing = False
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="pykls engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Job:
        if self._is_closing:
            raise _stopping()
        count = sum(not job.is_abandoned for job in list(self._unfinished))
        if count >= MAX_WAITING + self._engine.n_slots:
            raise ApiError(429, f"{MAX_WAITING} requests are waiting; try again", "server_busy")
        self._unfinished.add(job)
        self._arrived.put(job)
        return job

    async def unless_stopped(self, work: Awaitable[_Result]) -> _Result:
        """For what a request waits for before it gets here."""
        result, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self._stopped.wait())
        try:
            await asyncio.wait((result, stopped), return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            if not result.cancel() and self._is_closing:
                result.exception()  # which the stop itself may have caused
        if self._is_closing:
            raise _stopping()
        return result.result()

    def stop(self) -> None:
        """Ends all answers at once, with an error that their clients see."""
        self._is_closing = True
        self._stopped.set()
        for job in list(self._unfinished):
            job.put(_stopping())

    def close(self) -> None:
        """Returns once the model is no longer in use."""
        self.stop()
        self._arrived.put(None)
        self._thread.join()

    def _run(self) -> None:
        jobs: list[Job] = []
        while True:
            while not (jobs and self._arrived.empty()):
                if (arrived := self._arrived.get()) is None:
                    for job in jobs:
                        job.work.close()
                    return
                if self._go_on(arrived):
                    jobs.append(arrived)
                    arrived.put()
            if all(job.requester.is_paused for job in jobs):
                time.sleep(_PAUSE_SECONDS)
            try:
                self._engine.step()
            except Exception as error:  # no fault of one sequence, such as a lack of memory
                for job in jobs:
                    job.put(as_api_error(error))
                    job.is_abandoned = True
            jobs = [job for job in jobs if self._go_on(job)]

    def _go_on(self, job: Job) -> bool:
        """False once it is over."""
        try:
            if not (job.is_abandoned or self._is_closing):
                for result in job.work:
                    if result is None:
                        job.pause_if_unread()
                        return True
                    job.put(result)
                job.put(is_last=True)
        except Exception as error:
            job.put(as_api_error(error))
        job.work.close()
        self._unfinished.discard(job)
        return False


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping")
