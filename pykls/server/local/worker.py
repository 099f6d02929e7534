"""One thread owns the engine. Between its steps, each request's work goes on."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Generator
from contextlib import suppress
from typing import TypeVar

from pykls.engine.engine import Engine
from pykls.server.dialects.framing import Json
from pykls.server.errors import ApiError, as_api_error

MAX_WAITING = 64

_Result = TypeVar("_Result")
# It yields its results, and None to wait for the engine's next step.
Work = Generator[Json | None, None, None]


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
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrived: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        self._is_closing = False
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="pykls engine", daemon=True)
        self._thread.start()

    def submit(self, work: Work) -> Job:
        if self._is_closing:
            raise _stopping()
        count = sum(not job.is_abandoned for job in list(self._unfinished))
        if count >= MAX_WAITING + self._engine.n_slots:
            raise ApiError(429, f"{MAX_WAITING} requests are waiting; try again", "server_busy")
        job = Job(work)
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
                jobs.append(arrived)
            jobs = [job for job in jobs if self._go_on(job)]
            try:
                self._engine.step()
            except Exception as error:  # no fault of one sequence, such as a lack of memory
                for job in jobs:
                    job.put(as_api_error(error))
                    job.is_abandoned = True

    def _go_on(self, job: Job) -> bool:
        """False once it is over."""
        try:
            if not (job.is_abandoned or self._is_closing):
                for result in job.work:
                    if result is None:
                        return True
                    job.put(result)
                job.put(None)
        except Exception as error:
            job.put(as_api_error(error))
        job.work.close()
        self._unfinished.discard(job)
        return False


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping")
