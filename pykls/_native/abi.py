"""Checks that llama.cpp's structs are laid out as csrc/pykls.h assumes."""

import ctypes
from typing import Any

from pykls._native import ffi, lib

_SAMPLER_HOOKS = ("name", "accept", "apply", "reset", "clone", "free")
_POINTER = ctypes.sizeof(ctypes.c_void_p)

Layout = list[tuple[str, int, int]]  # name, offset and size of each field


def unknown_layouts(binding: Any) -> list[str]:
    """The names of the structs in the ctypes `binding` that our C code would misread."""
    hooks = [(name, index * _POINTER, _POINTER) for index, name in enumerate(_SAMPLER_HOOKS)]
    table = _layout(binding, "llama_sampler_i")
    known = {
        "llama_token_data": _layout(binding, "llama_token_data") == _ours("pykls_candidate"),
        "llama_token_data_array": (
            _layout(binding, "llama_token_data_array") == _ours("pykls_candidates")
        ),
        "llama_sampler": (
            _layout(binding, "llama_sampler")
            == [("iface", 0, _POINTER), ("ctx", _POINTER, _POINTER)]
        ),
        "llama_sampler_i": (
            table[: len(hooks)] == hooks
            and ctypes.sizeof(binding.llama_sampler_i) <= lib.PYKLS_SAMPLER_SLOTS * _POINTER
        ),
    }
    return [name for name, matches in known.items() if not matches]


def _layout(binding: Any, name: str) -> Layout:
    struct = getattr(binding, name, None)
    names = [field[0] for field in getattr(struct, "_fields_", ())]
    return [(name, getattr(struct, name).offset, getattr(struct, name).size) for name in names]


def _ours(name: str) -> Layout:
    return [(name, field.offset, ffi.sizeof(field.type)) for name, field in ffi.typeof(name).fields]
