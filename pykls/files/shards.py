"""Split GGUF files, named `model-00001-of-00003.gguf` and so on."""

import re
from dataclasses import dataclass
from pathlib import Path

from pykls.files.header import Header, read_header

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """All names in the set that `name` belongs to, in order. An unsplit file is its own set."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def model_stem(name: str) -> str:
    """The name without its shard number and extension."""
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else name[: -len(".gguf")]


@dataclass(frozen=True)
class ModelFile:
    """A whole model on disk."""

    path: Path  # of the first shard, which is the one that llama.cpp opens
    header: Header  # the first shard's metadata, and the tensors of all


def open_model(path: Path) -> ModelFile:
    """Check a GGUF, or the set that a shard belongs to. Raises ValueError naming what is wrong."""
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return ModelFile(path, given)
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ValueError(
            f"{path} is one of {count} shards, and its name must say so, "
            "as in model-00001-of-00003.gguf"
        )
    for shard in paths:
        if not shard.exists():
            raise ValueError(f"{shard} is missing; all {count} shards must be in one folder")
    headers = [given if shard == path else read_header(shard) for shard in paths]
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    return ModelFile(paths[0], Header(headers[0].metadata, tensors))
