"""A scratch copy of a model in F16, with which no backend rounds activations to integers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from pykls._progress import progress_bar
from pykls.backend.rounding import as_type, weights_of
from pykls.gguf.atomic import check_free_space, naming_full_disk
from pykls.gguf.rewrite import NewTensor, rewrite
from pykls.gguf.shards import ModelFile, TensorRef, open_model
from pykls.gguf.tables import PREFIX
from pykls.hub.cache import cache_folder

_LARGEST = float(np.finfo(np.float16).max)


@contextmanager
def dequantized(model: ModelFile) -> Iterator[ModelFile]:
    # The system's temporary folder may lie in memory.
    cache, refs = cache_folder(), model.quantized_tensors
    cache.mkdir(parents=True, exist_ok=True)
    total = sum(ref.tensor.elements for ref in refs)
    size = model.size_bytes + 2 * total - sum(ref.tensor.known_bytes for ref in refs)
    check_free_space(cache / f"an F16 copy of {model.path.name}", size)

    def halves(ref: TensorRef) -> Iterator[bytes]:
        for weights in weights_of(ref):
            progress.update(weights.size)
            yield as_type(weights.clip(-_LARGEST, _LARGEST), "<f2").tobytes()

    tensors = {ref.name: NewTensor(GGMLQuantizationType.F16, halves(ref)) for ref in refs}
    with tempfile.TemporaryDirectory(prefix=".pykls-", dir=cache) as folder:
        with (
            naming_full_disk(cache),
            progress_bar(f"Dequantizing {model.path.name}", total, "weights") as progress,
        ):
            path = rewrite(model, Path(folder, model.path.name), PREFIX, {}, tensors)
        yield open_model(path)
