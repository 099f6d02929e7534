"""Builds exact mode's CUDA library, where there is an nvcc."""

import shutil
import subprocess
import sys
from pathlib import Path

NAME = "_cuda.so"
# The driver compiles this PTX for any GPU from Turing on. Without --fmad=false it would fuse.
_FLAGS = ("-O3", "-std=c++17", "--fmad=false", "-gencode", "arch=compute_75,code=compute_75")


def compile_command(output: Path) -> list[str] | None:
    """To run from the project's root."""
    nvcc = shutil.which("nvcc") if sys.platform == "linux" else None
    shared = ("-shared", "-Xcompiler=-fPIC", "-o", str(output))
    return [nvcc, *_FLAGS, *shared, "csrc/exact/cuda/engine.cu"] if nvcc else None


def build(folder: Path) -> None:
    """All else works without the library, so a failure here is only told."""
    (folder / NAME).unlink(missing_ok=True)
    command = compile_command(folder / NAME)
    if command is None or subprocess.run(command, check=False).returncode:
        cause = "nvcc failed" if command else "they need Linux and nvcc"
        print(f"pykls: exact mode gets no CUDA kernels: {cause}", file=sys.stderr)
