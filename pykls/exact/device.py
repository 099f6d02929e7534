"""Our ggml device, and the settings that give it the whole of a model."""

import ctypes
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import llama_cpp

from pykls._native import Handle, ffi, lib
from pykls.backend import binding as _upstream
from pykls.exact.engines import current_cpu_engine, trusted_engine

# With any other values, llama.cpp would keep some nodes for other devices. Fused attention shows
# us the mask, and so which cells count.
FORCED_ARGUMENTS = {
    "n_gpu_layers": -1,
    "split_mode": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "tensor_split": None,
    "offload_kqv": True,
    "flash_attn": True,
}


def _address(pointer: Handle) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Device:
    def __init__(self, engine: Handle) -> None:
        lookup = ffi.callback(
            "pykls_lookup",
            lambda name: ffi.cast("void *", _upstream.ggml_address(ffi.string(name).decode())),
        )
        self._handle = lib.pykls_device_new(engine, lookup)
        if not self._handle:
            raise ValueError(
                "exact mode does not know this build of ggml; it works with the one in "
                f"llama-cpp-python {_upstream.SUPPORTED_VERSION}"
            )
        self._devices = (ctypes.c_void_p * 2)(_address(self._handle))
        self._every_tensor = ctypes.create_string_buffer(b".")
        buffers = _address(lib.pykls_device_buffer_type(self._handle))
        self._overrides = (ctypes.c_void_p * 4)(ctypes.addressof(self._every_tensor), buffers)

    def claim_model(self, params: llama_cpp.llama_model_params) -> None:
        lib.pykls_device_forget_refusal()
        params.devices = ctypes.addressof(self._devices)  # type: ignore[assignment]
        params.tensor_buft_overrides = ctypes.addressof(self._overrides)  # type: ignore[assignment]

    def claim_context(self, params: llama_cpp.llama_context_params) -> None:
        watch = _address(ffi.addressof(lib, "pykls_device_watch"))
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(watch)
        params.cb_eval_user_data = ctypes.c_void_p(_address(self._handle))


def raise_any_refusal() -> None:
    """To follow whatever made llama.cpp plan or run a graph."""
    if cause := ffi.string(lib.pykls_device_refusal()).decode(errors="replace"):
        lib.pykls_device_forget_refusal()
        raise ValueError(f"exact mode cannot run this model: {cause}")


@functools.cache
def device_named(name: str) -> Device:
    llama_cpp.llama_backend_init()
    return Device(trusted_engine(name))


def choose_device(arguments: Mapping[str, Any]) -> Device:
    """`arguments` are those of `llama_cpp.Llama`. A GPU takes all layers or none."""
    if arguments["n_gpu_layers"]:
        try:
            return device_named("cuda")
        except ValueError as error:
            warnings.warn(f"exact mode runs on the CPU, with the same bits: {error}", stacklevel=4)
    return device_named(current_cpu_engine())
