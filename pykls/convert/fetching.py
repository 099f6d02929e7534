"""Brings a model from the hub, and converts it if it has no GGUF."""

from pathlib import Path

from pykls.backend.llama_quantize import checked_type
from pykls.convert import checkpoint
from pykls.convert.architectures import architecture_of
from pykls.convert.config import USE_UPSTREAM
from pykls.convert.conversion import convert
from pykls.gguf.shards import ModelFile, open_model, shard_names
from pykls.hub import quants
from pykls.hub.ledger import note_made
from pykls.hub.repository import Repository, unreachable

_CONVERTED_TYPE = "Q8_0"


def fetch_model(name: str, tag: str | None, folder: Path) -> tuple[ModelFile, bool]:
    """And whether the hub was reached. A conversion goes into `folder`."""
    repository = Repository.open(name)
    if quants.model_files(repository.files):
        found = _fetch_gguf(repository, tag)
    else:
        found = open_model(_fetch_and_convert(repository, tag or _CONVERTED_TYPE, folder))
    return found, repository.offline_folder is None


def checkpoint_folder(source: str) -> Path:
    """A local folder of safetensors, given one or the name of a repository."""
    remote = quants.as_repository(source)
    if remote is not None and remote["tag"]:
        raise ValueError(f"give the repository as {remote['name']}, and the type with --type")
    if remote is not None:
        return _fetch_checkpoint(Repository.open(remote["name"]))
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        if path.name not in checkpoint.weight_files(path.parent):
            raise ValueError(f"to convert {source}, name it model.safetensors")
        return path.parent
    if path.is_file() and path.suffix.lower() == ".gguf":
        raise ValueError(f"{source} is a GGUF already; `pykls quantize` gives it another type")
    if not path.is_dir():
        raise ValueError(f"{source} is neither a folder of safetensors nor a repository (org/repo)")
    return path


def unquantized_in(name: str) -> ModelFile | Path:
    """The best that a repository has to quantize from: a GGUF, or a folder of safetensors."""
    remote = quants.as_repository(name)
    repository = Repository.open(remote["name"] if remote else name)
    tags = set(map(quants.tag_of, quants.model_files(repository.files)))
    if tag := next((each for each in ("F16", "BF16", "F32") if each in tags), None):
        return _fetch_gguf(repository, tag)
    if tags and not checkpoint.has_weights(repository.files):
        return _fetch_gguf(repository, "Q8_0")
    return _fetch_checkpoint(repository)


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
        if repository.offline_folder is not None:
            raise
    # The hub's client trusts its cache, so a file that was damaged there would never heal.
    for shard, path in zip(names, paths, strict=True):
        if not repository.has_same(shard, path):
            repository.fetch(shard, again=True)
    try:
        return open_model(paths[0])
    except ValueError as error:
        cause = str(error).partition("; download")[0]
        raise ValueError(f"{cause}; the hub's own copy is the same, so choose another") from None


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
    note_made(repository.name, [path])
    return path
