"""The child process in which llama.cpp quantizes, since nothing can interrupt its one long call."""

import ctypes
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from typing import Any

import llama_cpp


def _end_with_parent() -> None:
    os.read(0, 1)  # the input ends only when the parent is gone, however it went
    os._exit(1)


def _listed(struct: Any, rows: Sequence[tuple[Any, ...]]) -> Any:
    """With an empty entry at the end."""
    return (struct * (len(rows) + 1))(*rows)


def main() -> None:
    source, target, settings, overrides, importance = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    params = llama_cpp.llama_model_quantize_default_params()
    for name, value in settings.items():
        setattr(params, name, value)
    params.tt_overrides = _listed(
        llama_cpp.llama_model_tensor_override, [(each.encode(), kind) for each, kind in overrides]
    )
    if importance is not None:
        floats = ctypes.POINTER(ctypes.c_float)
        rows = [(name.encode(), a.ctypes.data_as(floats), a.size) for name, a in importance.items()]
        params.imatrix = _listed(llama_cpp.llama_model_imatrix_data, rows)
    sys.exit(llama_cpp.llama_model_quantize(source, target, ctypes.byref(params)))
