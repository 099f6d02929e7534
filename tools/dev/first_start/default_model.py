"""Chooses the model of a first chat, makes it ready, and prints its name. It runs in .venv.

With --prefetch it only downloads, and prints its progress. That needs nothing that is compiled.
"""

import argparse
import logging
import shutil
import signal
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pykls.gguf.shards import shard_names
from pykls.hub import quants
from pykls.hub.cache import cache_folder, model_folder, storage_folder
from pykls.hub.inventory import records_in
from tools.dev.first_start.machine import available_memory

_MB = 10**6
_MAKERS = "HuggingFaceTB"
_FAILURES = (ValueError, OSError, RuntimeError, MemoryError)


@dataclass(frozen=True)
class Candidate:
    """Sizes are in MB."""

    title: str
    type_name: str
    memory: int  # for a chat with the default context
    gguf: int
    publisher: str = ""  # of a ready GGUF, which is a smaller download and needs no conversion
    weights: int = 0  # as safetensors, or 0 if converting them would take too long

    @property
    def ready(self) -> str:
        return f"{self.publisher}/{self.title}-GGUF:{self.type_name}"

    @property
    def converted(self) -> str:
        return f"{_MAKERS}/{self.title}:{self.type_name}"


# The rows of the smaller two are too short for k-quants, and four bits would cost them more.
CANDIDATES = (
    Candidate("SmolLM3-3B", "Q4_K_M", 4000, 1915, "ggml-org"),
    Candidate("SmolLM2-1.7B-Instruct", "Q4_K_M", 3000, 1056, _MAKERS, weights=3423),
    Candidate("SmolLM2-360M-Instruct", "Q8_0", 1000, 386, _MAKERS, weights=724),
    Candidate("SmolLM2-135M-Instruct", "Q8_0", 0, 145, weights=269),
)


def choose(only_fetch: bool = False) -> str:
    """The name of the largest that this machine can have. Each one passed over is explained."""
    for candidate in CANDIDATES[:-1]:
        try:
            return _obtain(candidate, only_fetch)
        except _FAILURES as error:
            if not only_fetch:
                _say(f"Taking a smaller model than {candidate.title}: {error}")
    return _obtain(CANDIDATES[-1], only_fetch)


def _obtain(candidate: Candidate, only_fetch: bool) -> str:
    memory = available_memory()
    if memory is not None and memory < candidate.memory * _MB:
        raise MemoryError(
            f"it needs about {candidate.memory:,} MB of memory, and {memory // _MB:,} are available"
        )
    sources = [candidate.ready] * bool(candidate.publisher) + [candidate.converted]
    if here := next(filter(_is_here, sources), None):
        return here
    if candidate.publisher:
        # Where there is no room for the download, there is none for a conversion.
        _check_disk(candidate.ready, candidate.gguf, 0)
        with suppress(*_FAILURES if candidate.weights else ()):
            if only_fetch:
                _download(candidate.ready, candidate.gguf, is_checkpoint=False)
            else:
                _resolve(candidate.ready)
            return candidate.ready
    # A conversion writes the whole model in F16 first, and asks for this much room.
    _check_disk(source := candidate.converted, candidate.weights, candidate.weights * 8 // 5)
    if only_fetch:
        _download(source, candidate.weights, is_checkpoint=True)
    else:
        _say(f"Making {source} from the makers' safetensors. That is done once.")
        _resolve(source)
    return source


def _is_here(source: str) -> bool:
    name, _, tag = source.partition(":")
    records = records_in(model_folder(name))
    return any(record.stem == tag and path.is_file() for record, path in records.items())


def _resolve(source: str) -> None:
    from pykls.convert.resolve import resolve  # which a prefetch cannot import yet

    resolve(source)


def _storage(source: str) -> Path:
    return storage_folder(source.partition(":")[0])


def _stored_megabytes(source: str, pattern: str) -> int:
    total = 0
    for path in _storage(source).glob(pattern):
        with suppress(OSError):  # a download was renamed meanwhile
            total += path.stat().st_size
    return total // _MB


def _check_disk(source: str, download: int, conversion: int) -> None:
    """In MB. The two caches may share a disk."""
    missing = max(download - _stored_megabytes(source, "snapshots/*/*"), 0)
    needed: Counter[int] = Counter()
    for folder, size in ((_storage(source), missing), (cache_folder(), conversion)):
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        disk = existing.stat().st_dev
        needed[disk] += size
        free = shutil.disk_usage(existing).free // _MB
        if free < needed[disk]:
            raise OSError(
                f"it needs about {needed[disk]:,} MB of disk space in {existing}, and {free:,} "
                "are free"
            )


def _download(source: str, size: int | None, is_checkpoint: bool) -> None:
    """The large files. What else a conversion needs is small, and comes with it."""
    from pykls.hub.repository import Repository

    name, _, tag = source.partition(":")
    repository = Repository.open(name)
    if models := quants.model_files(repository.files):
        wanted = shard_names(quants.choose(name, models, tag or None))
    else:
        wanted = ["model.safetensors"] if is_checkpoint else []
    with _printing_progress(source, size):
        for file in wanted:
            if file not in repository.files:
                raise ValueError(f"{name} has no {file}")
            repository.fetch(file)


@contextmanager
def _printing_progress(source: str, size: int | None) -> Iterator[None]:
    def watch() -> None:
        while not done.wait(0.5):
            fetched = _stored_megabytes(source, "blobs/*") - before
            print(f"{fetched:,} of {size:,} MB" if size else f"{fetched:,} MB", flush=True)

    before, done = _stored_megabytes(source, "blobs/*"), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefetch", metavar="MODEL", help="empty for the default")
    model = parser.parse_args().prefetch
    # Unwinding the stack removes any half-written file.
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    logging.disable(logging.WARNING)
    warnings.showwarning = lambda message, *_, **__: _say(f"Note: {message}")
    try:
        if model is None:
            print(choose())
        elif not model:
            choose(only_fetch=True)
        elif quants.as_repository(model):
            # A checkpoint waits for the converter, which refuses an unknown kind before it fetches.
            _download(model, None, is_checkpoint=False)
    except _FAILURES as error:
        sys.exit(f"No model could be made ready: {error}")
    except ImportError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
