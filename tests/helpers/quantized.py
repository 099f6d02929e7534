"""Small GGUF files of any tensor types, quantized by ggml itself."""

import ctypes
import struct

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pykls.backend.binding import ggml

_quantize_chunk = ggml(
    "quantize_chunk",
    *(ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p),
    *(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p),
)


def random_weights(*shape, seed=0):
    return (0.05 * np.random.default_rng(seed).standard_t(8, shape)).astype(np.float32)


def stock_bytes(weights, kind, importance=None):
    data = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), dtype=np.uint8)
    columns = weights.shape[-1]
    shares = None if importance is None else importance.ctypes.data
    rows = weights.size // columns
    _quantize_chunk(kind, weights.ctypes.data, data.ctypes.data, 0, rows, columns, shares)
    return data


def write_tensors(path, tensors, alignment=None, keys=(), **writer_options):
    """`tensors` maps names to pairs of weights and a type's name."""
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key in keys:
        writer.add_string(key, "a value")
    for name, (weights, kind) in tensors.items():
        data = weights if weights.dtype == np.uint8 else stock_bytes(weights, Type[kind])
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_pair(folder, tensors, source_type="F32", **options):
    """A quantized file, and its source."""
    floats = {name: (weights, source_type) for name, (weights, _) in tensors.items()}
    model = write_tensors(folder / "model.gguf", tensors, **options)
    return model, write_tensors(folder / "source.gguf", floats)


def read_weights(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def write_importance(path, entries):
    """In llama-imatrix's GGUF format, or for any other suffix, its older one."""
    if path.suffix == ".gguf":
        tensors = {}
        for name, values in entries.items():
            tensors[f"{name}.in_sum2"] = (7 * values, "F32")
            tensors[f"{name}.counts"] = (np.full((len(values), 1), 7, np.float32), "F32")
        return write_tensors(path, tensors)
    data = struct.pack("<i", len(entries))
    for name, values in entries.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 7, values.size)
        data += (7 * values).tobytes()
    path.write_bytes(data + struct.pack("<ii4s", 7, 4, b"text"))
    return path
