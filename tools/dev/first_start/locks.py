"""Keeps two set-ups out of one folder."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.dev.first_start.jobs import Jobs, SetUpError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


@contextmanager
def locked(path: Path, jobs: Jobs) -> Iterator[None]:
    """The system frees it when its holder dies. Where there are no such locks, we go without."""
    with path.open("ab") as file:
        if not _take(file.fileno()):
            jobs.say(f"Waiting for another set-up that works in {path.parent}")
            while not _take(file.fileno()):
                if jobs.stopped.wait(0.2):
                    raise SetUpError("Stopped.")
        yield


def _take(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
