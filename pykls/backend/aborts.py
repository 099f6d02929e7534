"""ggml ends the process on some failures, such as a lost RPC server, but first lets us speak."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pykls.backend import rpc
from pykls.backend.binding import ggml, ggml_address

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


@contextmanager
def on_abort(act: Callable[[str], object]) -> Iterator[None]:
    """`act` gets the cause, on any thread. The innermost comes first, as if the stack unwound."""
    if not ggml_address("set_abort_callback"):
        yield
        return

    def callback(message: bytes) -> None:
        cause = f"llama.cpp aborted: {message.decode(errors='replace')}"
        if b"RPC server" in message:
            cause = f"the RPC server at {' or '.join(sorted(rpc.added))} crashed or hung up"
        act(cause)
        if outer:
            _Callback(outer)(message)

    swap = ggml("set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)
    outer = swap(_kept_alive := _Callback(callback))
    try:
        yield
    finally:
        swap(outer)
