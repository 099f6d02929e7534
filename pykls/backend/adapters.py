"""LoRA adapters. llama.cpp checks little of one, and aborts on the rest at the first batch."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFValueType

from pykls.backend.limits import reads_both_ways
from pykls.backend.rounding import weights_of
from pykls.gguf.header import Header, read_header
from pykls.gguf.shards import ModelFile

_EMBEDDINGS = "token_embd.weight"
_ALPHA = "adapter.lora.alpha"
_PARTS = ("lora_a", "lora_b")


@dataclass(frozen=True)
class Adapter:
    path: Path
    scale: float = 1.0


def check_adapter(path: Path, model: ModelFile) -> ModelFile:
    """Returns the adapter's own header."""
    if not path.exists():
        raise ValueError(f"cannot load the LoRA adapter {path}: there is no such file")
    try:
        file = ModelFile((_header(path),))
        _check_metadata(file.shards[0], model)
        for name, ref in file.tensors.items():
            weight, _, part = name.rpartition(".")
            if part in _PARTS:
                _check_pair(weight, file, model)
                if not all(np.isfinite(each).all() for each in weights_of(ref)):
                    raise ValueError(f"{name} holds NaN or an infinity")
            elif not name.endswith("_norm.weight"):  # which llama.cpp skips
                raise ValueError(f"its tensor {name} is neither a lora_a nor a lora_b")
    except ValueError as error:
        raise ValueError(f"{path} is not a LoRA adapter for {model.path.name}: {error}") from None
    return file


def _header(path: Path) -> Header:
    if path.is_dir() or path.suffix == ".safetensors":
        raise ValueError(
            "it must be a GGUF file; llama.cpp's convert_lora_to_gguf.py converts a PEFT folder"
        )
    return read_header(path)


def _check_metadata(header: Header, model: ModelFile) -> None:
    if header.metadata.get("general.type", "model") == "model":
        raise ValueError("it is a whole model")
    wanted = {"general.type": "adapter", "adapter.type": "lora"}
    wanted["general.architecture"] = str(model.metadata.get("general.architecture"))
    for key, value in wanted.items():
        if (found := header.metadata.get(key)) != value:
            raise ValueError(f"its {key} must be {value!r}, got {found!r:.60}")
    if span := header.entry_spans.get(_ALPHA):
        at = span.start + 8 + len(_ALPHA)  # the value's type follows the key and its length
        kind = int.from_bytes(header.read(range(at, at + 4)), "little")
        alpha = header.metadata[_ALPHA]
        if kind != GGUFValueType.FLOAT32 or not (isinstance(alpha, float) and math.isfinite(alpha)):
            raise ValueError(f"its {_ALPHA} must be a finite float32, got {alpha!r:.60}")


def _check_pair(weight: str, file: ModelFile, model: ModelFile) -> None:
    names = [f"{weight}.{part}" for part in _PARTS]
    for name in names:
        if name not in file.tensors:
            raise ValueError(f"it lacks {name}")
    if weight not in model.tensors:
        raise ValueError(f"the model has no {weight}; was it trained on another base model?")
    a, b = (file.tensors[name].tensor.shape4 for name in names)
    (inputs, outputs, *experts), rank = model.tensors[weight].tensor.shape4, b[0]
    wanted = [(inputs, rank, *experts), (rank, outputs, *experts)]
    if weight == _EMBEDDINGS:
        wanted = [(rank, outputs, *experts), (rank, inputs, *experts)]
    if [a, b] != wanted or not rank:
        raise ValueError(
            f"its matrices do not fit the shape of {weight}; was it trained on another base model?"
        )
    if weight == _EMBEDDINGS and not (
        "output.weight" in model.tensors or reads_both_ways({}, model)
    ):
        raise ValueError(
            "llama.cpp cannot adapt embeddings that are also the output matrix; merge the adapter "
            "into the model before you convert it"
        )
