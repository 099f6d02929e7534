"""A folder of safetensors weights, as the Hugging Face hub stores a model."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from pykls._text import parse_json
from pykls.convert.config import USE_UPSTREAM

Weights = NDArray[np.float32]

GENERATION_CONFIG = "generation_config.json"
MODEL_CARD = "README.md"

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODULES = "modules.json"
_SETTINGS_FILES = (
    "config.json",
    GENERATION_CONFIG,
    MODEL_CARD,
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
    _MODULES,
)


def settings_files(listing: list[str]) -> list[str]:
    """The files of a repository, weights aside, that a conversion reads."""
    return [
        name
        for name in listing
        if name in _SETTINGS_FILES or name.startswith("additional_chat_templates/")
    ]


def has_weights(listing: list[str]) -> bool:
    return _SINGLE_FILE in listing or _INDEX in listing


def warn_of_pooling(folder: Path) -> None:
    """An embedding model's config.json may be that of a language model."""
    if (folder / _MODULES).is_file():
        warnings.warn(
            f"{_MODULES} marks this as an embedding model; to keep its pooling, {USE_UPSTREAM}",
            stacklevel=2,
        )


def weight_files(folder: Path) -> list[str]:
    if not (folder / _INDEX).is_file():
        return [_SINGLE_FILE]
    names = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise ValueError(f"{folder / _INDEX} must map tensors to files in its own folder")
    return sorted(set(names.values()))


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path} is missing, and a conversion needs it")
    try:
        # Given bytes, the parser recognises a byte order mark and UTF-16 by itself.
        content = parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True)
class Safetensors:
    folder: Path
    tensors: dict[str, LocalTensor]

    @classmethod
    def open(cls, folder: Path) -> "Safetensors":
        tensors: dict[str, LocalTensor] = {}
        for name in weight_files(folder):
            tensors |= _list_tensors(folder / name)
        return cls(folder, tensors)

    def load(self, name: str) -> Weights:
        tensor = self.tensors[name]
        if tensor.dtype not in _STORED_AS:
            raise ValueError(f"{name} is stored as {tensor.dtype}; convert the unquantized model")
        stored = np.fromfile(
            tensor.data_range.filename,
            dtype=_STORED_AS[tensor.dtype],
            count=math.prod(tensor.shape),
            offset=tensor.data_range.offset,
        )
        if tensor.dtype == "BF16":
            widened = stored.astype(np.uint32)
            widened <<= 16
            stored = widened.view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(tensor.shape)


def _list_tensors(path: Path) -> dict[str, LocalTensor]:
    if not path.is_file():
        raise ValueError(f"{path} is missing; only safetensors weights can be converted")
    damaged = ValueError(f"{path} is truncated or is not a safetensors file; download it again")
    try:
        tensors = SafetensorsLocal(path).tensors
    except (ValueError, KeyError, TypeError, AttributeError, IndexError):
        raise damaged from None
    size = path.stat().st_size
    if any(each.data_range.offset + each.data_range.size > size for each in tensors.values()):
        raise damaged
    return tensors
