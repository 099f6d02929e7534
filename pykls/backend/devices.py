"""The devices of this build of llama.cpp, and which arithmetic they run a model in."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from pykls.backend.binding import ggml, init
from pykls.gguf.arithmetic import Arithmetic

CPU, CARD, INTEGRATED, ACCELERATOR = range(4)  # ggml_backend_dev_type
_POINTER = ctypes.c_void_p


class Gpu(NamedTuple):
    name: str
    free_bytes: int
    id: str = ""  # such as CUDA0
    backend: str = ""
    kind: int = CARD
    bus_id: bytes | None = None
    address: int = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.free_bytes / 2**30:.1f} GiB free)"


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("caps", ctypes.c_byte * 256),  # with room for a later ggml's
    )


def devices() -> list[Gpu]:
    """All but the CPU."""
    init()
    found = []
    for at in range(ggml("backend_dev_count", ctypes.c_size_t)()):
        device, told = ggml("backend_dev_get", _POINTER, ctypes.c_size_t)(at), _Properties()
        ggml("backend_dev_get_props", None, _POINTER, _POINTER)(device, ctypes.byref(told))
        if told.type != CPU:
            registry = ggml("backend_dev_backend_reg", _POINTER, _POINTER)(device)
            backend = ggml("backend_reg_name", ctypes.c_char_p, _POINTER)(registry).decode()
            name, id_ = told.description.decode(errors="replace"), told.name.decode()
            found.append(
                Gpu(name, told.memory_free, id_, backend, told.type, told.device_id, device)
            )
    return found


def gpus() -> list[Gpu]:
    """Those that llama.cpp would use, in its order: RPC servers, then cards or integrated GPUs."""
    found = devices()
    cards: dict[bytes | str, Gpu] = {}  # two backends may see the same one
    for each in found:
        if each.kind == CARD and each.backend != "RPC":
            cards.setdefault(each.bus_id or each.id, each)
    integrated = [each for each in found if each.kind == INTEGRATED]
    local = cards.values() or [gpu for gpu in integrated if gpu.backend == integrated[0].backend]
    return [*(each for each in found if each.backend == "RPC"), *local]


def devices_named(ids: Sequence[str]) -> list[Gpu]:
    known = {each.id.lower(): each for each in devices()}
    for each in ids:
        if each.lower() not in known:
            choices = ", ".join(f"{gpu.id} ({gpu.name})" for gpu in known.values()) or "no GPU"
            raise ValueError(f"there is no device {each!r}; llama.cpp finds {choices}")
    return [known[each] for each in dict.fromkeys(map(str.lower, ids))]


def device_types() -> set[int]:
    init()
    device = ggml("backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    type_of = ggml("backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    return {type_of(device(at)) for at in range(ggml("backend_dev_count", ctypes.c_size_t)())}


def backend_api_version() -> int:
    """Of the private interface between ggml and its devices: the first field of a registry."""
    init()
    registry = ggml("backend_reg_get", ctypes.POINTER(ctypes.c_int), ctypes.c_size_t)
    return int(registry(0)[0]) if ggml("backend_reg_count", ctypes.c_size_t)() else 0


def has_accelerator() -> bool:
    """Such as BLAS, which joins every context and takes its large batches."""
    return ACCELERATOR in device_types()


def has_gpu() -> bool:
    return bool(device_types() - {CPU, ACCELERATOR})


def arithmetic_of(may_use_gpu: bool, exact: bool = False) -> Arithmetic:
    """Of all backends, only the CPU's is known to round activations in every quantized matmul."""
    if exact:
        return Arithmetic.FLOAT
    is_mixed = has_accelerator() or (may_use_gpu and has_gpu())
    return Arithmetic.MIXED if is_mixed else Arithmetic.INT8
