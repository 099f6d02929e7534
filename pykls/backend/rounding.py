"""ggml's own rounding of weights, and its way back to floats. Both release the GIL."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import DTypeLike, NDArray

from pykls.backend.arrays import Floats
from pykls.backend.binding import ggml, ggml_address, row_decoder
from pykls.gguf.header import BLOCKS, data_bytes
from pykls.gguf.shards import TensorRef

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_DECODER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _POINTER, _COUNT)
_CASTS = {("<f4", "<f2"): "cpu_fp32_to_fp16", ("<f2", "<f4"): "cpu_fp16_to_fp32"}


def as_type(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """With NumPy's bits, in C order. For F16, ggml uses instructions that NumPy does not."""
    name = _CASTS.get((values.dtype.str, np.dtype(dtype).str))
    if not (name and ggml_address(name)):  # a build may load its CPU backend on the side
        return np.ascontiguousarray(values, dtype)
    values, result = np.ascontiguousarray(values), np.empty(values.shape, dtype)
    ggml("cpu_init", None)()
    ggml(name, None, _POINTER, _POINTER, _COUNT)(
        values.ctypes.data, result.ctypes.data, values.size
    )
    return result


def quantize_rows(weights: Floats, ggml_type: int, importance: Floats | None) -> bytes:
    """The weights must be finite, and any importance positive."""
    if importance is None and ggml("quantize_requires_imatrix", ctypes.c_bool, ctypes.c_int)(
        ggml_type
    ):
        importance = np.ones(weights.shape[1], np.float32)  # or ggml would abort
    weights = np.ascontiguousarray(weights, np.float32)
    output = ctypes.create_string_buffer(data_bytes(ggml_type, weights.size))
    shares = None if importance is None else np.ascontiguousarray(importance, np.float32)
    arguments = (ctypes.c_int, _POINTER, _POINTER, _COUNT, _COUNT, _COUNT, _POINTER)
    ggml("quantize_chunk", ctypes.c_size_t, *arguments)(
        *(ggml_type, weights.ctypes.data, output, 0, *weights.shape),
        None if shares is None else shares.ctypes.data,
    )
    return output.raw


def dequantize_rows(data: bytes, ggml_type: int, columns: int) -> Floats:
    if ggml_type == GGMLQuantizationType.F32:
        return np.frombuffer(data, np.float32).reshape(-1, columns)
    weights = np.empty((len(data) // data_bytes(ggml_type, columns), columns), np.float32)
    _DECODER(row_decoder(ggml_type))(data, weights.ctypes.data, weights.size)
    return weights


def weights_of(ref: TensorRef) -> Iterator[Floats]:
    """All of them, a chunk at a time."""
    try:
        row_decoder(kind := ref.tensor.ggml_type)
    except ValueError:
        raise ValueError(
            f"ggml cannot read {ref.name}, of the type {ref.tensor.type_name}"
        ) from None
    for data in ref.chunks():
        yield dequantize_rows(data, kind, BLOCKS[kind][0])
