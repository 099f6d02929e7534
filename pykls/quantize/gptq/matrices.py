"""The matrices of a file as floats, and their plain rounding."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pykls._native import ffi, lib
from pykls.backend.arrays import Floats
from pykls.backend.rounding import dequantize_rows, quantize_rows, weights_of
from pykls.gguf.shards import TensorRef
from pykls.quantize.pow2.encoder import ENCODED_TYPES, FLOAT_TYPES, unusable_weights

_LARGEST_HALF = 65504


@dataclass(frozen=True)
class Matrix:
    ref: TensorRef
    expert: int = 0

    @property
    def columns(self) -> int:
        return self.ref.tensor.shape4[0]

    @property
    def rows(self) -> range:
        return range(self.ref.tensor.shape4[1])

    def read(self, rows: range | None = None) -> Floats:
        return self._decode(self._bytes(rows or self.rows))

    def pick(self, rows: Iterable[int]) -> Floats:
        return self._decode(b"".join(self._bytes(range(row, row + 1)) for row in rows))

    def _bytes(self, rows: range) -> bytes:
        first = (self.expert * len(self.rows) + rows.start) * self.columns
        return self.ref.read(range(first, first + len(rows) * self.columns))

    def _decode(self, data: bytes) -> Floats:
        return dequantize_rows(data, self.ref.tensor.ggml_type, self.columns)


def check_weights(ref: TensorRef) -> None:
    """Before any of them reaches ggml's rounding, which may abort."""
    if ref.tensor.ggml_type not in (*FLOAT_TYPES, lib.PYKLS_Q8_0):
        return
    # A block's scale and offset are halves. Vectors stay floats.
    most = _LARGEST_HALF if ref.tensor.shape4[1] > 1 else np.finfo(np.float32).max
    for weights in weights_of(ref):
        if not -most <= weights.min() <= weights.max() <= most:
            raise unusable_weights(ref)


def round_plainly(weights: Floats, ggml_type: int, importance: Floats | None, pow2: bool) -> bytes:
    """As llama-quantize does, followed for `pow2` by what `pykls requantize` does."""
    stock = quantize_rows(weights, ggml_type, importance)
    if not pow2 or ggml_type not in ENCODED_TYPES:
        return stock
    output, job = bytearray(len(stock)), ffi.new("pykls_requantize_job *")
    job.count, job.type, job.output = weights.size, ggml_type, ffi.from_buffer(output)
    job.current = (ggml_type, ffi.from_buffer(stock))
    job.source = (lib.PYKLS_F32, ffi.from_buffer(weights))
    if importance is not None:
        shares = (importance / importance.max()).astype(np.float32)
        job.importance, job.row_length = ffi.from_buffer("float[]", shares), len(shares)
    if lib.pykls_requantize(job, ffi.new("pykls_squares *")) != lib.PYKLS_OK:
        raise ValueError("the weights are too large for power-of-two scales")
    return bytes(output)
