"""The memory that a model's contexts would take, from a load that allocates nothing.

Only llama.cpp knows which layers of an architecture have a sliding window, a recurrent state or
another layer's cache. Its C interface does not tell, so we read its log.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from pykls.backend.log import recorded_log
from pykls.backend.model import Model

_LAYER = re.compile(r"\blayer +(\d+)[:,] dev = ")
_CACHE = re.compile(r"(?:: size|state buffer size) = +([\d.]+) MiB")
_COMPUTE = re.compile(r"\bCPU compute buffer size = +([\d.]+) MiB")


@dataclass(frozen=True)
class Footprint:
    cache_bytes: Mapping[int, int]  # by layer
    compute_bytes: int


def measure(path: Path, contexts: Sequence[Mapping[str, Any]]) -> Footprint:
    """Each of `contexts` holds arguments of `Model.new_context`. No GPU is touched."""
    caches: Counter[int] = Counter()
    compute = 0
    with closing(Model(path, no_alloc=True, load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE)) as model:
        for arguments in contexts:
            with recorded_log() as lines:
                model.new_context(**arguments)
            found = read_footprint(lines)
            caches.update(found.cache_bytes)
            compute += found.compute_bytes
    return Footprint(caches, compute)


def read_footprint(lines: Sequence[str]) -> Footprint:
    """Each cache lists its layers, and then its size."""
    caches: Counter[int] = Counter()
    layers: list[int] = []
    compute = 0
    for line in lines:
        if found := _LAYER.search(line):
            layers.append(int(found[1]))
        elif found := _CACHE.search(line):
            caches.update({layer: _bytes(found[1]) // len(layers) for layer in layers})
            layers = []
        elif found := _COMPUTE.search(line):
            compute = max(compute, _bytes(found[1]))
    return Footprint(caches, compute)


def _bytes(mebibytes: str) -> int:
    return int(float(mebibytes) * 2**20)
