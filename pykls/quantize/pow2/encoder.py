"""The C encoders, on one piece of a tensor."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pykls._native import ffi, lib
from pykls.gguf.header import data_bytes
from pykls.gguf.shards import TensorRef

Shares = NDArray[np.float32]  # how much each column matters

ENCODED_TYPES = (
    *(Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K),
    *(Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.IQ4_NL),
)
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)


@dataclass(frozen=True)
class ErrorSums:
    """Sums over some weights: of their squares, and of their squared errors."""

    count: int = 0
    weights: float = 0.0
    before: float = 0.0
    after: float = 0.0

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.count + other.count,
            self.weights + other.weights,
            self.before + other.before,
            self.after + other.after,
        )

    def scaled_to(self, count: int) -> "ErrorSums":
        factor = count / self.count
        return ErrorSums(count, factor * self.weights, factor * self.before, factor * self.after)


def encode(
    current: TensorRef,
    source: TensorRef | None,
    span: range,
    new_type: int,
    importance: Shares | None,
) -> tuple[bytearray, ErrorSums]:
    """Releases the GIL. Without a source the errors are estimates, from the size of the steps."""
    output = bytearray(data_bytes(new_type, len(span)))
    job, squares = ffi.new("pykls_requantize_job *"), ffi.new("pykls_squares *")
    job.count, job.type, job.output = len(span), new_type, ffi.from_buffer(output)
    old = ffi.from_buffer(current.read(span))
    job.current = (current.tensor.ggml_type, old)
    if source:
        original = ffi.from_buffer(source.read(span))
        job.source = (source.tensor.ggml_type, original)
    if importance is not None:
        job.importance = ffi.from_buffer("float[]", importance)
        job.row_length, job.first_column = len(importance), span.start % len(importance)

    status = lib.pykls_requantize(job, squares)
    if status == lib.PYKLS_BAD_ARGUMENT:
        raise RuntimeError(f"{current.name} cannot be encoded as {Type(new_type).name}")
    if status != lib.PYKLS_OK:
        raise unusable_weights(source if source and status == lib.PYKLS_BAD_SOURCE else current)
    # The old rounding and the new are independent, so their squares add.
    after = squares.after if source else squares.after + squares.before
    return output, ErrorSums(len(span), squares.weights, squares.before, after)


def unusable_weights(ref: TensorRef) -> ValueError:
    return ValueError(
        f"{ref.name} in {ref.path} holds NaN, infinite or absurdly large weights; "
        "download or convert that file again"
    )


def float_weights(ref: TensorRef, span: range) -> NDArray[np.floating]:
    data, kind = ref.read(span), ref.tensor.ggml_type
    if kind == Type.BF16:
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f2" if kind == Type.F16 else "<f4")
