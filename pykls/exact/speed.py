"""Where exact mode's kernels are quicker than stock's."""

from collections import Counter

from pykls.exact.engines import current_cpu_engine
from pykls.gguf.shards import ModelFile

_K_QUANTS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
# For each set of kernels, the tensor types with which it beats a native build of llama.cpp.
QUICKER_TYPES: dict[str, tuple[str, ...]] = {
    "avx2": _K_QUANTS,
    "avxvnni": _K_QUANTS,
    "avx512vnni": _K_QUANTS,
}
# More than half, since the other types may lose more time than these gain.
_LEAST_SHARE = 2 / 3


def is_quicker(model: ModelFile) -> bool:
    """On this processor, going by how many of the model's bytes each type has."""
    sizes = Counter[str]()
    for ref in model.tensors.values():
        sizes[ref.tensor.type_name] += ref.tensor.known_bytes
    quicker = sum(sizes[name] for name in QUICKER_TYPES.get(current_cpu_engine(), ()))
    return quicker > _LEAST_SHARE * sizes.total()
