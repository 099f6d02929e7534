"""Where converted models and other large files are kept."""

import json
import os
from glob import glob
from pathlib import Path
from typing import Any

# What another program's file raises if it is missing, half written, or of an unknown form.
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def home_folder() -> Path:
    """`Path.home` raises for a user who has none, as in some containers."""
    return Path(os.path.expanduser("~"))  # noqa: PTH111


def chosen_folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None


def entries_in(folder: Path, pattern: str) -> list[str]:
    """Relative to it. Unlike pathlib's glob, this passes over a folder that we may not enter."""
    return sorted(Path(each).as_posix() for each in glob(pattern, root_dir=folder))  # noqa: PTH207


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def cache_folder() -> Path:
    if chosen := chosen_folder("PYKLS_CACHE"):
        return chosen
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pykls")


def model_folder(repository: str) -> Path:
    """For its conversions, and our notes about it."""
    return cache_folder() / "models" / repository.replace("/", "--")


def hub_cache_folder() -> Path:
    from huggingface_hub import constants  # a start from a local file does not need it

    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def storage_folder(repository: str) -> Path:
    """Its folder in the hub's cache, spelled as the client spells it."""
    return hub_cache_folder() / f"models--{repository.replace('/', '--')}"


def relocated(noted: Path, folder: Path) -> Path:
    """Where a file that a note in `folder` names lies, if either cache was moved or copied."""
    if noted.parent.parts[-2:] == folder.parts[-2:]:
        return folder / noted.name
    storage = storage_folder(folder.name)
    for parent in noted.parents:
        if parent.name == storage.name:
            return storage / noted.relative_to(parent)
    return noted
