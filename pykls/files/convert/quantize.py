"""Stock quantization, by the installed ggml."""

import ctypes
import os
from pathlib import Path

import llama_cpp
from gguf import LlamaFileType

from pykls import _upstream

FLOAT_TYPES = ("F32", "F16")
# The types that ggml makes without an importance matrix.
QUANTIZED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
TYPES = (*FLOAT_TYPES, "BF16", *QUANTIZED_TYPES)


def checked_type(name: str) -> str:
    if name.upper() not in TYPES:
        raise ValueError(f"cannot convert to {name}; the types are {', '.join(TYPES)}")
    return name.upper()


def file_type(name: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]


def quantize(source: Path, target: Path, type_name: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = file_type(type_name)
    with _upstream.captured_log() as log:
        failed = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.byref(settings)
        )
    if failed:
        raise RuntimeError(f"ggml could not quantize to {type_name}: {log.cause()}")
