"""Runs a command with a stand-in for a GPU: llama.cpp's RPC device, served on loopback.

python -m tools.dev.device.stand_in python -m pytest tests/gpu/test_gpu.py

Only the RPC backend, its server and ggml's list of backends are compiled. The other libraries are
those of the installed llama-cpp-python. It needs Linux.
"""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from tools.dev.bootstrap import ROOT
from tools.dev.first_start import llama_wheel
from tools.dev.first_start.jobs import Jobs, SetUpError

WORK = ROOT / "build/stand-in"
_LIBRARIES = "LLAMA_CPP_LIB_PATH"
_SERVER = "ggml-rpc-server"
_START_SECONDS = 30
_PR_SET_PDEATHSIG = 1


def is_on() -> bool:
    """Whether this process runs under `main`."""
    return _LIBRARIES in os.environ and Path(os.environ[_LIBRARIES], _SERVER).is_file()


@contextmanager
def served(threads: int = 1) -> Iterator[str]:
    """The address of a new server. Each serves one process at a time."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    program = Path(os.environ[_LIBRARIES], _SERVER)
    command = [str(program), "-H", host, "-p", str(port), "-t", str(threads)]
    # It must not outlive a client that aborts.
    tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=tie) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _listens(host, port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"`{' '.join(command)}` did not start to listen")
                time.sleep(0.05)
            yield f"{host}:{port}"
        finally:
            server.kill()


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def build(jobs: Jobs) -> Path:
    """A folder of libraries for llama-cpp-python, with the server among them."""
    package = distribution("llama-cpp-python")
    work = WORK / package.version
    installed, folder = Path(str(package.locate_file("llama_cpp/lib"))), work / "lib"
    folder.mkdir(parents=True, exist_ok=True)
    # Copies, since a link would find the installed libggml beside its target. The loader takes the
    # name that libllama asks for, and ctypes the plain one.
    for name in ("llama", "ggml-base", "ggml-cpu"):
        for library in installed.glob(f"lib{name}.so*"):
            (folder / library.name).unlink(missing_ok=True)
            shutil.copy(library, folder)
    if (folder / _SERVER).is_file():
        return folder

    jobs.say("Building llama.cpp's RPC backend and server, once.")
    source = llama_wheel.fetch_source(jobs, Path(sys.executable), work) / "vendor/llama.cpp"
    ggml = source / "ggml/src"
    soname = min((each.name for each in installed.glob("libggml.so.*")), key=len)
    backend = [ggml / f"ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    registry = [ggml / f"ggml-backend-{name}.cpp" for name in ("reg", "dl")]
    compiler = (*llama_wheel.compiler(), "-std=c++17", "-DNDEBUG", "-DGGML_USE_CPU")
    compiler += ("-DGGML_USE_RPC", f"-I{source / 'ggml/include'}", f"-I{ggml}")
    linked = (f"-L{folder}", "-lggml-cpu", "-lggml-base", "-ldl", "-pthread", "-Wl,-rpath,$ORIGIN")
    shared = ("-O2", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", folder / soname)
    jobs.run("build the RPC backend", *compiler, *shared, *backend, *registry, *linked)
    server = (source / "tools/rpc/rpc-server.cpp", folder / soname, "-o", work / _SERVER)
    jobs.run("build the RPC server", *compiler, *server, *linked)
    (work / _SERVER).replace(folder / _SERVER)
    shutil.rmtree(work / "source")
    return folder


def main() -> None:
    if len(sys.argv) < 2 or sys.platform != "linux":
        sys.exit(__doc__)
    try:
        os.environ[_LIBRARIES] = str(build(Jobs()))
    except SetUpError as error:
        sys.exit(error.report())
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
