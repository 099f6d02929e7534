"""Split GGUF files, named `model-00001-of-00003.gguf` and so on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pykls.gguf.header import Array, Header, Tensor, Value, data_bytes, is_quantized, read_header

SOURCE_KEY = "general.source.huggingface.repository"

_CHUNK_WEIGHTS = 2**19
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
class TensorRef:
    """A tensor, and where its data lies."""

    name: str
    tensor: Tensor
    path: Path
    start: int

    def read(self, elements: range) -> bytes:
        """Whole blocks."""
        size = data_bytes(self.tensor.ggml_type, len(elements))
        with self.path.open("rb") as file:
            file.seek(self.start + data_bytes(self.tensor.ggml_type, elements.start))
            data = file.read(size)
        if len(data) < size:
            raise OSError(f"{self.path} became shorter while it was being read")
        return data

    def chunks(self) -> Iterator[bytes]:
        """All of it, in whole blocks, so that memory does not grow with the tensor."""
        for start in range(0, self.tensor.elements, _CHUNK_WEIGHTS):
            yield self.read(range(start, min(start + _CHUNK_WEIGHTS, self.tensor.elements)))


@dataclass(frozen=True)
class ModelFile:
    """A whole model on disk."""

    shards: tuple[Header, ...]

    @property
    def path(self) -> Path:
        """Of the first shard, which is the one that llama.cpp opens."""
        return self.shards[0].path

    @property
    def name(self) -> str:
        """What to call it in front of the user."""
        return self.path.name

    def __fspath__(self) -> str:
        """So that it can stand for its path, and spare a second reading."""
        return str(self.path)

    @property
    def metadata(self) -> dict[str, Value]:
        return self.shards[0].metadata

    @property
    def size_bytes(self) -> int:
        return sum(shard.path.stat().st_size for shard in self.shards)

    @cached_property
    def tensors(self) -> dict[str, TensorRef]:
        return {
            name: TensorRef(name, tensor, shard.path, shard.data_start + tensor.offset)
            for shard in self.shards
            for name, tensor in shard.tensors.items()
        }

    @property
    def quantized_tensors(self) -> list[TensorRef]:
        return [ref for ref in self.tensors.values() if is_quantized(ref.tensor.ggml_type)]

    def strings(self, key: str) -> list[str]:
        found = self.shards[0].strings(self.metadata.get(key))
        return [each.decode(errors="replace") for each in found]

    def setting(self, name: str) -> Value | None:
        """One of the keys that are named after the architecture."""
        return self.metadata.get(self.setting_key(name))

    def setting_key(self, name: str) -> str:
        return f"{self.metadata.get('general.architecture')}.{name}"

    @property
    def vocabulary(self) -> Array | None:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return tokens if isinstance(tokens, Array) else None

    @property
    def output_matrix(self) -> TensorRef | None:
        """A model without one of its own uses its embeddings."""
        return self.tensors.get("output.weight") or self.tensors.get("token_embd.weight")


def open_model(path: Path) -> ModelFile:
    """Check a GGUF, or the set that a shard belongs to. Raises ValueError naming what is wrong."""
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return ModelFile((given,))
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ValueError(
            f"{path} is one of {count} shards, and its name must say so, "
            "as in model-00001-of-00003.gguf"
        )
    for shard in paths:
        if not shard.exists():
            raise ValueError(f"{shard} is missing; all {count} shards must be in one folder")
    model = ModelFile(tuple(given if shard == path else read_header(shard) for shard in paths))
    if len(model.tensors) < sum(len(shard.tensors) for shard in model.shards):
        raise ValueError(f"the shards of {path} repeat a tensor; download them again")
    return model
