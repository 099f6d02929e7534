"""The types that cost the least KL within a number of bytes and a decoding time."""

from collections.abc import Callable, Iterable
from itertools import starmap

import numpy as np
from gguf import GGML_QUANT_SIZES, QK_K
from gguf import GGMLQuantizationType as Type

from pykls.gguf.header import data_bytes
from pykls.gguf.shards import TensorRef
from pykls.quantize.allocation.costs import Costs

# llama.cpp's mixes, the closest to the source first.
LADDER = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q3_K_L"),
    *("Q3_K_M", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS"),
    *("IQ2_XXS", "IQ1_M", "IQ1_S"),
)
_MOST_UNITS = 2**17
# Blocks of 32 round a model's activations more finely. With offsets, they read prompts slowly.
_OFFERED = (
    *(Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.Q4_K, Type.Q5_K, Type.Q6_K),
    *(Type.IQ4_NL, Type.Q5_0, Type.Q8_0),
)
_WITHOUT_K_QUANTS = (Type.Q4_1, Type.Q5_1)
_HALVINGS, _PRICE_RANGE = 8, 12


def types_for(ref: TensorRef, peers: Iterable[int]) -> list[int]:
    """IQ1 to IQ3 decode slowly, so they are offered only where llama.cpp's own mix has them."""
    columns = ref.tensor.shape[0]
    offered = {*_OFFERED, *_WITHOUT_K_QUANTS * bool(columns % QK_K), *map(Type, peers)}
    by_size = sorted(offered, key=lambda kind: (data_bytes(kind, QK_K), kind))
    blocks = {int(kind): GGML_QUANT_SIZES[kind][0] for kind in by_size}
    return [kind for kind, block in blocks.items() if block > 1 and columns % block == 0]


def choose_in_time(
    costs: Costs,
    size_of: Callable[[str, int], int],
    budget: int,
    seconds_of: Callable[[str, int], float],
    allowed: float,
) -> dict[str, int]:
    """Puts the lowest price on decoding time that keeps it within what is allowed."""

    def at(price: float) -> dict[str, int]:
        priced = {n: {k: c + price * seconds_of(n, k) for k, c in costs[n].items()} for n in costs}
        return choose(priced, size_of, budget)

    def is_in_time(types: dict[str, int]) -> bool:
        return sum(starmap(seconds_of, types.items())) <= allowed

    if is_in_time(best := at(0)):
        return best
    unit = sum(costs[name][kind] for name, kind in best.items()) / allowed
    low, high = -float(_PRICE_RANGE), float(_PRICE_RANGE)  # powers of two
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_in_time(at(unit * 2**middle)) else (middle, high)
    return at(unit * 2**high)


def choose(costs: Costs, size_of: Callable[[str, int], int], budget: int) -> dict[str, int]:
    """A knapsack, solved exactly for sizes that are rounded up to a small unit."""
    smallest = {name: min(size_of(name, kind) for kind in each) for name, each in costs.items()}
    added = {n: {k: size_of(n, k) - smallest[n] for k in each} for n, each in costs.items()}
    room = min(budget - sum(smallest.values()), sum(max(each.values()) for each in added.values()))
    unit = room // _MOST_UNITS + 1
    units = room // unit
    least, picks = np.zeros(units + 1), []  # the cost so far, within each number of units
    for name, each in costs.items():
        options = np.full((len(each), units + 1), np.inf)
        for option, kind in zip(options, each, strict=True):
            if (size := -(-added[name][kind] // unit)) <= units:
                option[size:] = least[: units + 1 - size] + each[kind]
        least = options.min(axis=0)
        picks.append(options.argmin(axis=0).astype(np.uint8))
    chosen = {}
    for name, pick in zip(reversed(costs), reversed(picks), strict=True):
        chosen[name] = list(costs[name])[pick[units]]
        units -= -(-added[name][chosen[name]] // unit)
    return chosen
