"""The models that other programs keep on this machine. pykls only ever reads them.

Each store lists its models under the names that its users know. One search serves them all.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pykls.gguf.header import read_header
from pykls.gguf.shards import ModelFile, open_model
from pykls.hub import ollama, quants
from pykls.hub.cache import (
    UNREADABLE,
    chosen_folder,
    entries_in,
    home_folder,
    hub_cache_folder,
    read_json,
)

Store = Literal["ollama", "LM Studio", "llama.cpp", "hub cache"]


@dataclass(frozen=True)
class StoredModel:
    store: Store
    repository: str
    tag: str
    path: Path
    file: str = ""  # its name in the repository, which ollama does not keep
    layers: dict[str, Path] = field(default_factory=dict)  # ollama's, by their kind

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}"

    @property
    def key(self) -> str | None:
        """What `lms ls` calls it."""
        folder = self.repository.partition("/")[2].lower()
        return folder.removesuffix("-gguf") if self.store == "LM Studio" else None

    def open(self) -> ModelFile:
        try:
            file = open_model(self.path)
        except ValueError:
            if self.layers and read_header(self.path).metadata.get("split.count"):
                raise ValueError(
                    f"{self.name} is a split GGUF, whose shards lose their names in ollama's "
                    "store; give the path of the file that you imported"
                ) from None
            raise
        return ollama.with_layers(file, self.name, self.layers) if self.layers else file


def stored_models() -> Iterator[StoredModel]:
    for root in ollama.folders():
        for repository, tag, layers in ollama.models_in(root):
            yield StoredModel("ollama", repository, tag, layers["model"], layers=layers)
    for root in _lm_studio_folders():
        for repository in entries_in(root, "*/*/"):
            yield from _models_in(root / repository, "LM Studio", repository)
    yield from _llama_cpp_models()


def hub_cache_models() -> Iterator[StoredModel]:
    """Where llama.cpp downloads to nowadays. The hub's client finds these by itself."""
    return _snapshot_models(hub_cache_folder(), "hub cache")


def find_stored(repository: str, tag: str | None) -> StoredModel | None:
    models = models_named(repository)
    for wanted in [tag] if tag else ["latest", *quants.PREFERRED]:
        for model in models:
            if model.tag.lower() == wanted.lower():
                return model
        files = {model.file: model for model in reversed(models) if model.file}
        if len(matches := quants.matching(list(files), wanted)) == 1:
            return files[matches[0]]
    # To ollama, a name of its library without a tag means "latest", and nothing else.
    is_only = not tag and len(models) == 1 and "/" in models[0].repository
    return models[0] if is_only else None


def models_named(repository: str) -> list[StoredModel]:
    short = ollama.split_name(repository)[0]
    names = [f"{host}{short}".lower() for host in ("", "hf.co/", "huggingface.co/")]
    return [each for each in stored_models() if {each.repository.lower(), each.key} & {*names}]


def _lm_studio_folders() -> Iterator[Path]:
    homes = [home_folder() / each for each in (".lmstudio", ".cache/lm-studio")]
    with suppress(*UNREADABLE):
        pointer = home_folder() / ".lmstudio-home-pointer"
        homes = [Path(pointer.read_text(encoding="utf-8").strip())]
    older = _user_folder("APPDATA", "Application Support", "XDG_CONFIG_HOME", ".config")
    chosen = chosen_folder("LMSTUDIO_HOME")
    for home in [chosen] if chosen else [*homes, older / "LM Studio"]:
        try:
            yield Path(read_json(home / "settings.json")["downloadsFolder"])
        except UNREADABLE:
            yield home / "models"


def _llama_cpp_models() -> Iterator[StoredModel]:
    """Older releases keep all files in one folder, and a manifest tells whose each one is."""
    usual = _user_folder("LOCALAPPDATA", "Caches", "XDG_CACHE_HOME", ".cache") / "llama.cpp"
    root = chosen_folder("LLAMA_CACHE") or usual
    files: dict[str, dict[str, Path]] = {}
    for manifest in entries_in(root, "manifest=*=*=*.json"):
        with suppress(*UNREADABLE):
            repository = "/".join(manifest.split("=")[1:3])
            name = read_json(root / manifest)["ggufFile"]["rfilename"]
            path = root / f"{repository}/{name}".replace("/", "_")
            files.setdefault(repository, {})[name] = path
    for repository, paths in files.items():
        yield from _tagged("llama.cpp", repository, paths)
    yield from _snapshot_models(root, "llama.cpp")  # newer ones, if LLAMA_CACHE is set


def _snapshot_models(cache: Path, store: Store) -> Iterator[StoredModel]:
    snapshots = [cache / each for each in entries_in(cache, "models--*--*/snapshots/*/")]
    for folder in sorted(snapshots, key=os.path.getmtime, reverse=True):
        repository = folder.parts[-3].removeprefix("models--").replace("--", "/", 1)
        yield from _models_in(folder, store, repository)


def _models_in(folder: Path, store: Store, repository: str) -> Iterator[StoredModel]:
    names = [*entries_in(folder, "*.gguf"), *entries_in(folder, "*/*.gguf")]
    return _tagged(store, repository, {name: folder / name for name in names})


def _tagged(store: Store, repository: str, paths: dict[str, Path]) -> Iterator[StoredModel]:
    """A file whose tag another has too goes by its whole name."""
    present = [name for name, path in paths.items() if os.access(path, os.F_OK)]
    names = [name for name in quants.model_files(present) if name in present]
    tags = {name: quants.tag_of(name) or name for name in names}
    counts = Counter(tags.values())
    for name, tag in tags.items():
        yield StoredModel(store, repository, tag if counts[tag] == 1 else name, paths[name], name)


def _user_folder(windows: str, mac: str, xdg: str, usual: str) -> Path:
    home = home_folder()
    if sys.platform == "darwin":
        return home / "Library" / mac
    return chosen_folder(windows if sys.platform == "win32" else xdg) or home / usual
