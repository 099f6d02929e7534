"""llama-imatrix's files, in its GGUF format and its older one. Values are read when needed."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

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
