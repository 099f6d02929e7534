"""Which files pykls made. The hub's cache is shared with other programs, and does not tell."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pykls.hub.cache import model_folder, relocated

LEDGER = "made.jsonl"  # in the repository's folder of our own cache


def blob_of(entry: Path) -> Path:
    """What holds the data of a file in a snapshot. Where links do not work, the file does."""
    if not entry.is_symlink():
        return entry
    return Path(os.path.normpath(entry.parent / entry.readlink()))


def files_made(folder: Path) -> set[Path]:
    """Those that are still as we left them, and so were not fetched again by another program."""
    return {path for path, noted, found in _entries(folder) if noted == found}


def files_replaced(folder: Path) -> set[Path]:
    """Conversions that the user has written over. A copy of the cache changes only their times."""
    latest = {path: noted[:1] != found[:1] for path, noted, found in _entries(folder)}
    return {path for path, differs in latest.items() if differs and path.parent == folder}


def _entries(folder: Path) -> Iterator[tuple[Path, list[int], list[int]]]:
    """Each file, with its stamp then and now."""
    with suppress(OSError):
        for line in (folder / LEDGER).read_bytes().splitlines():
            with suppress(OSError, ValueError, TypeError):  # it is gone, or the line was cut short
                noted, *stamp = json.loads(line)
                yield (path := relocated(Path(noted), folder)), stamp, _stamp(path)


def note_made(repository: str, paths: Iterable[Path]) -> None:
    """A cache that cannot be written to must not spoil a download."""
    folder = model_folder(repository)
    with suppress(OSError):
        lines = "".join(f"\n{json.dumps([str(path), *_stamp(path)])}" for path in paths)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / LEDGER).open("a", encoding="ascii") as file:
            file.write(lines)


@contextmanager
def noting_download(repository: str, storage: Path) -> Iterator[list[Path]]:
    """Yield a list for the files that are fetched into `storage`, the repository's folder."""
    ours = files_made(model_folder(repository))
    others = {*storage.glob("blobs/*"), *storage.glob("snapshots/**/*")} - ours
    fetched: list[Path] = []
    yield fetched
    paths = {path for entry in fetched for path in (entry, blob_of(entry))}
    note_made(repository, paths - others - files_made(model_folder(repository)))


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]
