"""llama.cpp's log, of which we mostly want only the first error."""

import ctypes
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp

from pykls._native import ffi, lib
from pykls.backend.binding import address_of

_log_lock = threading.Lock()
_log_users = 0


def _swap_log_callback(expected: Any, replacement: Any) -> None:
    """A callback that the application set is left alone."""
    current, user_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.pointer(current), ctypes.pointer(user_data))
    if address_of(current) == address_of(expected):
        llama_cpp.llama_log_set(replacement, ctypes.c_void_p())


@contextmanager
def quiet_log() -> Iterator[None]:
    """Keep llama.cpp quiet, and its first error for `logged_cause`."""
    global _log_users
    stock = llama_cpp._logger.llama_log_callback
    ours = llama_cpp.llama_log_callback(
        int(ffi.cast("uintptr_t", ffi.addressof(lib, "pykls_log_record")))
    )
    lib.pykls_log_clear()
    with _log_lock:
        _log_users += 1
        _swap_log_callback(stock, ours)
    try:
        yield
    finally:
        with _log_lock:
            _log_users -= 1
            if not _log_users:
                _swap_log_callback(ours, stock)


@contextmanager
def full_log() -> Iterator[None]:
    logger = llama_cpp._logger.logger
    level = logger.level
    llama_cpp._logger.set_verbose(True)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Yield a list that gets every message. Whoever was listening still gets them too."""
    lines: list[str] = []
    before, user_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.pointer(before), ctypes.pointer(user_data))

    def record(level: int, text: bytes, _: Any) -> None:
        lines.append(text.decode(errors="replace"))
        before(level, text, user_data)

    callback = llama_cpp.llama_log_callback(record)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    try:
        yield lines
    finally:
        llama_cpp.llama_log_set(before, user_data)


def logged_cause() -> str:
    """To follow an error message: a colon and what llama.cpp said, if it said anything."""
    text = " ".join(ffi.string(lib.pykls_log_first_error()).decode(errors="replace").split())
    return ": " + re.sub(r"^\w+: ", "", text) if text else ""  # less the C function's name
