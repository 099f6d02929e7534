"""Where exact mode's kernels are quicker than stock's."""

from collections import Counter

from pykls.exact.engines import current_cpu_engine
from pykls.gguf.shards import ModelFile

# For each set of kernels, the tensor types with which it beats a native build of llama.cpp.
# An old processor with AVX2 decodes the others more slowly, and the other sets have not been timed.
QUICKER_TYPES: dict[str, tuple[str, ...]] = {
    "avx512vnni": (
        *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ3_S"),
        *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    ),
    "avx2": ("Q8_0",),
}
# Nearly all, since another type may lose much more time than these gain.
_LEAST_SHARE = 0.95


def is_quicker(model: ModelFile) -> bool:
    """On this processor, going by how many of the model's bytes each type has."""
    sizes = Counter[str]()
    for ref in model.tensors.values():
        sizes[ref.tensor.type_name] += ref.tensor.known_bytes
    quicker = sum(sizes[name] for name in QUICKER_TYPES.get(current_cpu_engine(), ()))
    return quicker > _LEAST_SHARE * sizes.total()
