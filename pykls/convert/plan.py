"""Which tensors the GGUF will hold, and where each comes from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np

from pykls.convert.architectures.base import Architecture
from pykls.convert.checkpoint import Safetensors, Weights
from pykls.convert.config import USE_UPSTREAM


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.floating]
    load: Callable[[], Weights]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def plan_tensors(
    checkpoint: Safetensors, architecture: Architecture, float_type: str
) -> list[PlannedTensor]:
    def load(source: str, name: str) -> Weights:
        return architecture.arrange(name, checkpoint.load(source))

    single = np.dtype(np.float32)
    plan = [
        PlannedTensor(name, weights.shape, single, weights.copy)
        for name, weights in architecture.derived_tensors().items()
    ]
    for name, source in _sources(checkpoint, architecture).items():
        shape = architecture.arranged_shape(name, checkpoint.tensors[source].shape)
        halved = float_type == "F16" and len(shape) == 2 and name != "position_embd.weight"
        dtype = np.dtype(np.float16) if halved else single
        plan.append(PlannedTensor(name, shape, dtype, partial(load, source, name)))
    return plan


def _sources(checkpoint: Safetensors, architecture: Architecture) -> dict[str, str]:
    """From each tensor's name in the GGUF to its name in the checkpoint."""
    if architecture.layers > len(checkpoint.tensors):  # the name map could fill the memory
        raise ValueError(
            f"config.json calls for {architecture.layers:,} layers, too many for the weights"
        )
    names = gguf.get_tensor_name_map(architecture.kind, architecture.layers)
    sources: dict[str, str] = {}
    for source in checkpoint.tensors:
        if (own := architecture.own_name(source)) is None:
            continue
        # A model saved without its head lacks the prefix that the name map expects.
        spellings = (own, f"transformer.{own}", f"model.{own}")
        name = next(filter(None, (names.get_name(s, (".weight", ".bias")) for s in spellings)), "")
        if not name:
            raise ValueError(f"the tensor {source} has no place in this model; {USE_UPSTREAM}")
        if sources.setdefault(name, source) != source:
            raise ValueError(f"the tensors {sources[name]} and {source} would both be {name}")
    if architecture.is_tied:
        sources.pop("output.weight", None)  # llama.cpp then uses the embedding
    for name in architecture.needed_tensors():
        if name not in sources:
            raise ValueError(f"config.json calls for {name}, which is not among the weights")
    return sources
