"""Rows of numbers on disk, so that a reference runs once and is then unloaded."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from numpy.typing import NDArray

from pykls.backend.rounding import as_type
from pykls.gguf.atomic import check_free_space
from pykls.hub.cache import cache_folder

_STORED = np.dtype(np.float16)


class Recording:
    """Written once, and then read from the start any number of times."""

    def __init__(self, file: IO[bytes], columns: int) -> None:
        self._file = file
        self._columns = columns

    def append(self, rows: NDArray[np.float32]) -> None:
        """Each row is stored less its largest value, so the likely tokens keep the most digits."""
        below = rows - rows.max(axis=1, keepdims=True)
        self._file.write(as_type(np.maximum(below, np.finfo(_STORED).min, out=below), _STORED).data)

    def rewind(self) -> None:
        self._file.seek(0)

    def read(self, count: int) -> NDArray[np.float32]:
        data = self._file.read(count * self._columns * _STORED.itemsize)
        return as_type(np.frombuffer(data, _STORED).reshape(count, self._columns), np.float32)


@contextmanager
def new_recording(rows: int, columns: int) -> Iterator[Recording]:
    # The system's temporary folder may lie in memory. The file has no name, so a kill frees it.
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    size = rows * columns * _STORED.itemsize
    check_free_space(folder / "the reference's logits", size)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # so that the next check sees this space as taken
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, size)
        yield Recording(file, columns)
