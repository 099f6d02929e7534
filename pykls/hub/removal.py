"""Removes an item from the caches, and no file that is not plainly part of it."""

import dataclasses
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from huggingface_hub import DeleteCacheStrategy

from pykls.hub.inventory import CacheItem, records_in, repository_items, storage_of
from pykls.hub.ledger import LEDGER, blob_of, files_made


def remove_item(item: CacheItem) -> int:
    """Returns its bytes, less those that another revision in the hub's cache still needs."""
    if item.is_foreign:
        raise ValueError(f"{item.name} is another program's")
    if item.folder is None:
        _remove_work(item)
        return item.size_bytes
    folder, made, size = item.folder, files_made(item.folder), 0
    for path in item.paths:
        blob, held, storage = blob_of(path), path.stat().st_size, storage_of(path, folder)
        path.unlink()
        may_go = item.kind == "shared" or blob in made
        if blob == path or (storage and may_go and _remove_blob(blob, storage)):
            size += held
        if storage:
            _prune(path.parent, storage)
    for record, path in records_in(folder).items():
        if path in item.paths:
            record.unlink()
    if not repository_items(folder):
        for record, path in records_in(folder).items():
            if not os.path.lexists(path):
                record.unlink()
        (folder / LEDGER).unlink(missing_ok=True)
        with suppress(OSError):  # it holds something of the user's
            folder.rmdir()
    return size


def _remove_work(item: CacheItem) -> None:
    """Under the run's own lock, so that none takes the work up meanwhile."""
    (folder,) = item.paths
    try:
        with FileLock(folder / "lock", blocking=False):
            for path in folder.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path.name != "lock":
                    path.unlink()
    except Timeout:
        raise ValueError(f"{item.name} is in use") from None
    (folder / "lock").unlink(missing_ok=True)
    folder.rmdir()


def _remove_blob(blob: Path, storage: Path) -> bool:
    """Unless the link led out of the cache, or another one still leads here."""
    if blob.parent != storage / "blobs" or blob in map(blob_of, storage.glob("snapshots/**/*")):
        return False
    # Newer clients share blobs among repositories, and only they know when one is free.
    given: dict[str, Any] = {"blobs": frozenset([blob]), "cache_dir": storage.parent}
    given |= dict.fromkeys(("refs", "repos", "snapshots"), frozenset())
    known = {field.name for field in dataclasses.fields(DeleteCacheStrategy)}
    DeleteCacheStrategy(0, **{name: given[name] for name in given.keys() & known}).execute()
    if os.path.lexists(blob):  # the client only logs a failure
        raise OSError(f"cannot remove {blob}")
    return True


def _prune(folder: Path, storage: Path) -> None:
    """Of empty folders. The client takes a ref without its snapshot for damage, so that stays."""
    refs = {each.read_bytes().strip() for each in storage.glob("refs/**/*") if each.is_file()}
    with suppress(OSError):
        while folder != storage / "snapshots" and os.fsencode(folder.name) not in refs:
            folder.rmdir()
            folder = folder.parent
        if {each.name for each in storage.rglob("*")} <= {"blobs", "snapshots", "refs"}:
            shutil.rmtree(storage)
