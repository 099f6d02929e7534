"""What a walk leaves on disk, so that it can go on after an interruption."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from pykls.backend.stages import State
from pykls.gguf.atomic import atomic_output
from pykls.gguf.shards import TensorRef
from pykls.quantize.gptq.stage import Rounded
from pykls.quantize.importance import InputSums


@dataclass(frozen=True)
class Checkpoint:
    stage: int  # that comes next
    states: list[list[State]]  # of each stream and window
    moments: dict[str, InputSums]


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._checkpoint = folder, folder / "checkpoint"

    def _path(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='')}.rounded"

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def add(self, name: str, matrices: Sequence[Rounded]) -> None:
        """The tensor's bytes, and then a byte for each matrix that says if it was compensated."""
        with atomic_output(self._path(name)) as pending, pending.open("wb") as file:
            file.writelines(matrix.data for matrix in matrices)
            file.write(bytes(matrix.is_compensated for matrix in matrices))

    def tensor(self, ref: TensorRef, new_type: int) -> TensorRef:
        return TensorRef(ref.name, replace(ref.tensor, ggml_type=new_type), self._path(ref.name), 0)

    def count_compensated(self, ref: TensorRef) -> int:
        with self._path(ref.name).open("rb") as file:
            file.seek(-ref.tensor.matrices, 2)
            return sum(file.read())

    def keep(self, point: Checkpoint) -> None:
        keys = [[list(state) for state in stream] for stream in point.states]
        index = json.dumps([point.stage, keys, list(point.moments)])
        arrays = [np.array(index)]
        arrays += [each for stream in point.states for state in stream for each in state.values()]
        arrays += [each for entry in point.moments.values() for each in (entry.sums, entry.counts)]
        with atomic_output(self._checkpoint) as pending, pending.open("wb") as file:
            for array in arrays:
                np.save(file, array)

    def checkpoint(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            return None
        with self._checkpoint.open("rb") as file:
            stage, keys, names = json.loads(str(np.load(file)))
            states = [[{key: np.load(file) for key in state} for state in each] for each in keys]
            moments = {name: InputSums(np.load(file), np.load(file)) for name in names}
        return Checkpoint(stage, states, moments)
