"""Copies tensors out of a graph while llama.cpp computes it."""

import ctypes
import re
from collections.abc import Callable

import llama_cpp
import numpy as np

from pykls.backend.arrays import Logits
from pykls.backend.binding import ggml

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


def capturing(names: str, receive: Callable[[str, Logits], None]) -> object:
    """A `cb_eval` that hands over the float tensors whose names match, flat."""
    wanted = re.compile(names)
    name_of = ggml("get_name", ctypes.c_char_p, _POINTER)
    count_of = ggml("nelements", ctypes.c_int64, _POINTER)
    read = ggml("backend_tensor_get", None, _POINTER, _POINTER, _SIZE, _SIZE)
    bytes_of = ggml("nbytes", _SIZE, _POINTER)

    def observe(tensor: int, is_asking: bool, _: object) -> bool:
        name = name_of(tensor).decode(errors="replace")
        if is_asking:
            return bool(wanted.fullmatch(name)) and bytes_of(tensor) == 4 * count_of(tensor)
        values = np.empty(count_of(tensor), dtype=np.float32)
        read(tensor, values.ctypes.data, 0, values.nbytes)
        receive(name, values)
        return True

    return llama_cpp.ggml_backend_sched_eval_callback(observe)
