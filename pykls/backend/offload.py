"""What goes on the GPUs, chosen in the order of llama.cpp's `--fit`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from pykls.backend.devices import Gpu
from pykls.backend.footprint import Footprint
from pykls.backend.model import EXPERTS, Placement
from pykls.gguf.shards import ModelFile, TensorRef

# llama.cpp's own, for the driver, the desktop and what no measurement sees.
MARGIN_BYTES = 2**30
_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Offload:
    layers: int
    placement: Placement = field(default_factory=Placement)


def layer_count(model: ModelFile) -> int:
    """llama.cpp counts the output as a layer."""
    return _count(model, "block_count") + 1


def expert_layers(model: ModelFile) -> list[int]:
    return sorted(_layer_bytes(model, Footprint({}, 0))[1])


def fit(model: ModelFile, footprint: Footprint, gpus: Sequence[Gpu]) -> Offload:
    """All of it; else every layer with as many experts as fit; else the last layers without."""
    dense, experts = _layer_bytes(model, footprint)
    rooms = [gpu.free_bytes - MARGIN_BYTES - footprint.compute_bytes for gpu in gpus]

    def costs(whole: int) -> list[int]:
        """If the first `whole` layers keep their experts."""
        return [size + experts[at] * (at < whole) for at, size in enumerate(dense)]

    total = len(dense)
    if _fits_by_default(costs(total), rooms, gpus):
        return Offload(total)
    if sum(split := _fill(costs(total), rooms)) == total:
        return Offload(total, Placement(split))

    # For a large batch, the first GPU borrows the CPU's weights, one tensor at a time.
    blocks = (ref for name, ref in model.tensors.items() if _BLOCK.match(name))
    rooms[0] -= max(map(_size, blocks), default=0)
    whole = next((n for n in range(total, 0, -1) if sum(_fill(costs(n), rooms)) == total), 0)
    split = _fill(costs(whole), rooms)
    if sum(split) <= 1 + _count(model, "nextn_predict_layers"):
        return Offload(0)  # the output alone would cost more in copies than it saves
    on_cpu = tuple(at for at in range(max(whole, total - sum(split)), total) if experts[at])
    return Offload(sum(split), Placement(split if len(gpus) > 1 else (), on_cpu))


def _layer_bytes(model: ModelFile, footprint: Footprint) -> tuple[list[int], Counter[int]]:
    """Each layer's cache and weights but for its experts, with the output last; and the experts."""
    dense = [footprint.cache_bytes.get(at, 0) for at in range(_count(model, "block_count"))]
    experts: Counter[int] = Counter()
    loaded = len(dense) - _count(model, "nextn_predict_layers")  # the rest only draft
    for name, ref in model.tensors.items():
        if (found := _BLOCK.match(name)) and int(found[1]) < loaded:
            sizes = experts if re.match(EXPERTS, name[found.end() :]) else dense
            sizes[int(found[1])] += _size(ref)
    return [*dense, _size(model.output_matrix) if model.output_matrix else 0], experts


def _fits_by_default(costs: list[int], rooms: list[int], gpus: Sequence[Gpu]) -> bool:
    """Unless told otherwise, llama.cpp shares out the layers in proportion to free memory."""
    free = list(accumulate(gpu.free_bytes for gpu in gpus))
    ends = [-(-len(costs) * so_far // max(free[-1], 1)) for so_far in free]
    shares = [sum(costs[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    return all(share <= room for share, room in zip(shares, rooms, strict=True))


def _fill(costs: list[int], rooms: list[int]) -> tuple[int, ...]:
    """How many layers each GPU takes, from the last layer and the last GPU backwards."""
    counts, left = [], len(costs)
    for room in reversed(rooms):
        counts.append(sum(used <= room for used in accumulate(reversed(costs[:left]))))
        left -= counts[-1]
    return tuple(reversed(counts))


def _size(ref: TensorRef) -> int:
    # A type that is newer than we are is taken for eight bits.
    return ref.tensor.known_bytes or ref.tensor.elements


def _count(model: ModelFile, name: str) -> int:
    value = model.setting(name)
    return value if isinstance(value, int) and value > 0 else 0
