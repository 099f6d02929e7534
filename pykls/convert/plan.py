"""Which tensors the GGUF will hold, and where each comes from."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np

from pykls.convert.architectures.base import Architecture
from pykls.convert.checkpoint import Safetensors, Weights
from pykls.convert.config import USE_UPSTREAM

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")
_ALL_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(\.weight)?")


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.floating]
    load: Callable[[], Weights]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class _Source:
    saved_as: str
    shape: tuple[int, ...]
    load: Callable[[], Weights]


def plan_tensors(
    checkpoint: Safetensors, architecture: Architecture, float_type: str
) -> list[PlannedTensor]:
    def load(source: _Source, name: str) -> Weights:
        return architecture.arrange(name, source.load())

    single = np.dtype(np.float32)
    plan = [
        PlannedTensor(name, weights.shape, single, weights.copy)
        for name, weights in architecture.derived_tensors().items()
    ]
    for name, source in _sources(checkpoint, architecture).items():
        shape = architecture.arranged_shape(name, source.shape)
        stays_single = name.endswith(("position_embd.weight", "ffn_gate_inp.weight"))
        halved = float_type == "F16" and len(shape) > 1 and not stays_single
        dtype = np.dtype(np.float16) if halved else single
        plan.append(PlannedTensor(name, shape, dtype, partial(load, source, name)))
    return plan


def _sources(checkpoint: Safetensors, architecture: Architecture) -> dict[str, _Source]:
    """From each tensor's name in the GGUF to its weights in the checkpoint."""
    if architecture.layers > len(checkpoint.tensors):  # the name map could fill the memory
        raise ValueError(
            f"config.json calls for {architecture.layers:,} layers, too many for the weights"
        )
    names = gguf.get_tensor_name_map(architecture.kind, architecture.layers)
    sources: dict[str, _Source] = {}
    for own, source in _regrouped(checkpoint, architecture):
        saved = source.saved_as
        # A model saved without its head lacks the prefix that the name map expects.
        spellings = (own, f"transformer.{own}", f"model.{own}")
        name = next(filter(None, (names.get_name(s, (".weight", ".bias")) for s in spellings)), "")
        if not name:
            raise ValueError(f"the tensor {saved} has no place in this model; {USE_UPSTREAM}")
        if sources.setdefault(name, source) is not source:
            raise ValueError(
                f"the tensors {sources[name].saved_as} and {saved} would both be {name}"
            )
    if architecture.is_tied:
        sources.pop("output.weight", None)  # llama.cpp then uses the embedding
    for name in architecture.needed_tensors():
        if name not in sources:
            raise ValueError(f"config.json calls for {name}, which is not among the weights")
    return sources


def _regrouped(
    checkpoint: Safetensors, architecture: Architecture
) -> Iterator[tuple[str, _Source]]:
    """The model's tensors by their own names, with a layer's experts as one for each projection."""
    stacks: dict[str, list[tuple[int, _Source]]] = {}
    for saved, tensor in checkpoint.tensors.items():
        if (own := architecture.own_name(saved)) is None:
            continue
        source = _Source(saved, tensor.shape, partial(checkpoint.load, saved))
        if found := _ONE_EXPERT.fullmatch(own):
            stacks.setdefault(found[1] + found[3], []).append((int(found[2]), source))
        elif found := _ALL_EXPERTS.fullmatch(own):  # as transformers 5 holds them
            parts = found[2].split("_")
            for index, part in enumerate(parts):
                yield f"{found[1]}.{part}_proj.weight", _share(source, index, len(parts))
        else:
            yield own, source
    yield from ((own, _stack(own, experts)) for own, experts in stacks.items())


def _share(fused: _Source, index: int, parts: int) -> _Source:
    """One of the equal parts of each expert's rows."""
    if len(fused.shape) != 3 or fused.shape[1] % parts:
        raise ValueError(f"the tensor {fused.saved_as} cannot have the shape {fused.shape}")
    experts, rows, width = fused.shape
    shape = (experts, rows // parts, width)
    return _Source(fused.saved_as, shape, lambda: np.split(fused.load(), parts, axis=1)[index])


def _stack(name: str, experts: list[tuple[int, _Source]]) -> _Source:
    first, by_index = experts[0][1], dict(experts)
    for index in range(len(experts)):
        if index not in by_index or by_index[index].shape != first.shape:
            raise ValueError(f"expert {index} of {name} is missing or differs in shape")
    shape = (len(experts), *first.shape)

    def load() -> Weights:
        stacked = np.empty(shape, np.float32)  # np.stack would hold every expert twice
        for index, expert in experts:
            stacked[index] = expert.load()
        return stacked

    return _Source(first.saved_as, shape, load)
