"""Devices on other machines, through llama.cpp's RPC backend."""

import ctypes
import re
import threading

from pykls.backend.binding import REINSTALL, ggml, init
from pykls.backend.log import logged_cause, quiet_log

_POINTER, _TEXT = ctypes.c_void_p, ctypes.c_char_p
_WAIT_SECONDS = 10

added: set[str] = set()


def add_server(address: str) -> None:
    """Its devices join ggml's list, and it is ours until the process ends."""
    if address in added:
        return
    found = re.fullmatch(r"[\w.-]+:(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[1]) < 2**16:
        raise ValueError(f"an RPC server is HOST:PORT, as in 192.168.1.2:50052, got {address!r}")
    init()
    if not (backend := ggml("backend_reg_by_name", _POINTER, _TEXT)(b"RPC")):
        raise ValueError(
            "this llama-cpp-python has no RPC backend; add -DGGML_RPC=on to CMAKE_ARGS, and then "
            f"start with make again, or {REINSTALL}"
        )
    lookup = ggml("backend_reg_get_proc_address", _POINTER, _POINTER, _TEXT)
    add = ctypes.CFUNCTYPE(_POINTER, _TEXT)(lookup(backend, b"ggml_backend_rpc_add_server"))
    servers, causes = [], []

    def connect() -> None:
        if server := add(address.encode()):
            # llama.cpp hangs up when nothing is in use, and crashes if its next call fails.
            device = ggml("backend_reg_dev_get", _POINTER, _POINTER, ctypes.c_size_t)(server, 0)
            if ggml("backend_dev_init", _POINTER, _POINTER, _TEXT)(device, None):
                servers.append(server)
        causes.append(logged_cause())

    # llama.cpp would wait for ever, and deaf to Ctrl-C.
    with quiet_log():
        (thread := threading.Thread(target=connect, daemon=True)).start()
        thread.join(_WAIT_SECONDS)
    if not causes:
        raise TimeoutError(
            f"{address} did not answer in {_WAIT_SECONDS} seconds; it may be out of reach, no RPC "
            "server, or busy, since a server takes one client at a time"
        )
    if not servers:
        raise ConnectionError(f"cannot use the RPC server at {address}{causes[0]}")
    ggml("backend_register", None, _POINTER)(servers[0])
    added.add(address)
