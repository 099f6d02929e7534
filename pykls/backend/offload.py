"""How many layers fit on the GPUs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pykls.backend.binding import Gpu
from pykls.gguf.header import data_bytes
from pykls.gguf.shards import ModelFile

# For the driver, the desktop and the error of our estimate.
_MARGIN_BYTES = 768 * 2**20
_BATCH = 512
_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Offload:
    layers: int
    of: int  # llama.cpp counts the output as a layer


def fitting_layers(model: ModelFile, context: int, gpus: Sequence[Gpu]) -> Offload:
    costs = _layer_bytes(model, context)
    scratch = _MARGIN_BYTES + _scratch_bytes(model, context)
    room = sum(max(gpu.free_bytes - scratch, 0) for gpu in gpus)
    layers = 0
    for cost in costs:
        room -= cost
        if room < 0:
            break
        layers += 1
    # The output alone would cost more in copies than it saves.
    return Offload(layers if layers > 1 else 0, len(costs))


def _layer_bytes(model: ModelFile, context: int) -> list[int]:
    """Weights and cache, in llama.cpp's order of offloading: the output, then from the last."""
    blocks: Counter[int] = Counter()
    for name, ref in model.tensors.items():
        if found := _BLOCK.match(name):
            size = _size(model, name)
            is_cached = name.endswith(("attn_output.weight", "attn_out.weight"))
            cache = context * _cache_bytes(model, ref.tensor.shape[0]) if is_cached else 0
            blocks[int(found[1])] += size + cache
    output = _size(model, model.output_matrix.name) if model.output_matrix else 0
    return [output, *(blocks[index] for index in sorted(blocks, reverse=True))]


def _size(model: ModelFile, name: str) -> int:
    tensor = model.tensors[name].tensor
    # A type that is newer than we are is taken for eight bits.
    return data_bytes(tensor.ggml_type, tensor.elements) or tensor.elements


def _count(model: ModelFile, name: str, default: int) -> int:
    value = model.setting(name)
    return value if isinstance(value, int) and value > 0 else default


def _cache_bytes(model: ModelFile, heads_width: int) -> int:
    """Keys and values in F16, for one token in one layer. Too many where layers differ."""
    heads = _count(model, "attention.head_count", 1)
    return 4 * heads_width * _count(model, "attention.head_count_kv", heads) // heads


def _scratch_bytes(model: ModelFile, context: int) -> int:
    """A batch's attention scores or its logits, whichever take more."""
    scores = context * _count(model, "attention.head_count", 32)
    logits = model.output_matrix.tensor.shape[-1] if model.output_matrix else 0
    return 4 * _BATCH * max(scores, logits)
