"""llama-imatrix's files, in its GGUF format and its older one. Values are read when needed."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from pykls.gguf.atomic import atomic_output
from pykls.gguf.header import MAX_ENTRIES, Tensor
from pykls.gguf.shards import open_model

_SUMS = ".in_sum2"
_LONGEST_NAME = 1024
# So that no column counts for nothing, which would leave its weights anywhere.
_LEAST_SHARE = 1e-9
_CURE = "give a file that llama-imatrix wrote for this model"


@dataclass(frozen=True)
class Importance:
    """Summed squares of the inputs to a tensor's columns, for each of its matrices in turn."""

    name: str
    path: Path
    start: int
    length: int

    def check(self, tensor: Tensor) -> None:
        if self.length != tensor.shape[0] * tensor.matrices:
            raise ValueError(
                f"{self.path} is for another model: it has {self.length:,} values for {self.name}, "
                f"which needs {tensor.shape[0] * tensor.matrices:,}; {_CURE}"
            )

    def of_matrix(self, index: int, columns: int) -> NDArray[np.float32] | None:
        """As shares of the largest, so call counts cancel. None for an expert that never ran."""
        sums = np.fromfile(self.path, "<f4", columns, offset=self.start + 4 * index * columns)
        if len(sums) < columns or not (np.isfinite(sums).all() and (sums >= 0).all()):
            raise ValueError(f"{self.path} has NaN, infinite or negative values for {self.name}")
        if not sums.any():
            return None
        shares: NDArray[np.float32] = np.maximum(sums / sums.max(), np.float32(_LEAST_SHARE))
        return shares


@dataclass(frozen=True)
class InputSums:
    """What llama-imatrix collects for a tensor. Each array has a row for each of its matrices."""

    sums: NDArray[np.float64]  # of the squares of each column's inputs
    counts: NDArray[np.int64]  # of the tokens

    @classmethod
    def of(cls, inputs: Sequence[NDArray[np.float32]]) -> "InputSums":
        sums = [np.einsum("tc,tc->c", each, each) for each in inputs]
        return cls(np.array(sums, np.float64), np.array([[len(each)] for each in inputs]))

    @classmethod
    def total(cls, parts: Sequence["InputSums"]) -> "InputSums":
        return cls(np.sum([p.sums for p in parts], 0), np.sum([p.counts for p in parts], 0))

    def means(self) -> NDArray[np.float32]:
        """As llama-quantize uses them, but positive. An expert that never ran gets ones."""
        means = self.sums / np.maximum(self.counts, 1)
        largest = means.max(axis=1, keepdims=True)
        return np.where(largest, np.maximum(means, _LEAST_SHARE * largest), 1).astype(np.float32)


def write_importance(
    path: Path, entries: Mapping[str, InputSums], dataset: str, chunks: int, chunk_size: int
) -> None:
    with atomic_output(path) as pending, closing(GGUFWriter(pending, "")) as writer:
        writer.kv_data[0].clear()  # of the architecture, which such a file does not name
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", [dataset])
        writer.add_uint32("imatrix.chunk_count", chunks)
        writer.add_uint32("imatrix.chunk_size", chunk_size)
        for name, moments in sorted(entries.items()):
            writer.add_tensor(name + _SUMS, moments.sums.astype(np.float32))
            writer.add_tensor(f"{name}.counts", moments.counts.astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_importance(path: Path) -> dict[str, Importance]:
    if not path.is_file():
        raise ValueError(f"the importance matrix {path} is not a file")
    with path.open("rb") as file:
        entries = _read_gguf(path) if file.read(4) == b"GGUF" else _read_older(path, file)
    if not entries:
        raise ValueError(f"{path} is not an importance matrix; {_CURE}")
    return {entry.name: entry for entry in entries}


def _read_gguf(path: Path) -> list[Importance]:
    return [
        Importance(name.removesuffix(_SUMS), ref.path, ref.start, ref.tensor.elements)
        for name, ref in open_model(path).tensors.items()
        if name.endswith(_SUMS) and ref.tensor.ggml_type == GGMLQuantizationType.F32
    ]


def _read_older(path: Path, file: BinaryIO) -> list[Importance]:
    """A count, and then for each entry: its name, a count of calls, and its values."""
    size = path.stat().st_size

    def number(most: int) -> int:
        data = file.read(4)
        if len(data) < 4 or (value := int(struct.unpack("<I", data)[0])) > most:
            raise ValueError(f"{path} is truncated, or is not an importance matrix; {_CURE}")
        return value

    file.seek(0)
    entries = []
    for _ in range(number(min(MAX_ENTRIES, size // 12))):
        name = file.read(number(_LONGEST_NAME)).decode(errors="replace")
        number(2**32)
        length = number((size - file.tell() - 4) // 4)
        entries.append(Importance(name, path, file.tell(), length))
        file.seek(4 * length, 1)
    return entries
