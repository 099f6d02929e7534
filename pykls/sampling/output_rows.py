"""A model's output matrix, read a row at a time."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pykls._native import ffi
from pykls.backend.binding import row_decoder
from pykls.gguf.gains import output_width
from pykls.gguf.header import BLOCKS
from pykls.gguf.shards import ModelFile


class OutputRows:
    """The matrix stays in its file, in its own type, and so shares pages with llama.cpp."""

    def __init__(self, model: ModelFile) -> None:
        self.width = output_width(model)
        ref = model.output_matrix
        assert ref is not None
        self.to_float = ffi.cast(
            "void (*)(const void *, float *, int64_t)",
            row_decoder(ref.tensor.ggml_type),
        )
        self.row_bytes = replace(ref.tensor, shape=(self.width,)).known_bytes
        if self.width % BLOCKS[ref.tensor.ggml_type][0] or not self.width:
            raise ValueError(f"{model.path} has an output matrix with rows of a wrong length")
        shape = (ref.tensor.shape[1], self.row_bytes)
        self._stored = np.memmap(ref.path, np.uint8, "r", ref.start, shape)
        self.start = ffi.from_buffer(self._stored)

    def read(self, tokens: NDArray[np.integer]) -> NDArray[np.float32]:
        stored = np.ascontiguousarray(self._stored[tokens])
        if not self.to_float:
            return stored.view(np.float32)
        rows = np.empty((*tokens.shape, self.width), dtype=np.float32)
        self.to_float(ffi.from_buffer(stored), ffi.from_buffer("float[]", rows), rows.size)
        return rows
