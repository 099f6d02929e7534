"""Runs the set-up's commands side by side, with one line of progress for all of them."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

_LOG_TAIL_LINES = 30
_LOG_INTERVAL_SECONDS = 20


class SetUpError(Exception):
    def __init__(self, message: str, log: list[str] | None = None) -> None:
        super().__init__(message)
        self.log = log or []

    def report(self) -> str:
        """A parallel build goes on after its error, which may then lie far above the end."""
        failed = (at for at, line in enumerate(self.log) if line.strip().startswith("FAILED: "))
        errors = [line for line in self.log[next(failed, len(self.log)) :] if "error" in line]
        tail = self.log[-_LOG_TAIL_LINES:]
        earlier = [line for line in errors[:5] if line not in tail]
        return "\n".join([*earlier, *tail, str(self)])


class Jobs:
    """If one fails, or the user interrupts, the others are stopped with all that they started."""

    def __init__(self, **variables: str) -> None:
        self._variables = variables
        self._lock = threading.RLock()
        self._processes: set[subprocess.Popen[str]] = set()
        self._states: dict[str, str] = {}
        self._start = time.monotonic()
        self._shown = ""
        self.stopped = threading.Event()
        if sys.platform == "win32":  # where a job object stands for the process groups
            self._group = ctypes.windll.kernel32.CreateJobObjectW(None, None)

    def together(self, *tasks: Callable[[], object]) -> None:
        """A task may call this too."""
        is_outermost = threading.current_thread() is threading.main_thread()
        interval = 0.5 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
        with ThreadPoolExecutor(max(len(tasks), 1)) as pool:
            try:
                pending = {pool.submit(task) for task in tasks}
                while pending:
                    done, pending = wait(pending, interval, FIRST_EXCEPTION)
                    for each in done:
                        each.result()
                    if pending and is_outermost:
                        self._draw()
            except BaseException as error:
                self._stop(error)
                raise self._cause from None
            finally:
                self._erase()

    def run(
        self,
        what: str,
        *command: str | Path,
        on_line: Callable[[str], None] = lambda line: None,
        variables: dict[str, str] | None = None,
    ) -> None:
        """`what` completes "Could not …"."""
        with self._lock:
            if self.stopped.is_set():
                raise SetUpError("Stopped.")
            process = subprocess.Popen(
                command,
                env={**os.environ, **self._variables, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,  # so that one signal reaches pip, CMake and Ninja
            )
            self._processes.add(process)
            if sys.platform == "win32":
                ctypes.windll.kernel32.AssignProcessToJobObject(self._group, process._handle)
        log = []
        with process:
            for line in process.stdout or ():
                log.append(line.rstrip())
                on_line(log[-1])
        with self._lock:
            self._processes.remove(process)
        if process.returncode:
            raise SetUpError(f"Could not {what}; the cause is above.", log)

    def show(self, subject: str, state: str) -> None:
        with self._lock:
            self._states[subject] = state

    def finish(self, subject: str) -> None:
        with self._lock:
            self._states.pop(subject, None)

    def say(self, message: str) -> None:
        with self._lock:
            self._erase()
            print(message, file=sys.stderr, flush=True)

    def _stop(self, cause: BaseException) -> None:
        with self._lock:
            if self.stopped.is_set():  # the jobs that we end fail too, but are not the cause
                return
            self._cause = cause
            self.stopped.set()
            if sys.platform == "win32":
                ctypes.windll.kernel32.TerminateJobObject(self._group, 1)
            else:
                for process in self._processes:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGTERM)

    def _draw(self) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        with self._lock:
            states = " | ".join(f"{subject}: {state}" for subject, state in self._states.items())
            line = f"{minutes}:{seconds:02} {states}"
            if not sys.stderr.isatty():
                print(line, file=sys.stderr, flush=True)
                return
            line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{len(self._shown)}}", end="", file=sys.stderr, flush=True)
            self._shown = line

    def _erase(self) -> None:
        with self._lock:
            if self._shown:
                print(f"\r{'':{len(self._shown)}}\r", end="", file=sys.stderr, flush=True)
                self._shown = ""
