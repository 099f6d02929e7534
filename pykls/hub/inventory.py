"""What pykls has downloaded, converted or left unfinished, and what other programs have."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import unquote

from filelock import FileLock, Timeout

from pykls.gguf.shards import shard_names
from pykls.hub.cache import cache_folder, relocated, storage_folder
from pykls.hub.ledger import blob_of, files_made, files_replaced
from pykls.hub.quants import tag_of
from pykls.hub.stores import Store, hub_cache_models, stored_models

CHECKPOINT = "safetensors"
_INPUTS = "inputs"
# Scratch folders have no lock, and a calibration may read one for hours without a write.
_SCRATCH_SECONDS = 24 * 3600

Kind = Literal["converted", "downloaded", "shared", "unfinished", "in use"]


@dataclass(frozen=True)
class CacheItem:
    """A "shared" one lies in the hub's cache, and we have used it but did not note fetching it."""

    name: str  # org/repo:TAG, quantize:KEY or scratch:KEY
    kind: Kind | Store
    paths: tuple[Path, ...]
    size_bytes: int
    modified: float
    folder: Path | None = None  # of our notes about its repository
    aliases: tuple[str, ...] = ()  # other tags that have resolved to it

    @property
    def is_foreign(self) -> bool:
        """It is another program's, and only that program may remove it."""
        return self.kind in get_args(Store)

    def is_named(self, name: str) -> bool:
        """Without a tag, a name stands for all that begins with it."""
        group = self.name.partition(":")[0]
        names = (group, self.name, *(f"{group}:{tag}" for tag in self.aliases))
        return name.lower() in map(str.lower, names)


def cache_items() -> list[CacheItem]:
    folders = _folders(cache_folder() / "models", "*--*")
    used = _files_in_use()
    models = (
        replace(item, kind="in use") if used & {each.resolve() for each in item.paths} else item
        for folder in folders
        for item in repository_items(folder)
    )
    return [*models, *_leftovers()]


def foreign_items(own: list[CacheItem]) -> list[CacheItem]:
    """Other programs' models, less those that are among our `own`."""
    ours = {path for item in own for path in item.paths}
    items: dict[tuple[Store, str], CacheItem] = {}
    for model in (*stored_models(), *hub_cache_models()):
        if model.path not in ours:
            paths = tuple(map(model.path.with_name, shard_names(model.path.name)))
            item = CacheItem(model.name, model.store, paths, *_usage(paths))
            items.setdefault((model.store, model.name), item)
    return [item for _, item in sorted(items.items()) if item.size_bytes]


def note_inputs(work: Path, inputs: Iterable[Path]) -> None:
    """They are in use for as long as the run holds the lock of its `work`."""
    (work / _INPUTS).write_bytes(b"\0".join(os.fsencode(each.resolve()) for each in inputs))


def _files_in_use() -> set[Path]:
    notes = cache_folder().glob(f"quantize/*/{_INPUTS}")
    running = (each.read_bytes() for each in notes if _is_locked(each.with_name("lock")))
    return {Path(os.fsdecode(name)) for each in running for name in each.split(b"\0")}


def records_in(folder: Path) -> dict[Path, Path]:
    """Each note of what a tag resolved to, and the file that it names."""
    return {
        each: relocated(Path(os.fsdecode(each.read_bytes())), folder)
        for each in folder.glob("*.path")
    }


def storage_of(entry: Path, folder: Path) -> Path | None:
    """The repository's folder in the hub's cache, if this file lies in a snapshot there."""
    storage = storage_folder(folder.name)
    is_inside = entry.is_relative_to(storage / "snapshots") and ".." not in entry.parts
    return storage if is_inside else None


def repository_items(folder: Path) -> list[CacheItem]:
    repository, records, made = (
        folder.name.replace("--", "/", 1),
        records_in(folder),
        files_made(folder),
    )
    known = made | {
        each.parent / name for each in records.values() for name in shard_names(each.name)
    }
    groups: dict[tuple[str, Kind], list[Path]] = defaultdict(list)
    for path in sorted(filter(os.path.isfile, known - files_replaced(folder))):
        if path.parent == folder and not path.is_symlink():
            groups[path.name, "converted"].append(path)
        elif storage := storage_of(path, folder):
            inner = "/".join(path.relative_to(storage).parts[2:])
            name = shard_names(inner)[0] if inner.lower().endswith(".gguf") else CHECKPOINT
            groups[name, "downloaded" if path in made else "shared"].append(path)
    if all(name == CHECKPOINT or kind == "converted" for name, kind in groups):
        for path in _weights_in_hub_cache(repository):
            if path not in made:
                groups[CHECKPOINT, "shared"].append(path)

    tags = {name: tag_of(name) or name for name, _ in groups}
    counts = Counter(tags.values())
    items = []
    for (name, kind), paths in sorted(groups.items(), key=lambda group: group[0][::-1]):
        tag = tags[name] if counts[tags[name]] == 1 else name
        aliases = [unquote(record.stem) for record, path in records.items() if path in paths]
        usage = _usage({blob_of(path) for path in paths})
        items.append(CacheItem(f"{repository}:{tag}", kind, (*paths,), *usage, folder, (*aliases,)))
    return items


def _weights_in_hub_cache(repository: str) -> list[Path]:
    return sorted(
        filter(Path.is_file, storage_folder(repository).glob("snapshots/*/*.safetensors"))
    )


def _leftovers() -> Iterator[CacheItem]:
    cache = cache_folder()
    for folder in _folders(cache / "quantize", "*"):
        if re.fullmatch("[0-9a-f]{16}", folder.name):
            usage = _usage(each for each in folder.rglob("*") if each.name != "lock")
            kind: Kind = "in use" if _is_locked(folder / "lock") else "unfinished"
            yield CacheItem(f"quantize:{folder.name}", kind, (folder,), *_or_own(usage, folder))
    for folder in (*_folders(cache, ".pykls-*"), *_folders(cache, "models/*/.pykls-*")):
        size, modified = _or_own(_usage(folder.rglob("*")), folder)
        kind = "in use" if time.time() - modified < _SCRATCH_SECONDS else "unfinished"
        name = folder.name.replace(".pykls-", "scratch:", 1)
        yield CacheItem(name, kind, (folder,), size, modified)


def _folders(parent: Path, pattern: str) -> list[Path]:
    return sorted(each for each in parent.glob(pattern) if each.is_dir() and not each.is_symlink())


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def _usage(paths: Iterable[Path]) -> tuple[int, float]:
    """The files' size, and when the last of them changed."""
    size, modified = 0, 0.0
    for path in paths:
        with suppress(OSError):  # a run may remove one meanwhile
            if path.is_file():
                status = path.stat()
                size, modified = size + status.st_size, max(modified, status.st_mtime)
    return size, modified


def _or_own(usage: tuple[int, float], folder: Path) -> tuple[int, float]:
    """An empty folder has only its own date."""
    return usage[0], usage[1] or folder.stat().st_mtime
