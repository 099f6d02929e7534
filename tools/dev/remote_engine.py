"""An engine in another process, whose memory is as far from ours as a GPU's."""

import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from pykls._native import Handle, ffi, lib
from pykls.exact.device import ExactDevice
from pykls.exact.engines import check_engine

_ALLOCATE, _RELEASE, _WRITE, _READ, _FILL, _RUN = range(6)


@contextmanager
def using(engine: Handle) -> Iterator[None]:
    """For models in exact mode, which must be closed before this ends."""
    check_engine(engine)
    with patch("pykls.exact.device.device_named", return_value=ExactDevice(engine)):
        yield


@contextmanager
def remote_engine(command: Sequence[str]) -> Iterator[Handle]:
    """`command` runs remote_engine.c."""
    process: Any
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(code: int, at: Handle, size: int, value: int = 0, data: Handle = None) -> int:
            process.stdin.write(
                struct.pack("<4Q", code, int(ffi.cast("uintptr_t", at)), size, value)
            )
            if code in (_WRITE, _RUN):
                process.stdin.write(
                    ffi.buffer(data, size * (lib.pykls_step_bytes() if code == _RUN else 1))
                )
            process.stdin.flush()
            if code == _READ:
                process.stdout.readinto(ffi.buffer(data, size))
            return int.from_bytes(process.stdout.read(8), "little")

        def release(at: Handle) -> None:
            ask(_RELEASE, at, 0)

        hooks: dict[str, Any] = {
            "allocate": lambda size: ffi.cast("void *", ask(_ALLOCATE, 0, size)),
            "release": release,
            "write": lambda at, data, size: ask(_WRITE, at, size, data=data),
            "read": lambda data, at, size: ask(_READ, at, size, data=data),
            "fill": lambda at, value, size: ask(_FILL, at, size, value),
            "run": lambda _, steps, count: ask(_RUN, 0, count, data=steps),
        }
        types = {name: field.type for name, field in ffi.typeof("pykls_engine").fields}
        fields: dict[str, Any] = {
            name: ffi.callback(types[name], hook) for name, hook in hooks.items()
        }
        fields["name"] = ffi.new("char[]", process.stdout.readline().strip())
        yield ffi.new("pykls_engine *", fields)
