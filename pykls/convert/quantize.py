"""Stock quantization, by the installed ggml."""

import os
import subprocess
import sys
from pathlib import Path

from gguf import LlamaFileType

from pykls.backend.binding import PACKAGE_FOLDER

FLOAT_TYPES = ("F32", "F16")
# The types that ggml makes without an importance matrix.
QUANTIZED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
TYPES = (*FLOAT_TYPES, "BF16", *QUANTIZED_TYPES)
_POW2_TYPES = tuple(name for name in QUANTIZED_TYPES if name != "IQ4_XS")

_QUANTIZER = """
import ctypes, os, sys, threading
# The input ends only when the parent is gone, however it went.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
import llama_cpp
source, target, file_type = map(os.fsencode, sys.argv[1:])
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = int(file_type)
sys.exit(llama_cpp.llama_model_quantize(source, target, ctypes.byref(settings)))
"""


def checked_type(name: str, pow2: bool = False) -> str:
    types, how = (_POW2_TYPES, " with --pow2") if pow2 else (TYPES, "")
    if name.upper() not in types:
        raise ValueError(f"cannot convert to {name}{how}; the types are {', '.join(types)}")
    return name.upper()


def file_type(name: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]


def quantize(source: Path, target: Path, type_name: str) -> None:
    """Runs in a child process, since nothing can interrupt ggml's one long call."""
    arguments = [str(source.absolute()), str(target.absolute()), str(int(file_type(type_name)))]
    lifeline = os.pipe()
    try:
        result = subprocess.run(
            [sys.executable, "-c", _QUANTIZER, *arguments],
            # The child must import our llama_cpp, and nothing from the user's folder.
            cwd=target.parent,
            env=os.environ | {"PYTHONPATH": str(PACKAGE_FOLDER.parent)},
            stdin=lifeline[0],
            capture_output=True,
            text=True,
            errors="replace",
        )
    finally:
        for end in lifeline:
            os.close(end)
    if result.returncode:
        # ggml does not say why a write failed. If the disk is to blame, this fails too, and says.
        with target.open("ab") as file:
            file.write(bytes(2**20))
        last_line = ["it was killed", *result.stderr.strip().splitlines()][-1]
        raise RuntimeError(f"ggml could not quantize to {type_name}: {last_line}")
