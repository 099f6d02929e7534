"""The types that cost the least KL within a number of bytes."""

from collections.abc import Callable, Iterable

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from pykls.gguf.shards import TensorRef
from pykls.quantize.allocation.costs import Costs

# llama.cpp's mixes, the closest to the source first.
LADDER = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q3_K_L"),
    *("Q3_K_M", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS"),
    *("IQ2_XXS", "IQ1_M", "IQ1_S"),
)
_K_QUANTS = (Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0)
_FLAT_QUANTS = (Type.IQ4_NL, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0)


def types_for(ref: TensorRef, peers: Iterable[int]) -> list[int]:
    """IQ1 to IQ3 decode slowly, so they are offered only where llama.cpp's own mix has them."""
    columns = ref.tensor.shape[0]
    offered = {*(_FLAT_QUANTS if columns % 256 else _K_QUANTS), *map(Type, peers)}
    blocks = {int(kind): GGML_QUANT_SIZES[kind][0] for kind in offered}
    return sorted(kind for kind, block in blocks.items() if block > 1 and columns % block == 0)


def choose(costs: Costs, size_of: Callable[[str, int], int], budget: int) -> dict[str, int]:
    """From the smallest types on, it takes the step that gains most for a byte, while any fits."""
    kinds = sorted({kind for each in costs.values() for kind in each})
    cost = np.array([[each.get(kind, np.inf) for kind in kinds] for each in costs.values()])
    size = np.array([[size_of(n, k) if k in costs[n] else np.inf for k in kinds] for n in costs])
    rows, chosen = np.arange(len(costs)), size.argmin(axis=1)
    while True:
        added = size - size[rows, chosen, None]
        gain = cost[rows, chosen, None] - cost
        may = (gain > 0) & (added <= budget - size[rows, chosen].sum())
        if not may.any():
            return {name: kinds[at] for name, at in zip(costs, chosen, strict=True)}
        worth = np.divide(gain, np.maximum(added, 1), out=np.zeros_like(gain), where=may)
        row, column = np.unravel_index(worth.argmax(), worth.shape)
        chosen[row] = column
