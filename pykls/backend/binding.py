"""llama-cpp-python's binding, and the ggml behind it.

Importing it refuses a version whose structs or hooks we do not know.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from gguf import GGMLQuantizationType

from pykls._native import abi, ffi
from pykls.gguf.header import BLOCKS

SUPPORTED_VERSION = "0.3.38"
PACKAGE_FOLDER = Path(llama_cpp.__file__).parent

_FUNCTIONS = (
    "llama_cpp._lib",
    "_logger.llama_log_callback",
    "llama_log_get",
    "llama_memory_seq_pos_min",
    "llama_model_n_swa",
    "llama_sampler_init",
    "llama_state_seq_get_data_ext",
)
_INSTANCE_ATTRIBUTES = ("_chat_handlers", "_logits_all", "_n_ctx", "_requires_eval", "_seed")
_PENALTIES_ARGUMENTS = 5
_CARD, _INTEGRATED = 1, 2  # of ggml_backend_dev_type


def _exists(dotted_name: str) -> bool:
    found: object = llama_cpp
    for name in dotted_name.split("."):
        found = getattr(found, name, None)
    return found is not None


def _unknown_hooks() -> list[str]:
    unknown = [name for name in _FUNCTIONS if not _exists(name)]
    penalties = getattr(llama_cpp, "llama_sampler_init_penalties", None)
    if len(getattr(penalties, "argtypes", ())) != _PENALTIES_ARGUMENTS:
        unknown.append("llama_sampler_init_penalties")
    return unknown


def _refuse(unknown: list[str]) -> None:
    if unknown:
        raise ImportError(
            f"pykls works with llama-cpp-python {SUPPORTED_VERSION}, but {llama_cpp.__version__} "
            f"is installed and differs in {', '.join(unknown)}; "
            f"run `pip install llama-cpp-python=={SUPPORTED_VERSION}`"
        )


_refuse(abi.unknown_layouts(llama_cpp) + _unknown_hooks())


def check_instance(llm: llama_cpp.Llama) -> None:
    _refuse([f"Llama.{name}" for name in _INSTANCE_ATTRIBUTES if not hasattr(llm, name)])


def address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _host_functions() -> Any:
    host = ffi.new("pykls_host *")
    for name, field in ffi.typeof("pykls_host").fields:
        function = getattr(llama_cpp.llama_cpp._lib, f"llama_{name}")
        setattr(host, name, ffi.cast(field.type, address_of(function)))
    return host


HOST = _host_functions()


def init() -> None:
    llama_cpp.llama_backend_init()


def ggml_address(name: str) -> int:
    """Of a function in the ggml that llama.cpp runs on, or 0."""
    libraries = [llama_cpp.llama_cpp._lib]
    if sys.platform == "win32":  # where a library does not answer for those it depends on
        folder = Path(libraries[0]._name).parent
        libraries = [ctypes.CDLL(str(folder / f"{each}.dll")) for each in ("ggml-base", "ggml")]
    found = (getattr(library, f"ggml_{name}", None) for library in libraries)
    return next((address_of(function) or 0 for function in found if function), 0)


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    address = ggml_address(name)
    _refuse([] if address else [f"ggml_{name}"])
    return ctypes.CFUNCTYPE(result, *arguments)(address)


class Gpu(NamedTuple):
    name: str
    free_bytes: int


def gpus() -> list[Gpu]:
    """Those that llama.cpp would use: the cards, or else the integrated ones."""
    llama_cpp.llama_backend_init()
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    found: dict[int, list[Gpu]] = {_CARD: [], _INTEGRATED: []}
    for index in range(ggml("backend_dev_count", size)()):
        device = ggml("backend_dev_get", pointer, size)(index)
        if (kind := ggml("backend_dev_type", ctypes.c_int, pointer)(device)) in found:
            free, total = size(), size()
            memory = ggml("backend_dev_memory", None, pointer, pointer, pointer)
            memory(device, ctypes.byref(free), ctypes.byref(total))
            name = ggml("backend_dev_description", ctypes.c_char_p, pointer)(device)
            found[kind].append(Gpu(name.decode(errors="replace"), free.value))
    return found[_CARD] or found[_INTEGRATED]


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_length", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.c_void_p),
    )


def row_decoder(ggml_type: int) -> int:
    """The address of ggml's function that turns a row of this type into floats; 0 for F32."""
    if ggml_type == GGMLQuantizationType.F32:
        return 0
    block = BLOCKS.get(ggml_type)
    if block and ggml_type < llama_cpp.GGML_TYPE_COUNT:
        traits = ggml("get_type_traits", ctypes.POINTER(_TypeTraits), ctypes.c_int)(ggml_type)[0]
        if (traits.block_length, traits.block_bytes) == block and traits.to_float:
            return int(traits.to_float)
    raise ValueError(f"this ggml cannot read an output matrix of type {ggml_type}")
