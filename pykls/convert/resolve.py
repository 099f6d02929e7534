"""From what a user calls a model to a GGUF on disk."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from pykls.gguf.atomic import atomic_output
from pykls.gguf.shards import SOURCE_KEY, ModelFile, open_model
from pykls.hub import ollama
from pykls.hub.cache import entries_in, model_folder, relocated
from pykls.hub.quants import as_repository, is_model, model_files
from pykls.hub.stores import find_stored, models_named


def resolve(model: str | os.PathLike[str]) -> Path:
    """The path of a whole local GGUF, fetched and converted first if need be.

    `model` is a path, any shard of a split file, a folder with one GGUF, a name in ollama, or a
    hub repository as `org/repo[:QUANT]` or as an address. What ollama, LM Studio or llama.cpp has
    is used where it lies. A repository that was resolved once is found again without the network.

    Raises:
        ValueError: There is no such model, or it is damaged or cannot be converted.
        OSError: The network or the disk failed.
    """
    return open_named(model).path


def open_named(model: str | os.PathLike[str]) -> ModelFile:
    """As `resolve`, with the headers that it had to read."""
    remote = as_repository(model)
    if remote is None:
        return _open_local(model)
    # To ollama and llama.cpp, "latest" means a repository's default.
    name, tag = remote["name"], None if remote["tag"] == "latest" else remote["tag"]
    folder = model_folder(name)
    record = folder / f"{quote((tag or 'default').upper(), safe='')}.path"
    known = _recall(record)
    # An earlier release may have noted a downloaded draft as the model.
    if known is not None and (known.path.parent == folder or is_model(known.path.name)):
        return known
    if stored := find_stored(name, tag):
        try:
            return stored.open()
        except (ValueError, OSError) as error:
            warnings.warn(f"{stored.store}'s copy is unusable: {error}", stacklevel=2)

    # Importing the hub's client takes longer than opening a model that is here already.
    from pykls.convert.fetching import fetch_model

    found, is_online = fetch_model(name, tag, folder)
    # What happened to be cached is no answer to what the repository's default is.
    if tag or is_online:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_output(record) as pending:
            pending.write_bytes(os.fsencode(found.path.absolute()))
    return found


def _open_local(model: str | os.PathLike[str]) -> ModelFile:
    path = Path(model).expanduser()
    if os.path.isdir(path) and (names := model_files(entries_in(path, "*"))):  # noqa: PTH112
        if len(names) > 1:
            raise ValueError(f"{path} holds several models; name one of {', '.join(names)}")
        return open_model(path / names[0])
    if not isinstance(model, str) or os.path.isfile(path):  # noqa: PTH113
        return open_model(path)
    name, tag = ollama.split_name(model.replace("@", ":"))  # as LM Studio spells a tag
    if stored := find_stored(name, tag):
        return stored.open()
    if (
        re.fullmatch(r"\w[\w.-]*", name)
        and not name.lower().endswith(".gguf")
        and not path.exists()
    ):
        raise ValueError(f"Model path does not exist: {model}, and {_not_in_ollama(name)}")
    if re.match(r"https?://|(hf|huggingface)\.co/", model):
        raise ValueError(
            f"{model} is not the address of a model on the main branch of a Hugging Face "
            "repository; download the file, and give its path"
        )
    return open_model(path)


def _not_in_ollama(name: str) -> str:
    if others := models_named(name):
        return f"{others[0].store} has only {', '.join(each.name for each in others)}"
    for folder in ollama.folders():
        try:
            next(folder.iterdir(), None)
        except PermissionError:
            return f"you lack the permission to read ollama's store, {folder}"
        except OSError:
            continue
    return "ollama has no GGUF of that name; `pykls models` lists what is on this machine"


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
