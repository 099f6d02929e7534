"""The C core, as declared in csrc/pykls.h."""

import os
from collections.abc import Callable
from typing import Any

from pykls._native._core import ffi, lib

__all__ = ["Handle", "ffi", "lib", "owned", "use_kernels"]

Handle = Any


def owned(handle: Handle, free: Callable[[Handle], None]) -> Handle:
    """Tie a new C object to the garbage collector. Callers have checked its settings."""
    if handle == ffi.NULL:
        raise MemoryError("pykls could not allocate its sampling state")
    return ffi.gc(handle, free)


def use_kernels(name: str | None) -> None:
    """Choose the kernels for objects made from now on. None picks the fastest."""
    if lib.pykls_kernels_use(name.encode() if name else ffi.NULL) != lib.PYKLS_OK:
        lib.pykls_kernels_use(ffi.NULL)
        usable = sorted({"portable", ffi.string(lib.pykls_kernels_name()).decode()})
        raise ImportError(f"PYKLS_KERNELS is {name!r}, but this CPU runs {' or '.join(usable)}")


use_kernels(os.environ.get("PYKLS_KERNELS"))
