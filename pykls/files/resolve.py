"""From what a user calls a model to a GGUF on disk."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from pykls.files import quants
from pykls.files.atomic import atomic_output
from pykls.files.convert import SOURCE_KEY, checkpoint, convert
from pykls.files.convert.architectures import USE_UPSTREAM, architecture_of
from pykls.files.convert.quantize import checked_type
from pykls.files.hub import Repository, unreachable
from pykls.files.shards import ModelFile, open_model, shard_names

_CONVERTED_TYPE = "Q8_0"
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[^:]{1,200}))?", re.ASCII)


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
    remote = _as_repository(model)
    if remote is None:
        return open_model(Path(model).expanduser())
    name, tag = remote["name"], remote["tag"]
    folder = cache_folder() / "models" / name.replace("/", "--")
    record = folder / f"{quote((tag or 'default').upper(), safe='')}.path"
    known = _recall(record)
    if known is not None:
        return known

    repository = Repository.open(name)
    if quants.model_files(repository.files):
        found = _fetch_gguf(repository, tag)
    else:
        found = open_model(_fetch_and_convert(repository, tag or _CONVERTED_TYPE, folder))
    # What happened to be cached is no answer to what the repository's default is.
    if tag or repository.offline_folder is None:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_output(record) as pending:
            pending.write_bytes(os.fsencode(found.path.absolute()))
    return found


def checkpoint_folder(source: str) -> Path:
    """A local folder of safetensors, given one or the name of a repository."""
    remote = _as_repository(source)
    if remote is not None and remote["tag"]:
        raise ValueError(f"give the repository as {remote['name']}, and the type with --type")
    if remote is not None:
        return _fetch_checkpoint(Repository.open(remote["name"]))
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        if path.name not in checkpoint.weight_files(path.parent):
            raise ValueError(f"to convert {source}, name it model.safetensors")
        return path.parent
    if not path.is_dir():
        raise ValueError(f"{source} is neither a folder of safetensors nor a repository (org/repo)")
    return path


def repository_name(source: str) -> str | None:
    remote = _as_repository(source)
    return remote["name"] if remote else None


def original_of(model: ModelFile) -> str | None:
    """The name of the unquantized model, if pykls converted this one from a repository."""
    source = model.metadata.get(SOURCE_KEY)
    return (
        f"{source}:F16" if isinstance(source, str) and repository_name(source) == source else None
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("PYKLS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pykls")


def _as_repository(model: str | os.PathLike[str]) -> re.Match[str] | None:
    match = _REPOSITORY.fullmatch(model) if isinstance(model, str) else None
    if match is None or os.path.exists(model):  # noqa: PTH110 (Path raises on overlong names)
        return None
    is_missing_file = match["name"].lower().endswith((".gguf", ".safetensors")) and not match["tag"]
    return None if is_missing_file else match


def _recall(record: Path) -> ModelFile | None:
    try:
        return open_model(Path(os.fsdecode(record.read_bytes())))
    except (OSError, ValueError):
        return None


def _fetch_gguf(repository: Repository, tag: str | None) -> ModelFile:
    name = repository.name
    if repository.offline_folder is not None:
        name = f"the hub is unreachable, and the cached copy of {name}"
    names = shard_names(quants.choose(name, quants.model_files(repository.files), tag))
    for shard in names:
        if shard not in repository.files:
            raise ValueError(f"{name} lacks the shard {shard}")
    paths = [repository.fetch(shard) for shard in names]
    try:
        return open_model(paths[0])
    except ValueError:
        # The hub's client trusts its cache, so a file that was damaged there would never heal.
        paths = [repository.fetch(shard, again=True) for shard in names]
        return open_model(paths[0])


def _check_has_checkpoint(repository: Repository) -> None:
    if not checkpoint.has_weights(repository.files) or "config.json" not in repository.files:
        if repository.offline_folder is not None:
            raise unreachable(repository.name)
        raise ValueError(f"{repository.name} has no safetensors model that pykls can convert")


def _fetch_checkpoint(repository: Repository) -> Path:
    _check_has_checkpoint(repository)
    config = repository.fetch("config.json")
    # Refuse what we cannot convert before fetching gigabytes of it.
    architecture_of(checkpoint.read_json(config))
    if "tokenizer.json" not in repository.files and repository.offline_folder is None:
        raise ValueError(f"{repository.name} has no tokenizer.json; {USE_UPSTREAM}")
    for name in checkpoint.settings_files(repository.files):
        repository.fetch(name)
    for name in checkpoint.weight_files(config.parent):
        repository.fetch(name)
    return config.parent


def _fetch_and_convert(repository: Repository, type_name: str, folder: Path) -> Path:
    _check_has_checkpoint(repository)
    type_name = checked_type(type_name)
    source = _fetch_checkpoint(repository)
    model_name = repository.name.partition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{model_name}-{type_name}.gguf"
    convert(source, path, type_name, model_name, repository.name)
    return path
