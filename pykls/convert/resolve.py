"""From what a user calls a model to a GGUF on disk."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from pykls.gguf.atomic import atomic_output
from pykls.gguf.shards import SOURCE_KEY, ModelFile, open_model
from pykls.hub.cache import model_folder, relocated
from pykls.hub.quants import as_repository, is_model


def resolve(model: str | os.PathLike[str]) -> Path:
    """The path of a whole local GGUF, fetched and converted first if need be.

    `model` is a path, any shard of a split file, or a hub repository as `org/repo[:QUANT]`.
    A repository that was resolved once is found again without the network.

    Raises:
        ValueError: There is no such model, or it is damaged or cannot be converted.
        OSError: The network or the disk failed.
    """
    return open_named(model).path


def open_named(model: str | os.PathLike[str]) -> ModelFile:
    """As `resolve`, with the headers that it had to read."""
    remote = as_repository(model)
    if remote is None:
        return open_model(Path(model).expanduser())
    name, tag = remote["name"], remote["tag"]
    folder = model_folder(name)
    record = folder / f"{quote((tag or 'default').upper(), safe='')}.path"
    known = _recall(record)
    # An earlier release may have noted a downloaded draft as the model.
    if known is not None and (known.path.parent == folder or is_model(known.path.name)):
        return known

    # Importing the hub's client takes longer than opening a model that is here already.
    from pykls.convert.fetching import fetch_model

    found, is_online = fetch_model(name, tag, folder)
    # What happened to be cached is no answer to what the repository's default is.
    if tag or is_online:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_output(record) as pending:
            pending.write_bytes(os.fsencode(found.path.absolute()))
    return found


def repository_name(source: str) -> str | None:
    remote = as_repository(source)
    return remote["name"] if remote else None


def repository_of(model: ModelFile) -> str | None:
    """If pykls converted it from one."""
    source = model.metadata.get(SOURCE_KEY)
    return source if isinstance(source, str) and repository_name(source) == source else None


def original_of(model: ModelFile) -> str | None:
    """The name of the unquantized model."""
    return (source := repository_of(model)) and f"{source}:F16"


def _recall(record: Path) -> ModelFile | None:
    with suppress(OSError, ValueError):
        noted = Path(os.fsdecode(record.read_bytes()))
        here = relocated(noted, record.parent)
        # A cache that is no longer the chosen one still spares a download.
        return open_model(here if here.exists() else noted)
    return None
