"""llama-cpp-python's binding, and the ggml behind it.

Importing it refuses a build that does not fit, whatever its version number.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType

from pykls._native import ffi
from pykls.backend import interface, probe
from pykls.gguf.header import BLOCKS

OLDEST_VERSION, TESTED_VERSION = "0.3.35", "0.3.38"
REINSTALL = (
    "run `pip install --force-reinstall --no-cache-dir --no-deps "
    f"llama-cpp-python=={TESTED_VERSION}`, with your CMAKE_ARGS if it is a GPU build"
)
_NAMES_SHOWN = 5

try:
    import llama_cpp
except (AttributeError, OSError, RuntimeError) as error:  # a function or a library is missing
    raise ImportError(f"llama-cpp-python cannot load its library ({error}); {REINSTALL}") from error

VERSION = str(getattr(llama_cpp, "__version__", "build"))


def refuse(differences: list[str]) -> None:
    """Raises ImportError if there are any."""
    if differences:
        more = len(differences) - _NAMES_SHOWN
        named = ", ".join(differences[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        raise ImportError(
            f"pykls works with llama-cpp-python {OLDEST_VERSION} to {TESTED_VERSION} and builds "
            f"like them, but the installed {VERSION} differs in {named}; {REINSTALL}"
        )


refuse(probe.differences(llama_cpp))


def check_class() -> None:
    refuse(probe.class_differences(llama_cpp.Llama))


def check_instance(llm: llama_cpp.Llama) -> None:
    refuse([f"Llama.{n}" for n in interface.LLAMA_ATTRIBUTES.split() if not hasattr(llm, n)])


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
    refuse([] if address else [f"ggml_{name}"])
    return ctypes.CFUNCTYPE(result, *arguments)(address)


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
