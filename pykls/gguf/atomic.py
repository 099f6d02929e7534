"""Outputs that appear whole or not at all."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(path: Path) -> None:
    """Refuse a place that cannot take a file, before any long work."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name the file to write")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; name the file to write")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")


def check_not_in_use(paths: Iterable[Path]) -> None:
    """Before the work. Windows lets no file be replaced or renamed while it is open."""
    for path in filter(Path.exists, paths):
        try:
            path.rename(path)
        except PermissionError:
            raise OSError(
                f"{path} is in use; close the program that has it, or name another"
            ) from None


def check_free_space(path: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < needed_bytes:
        raise OSError(
            f"writing {path} needs about {needed_bytes / 1e6:,.0f} MB of disk space, "
            f"and {free_bytes / 1e6:,.0f} MB are free"
        )


@contextmanager
def naming_full_disk(path: Path | str) -> Iterator[None]:
    """A failed write names no file, or only a scratch file that the user never chose."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"cannot write to {path}: {os.strerror(error.errno)}") from None


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` on success.

    It lies in a folder of its own that is always removed, so scratch files can go beside it.
    """
    with atomic_outputs([path]) as (pending,):
        yield pending


@contextmanager
def atomic_outputs(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """The same for a set of files in one folder. None moves until all are safely on disk."""
    for path in paths:
        check_output(path)
    with (
        naming_full_disk(paths[0]),
        tempfile.TemporaryDirectory(prefix=".pykls-", dir=paths[0].parent) as folder,
    ):
        pending = [Path(folder, f"pending-{number}") for number in range(len(paths))]
        yield pending
        for written in pending:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        # The first shard, by which a set is opened, comes last.
        moves = list(zip(pending, paths, strict=True))[::-1]
        try:
            for written, path in moves:
                written.replace(path)
        except PermissionError:
            prefix = f"new-{secrets.token_hex(2)}-"
            for written, path in moves:
                if written.exists():
                    kept = written.replace(path.with_name(prefix + path.name))
            raise OSError(f"{path} is in use or protected, so the result is {kept}") from None
