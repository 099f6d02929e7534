"""Builds the cffi extension. setup.py runs this from the project's root."""

import os
import re
import sysconfig
from pathlib import Path

from cffi import FFI

_SOURCES = Path("csrc")

# A fused multiply-add rounds once where two operations round twice, so kernels would disagree.
if sysconfig.get_platform().startswith("win"):  # MSVC; a Python built by MinGW says "mingw"
    FLAGS, _LIBRARIES = ["/std:c11", "/O2", "/fp:strict"], []
else:
    FLAGS, _LIBRARIES = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-fast-math"], ["m"]
    # These change no value. Without them, GCC leaves loops with comparisons unvectorised.
    FLAGS += ["-fno-trapping-math", "-fno-math-errno"]
    # Python's own flags ask for debugging information, which slows the build.
    FLAGS += [] if "-g" in os.environ.get("CFLAGS", "") else ["-g0"]

ffibuilder = FFI()
ffibuilder.cdef(re.sub(r"(?m)^#.*$", "", (_SOURCES / "pykls.h").read_text(encoding="utf-8")))
ffibuilder.set_source(
    "pykls._native._core",
    '#include "pykls.h"',
    sources=sorted(path.as_posix() for path in _SOURCES.rglob("*.c")),
    depends=sorted(path.as_posix() for path in _SOURCES.rglob("*.h")),
    include_dirs=[_SOURCES.as_posix()],
    libraries=_LIBRARIES,
    extra_compile_args=FLAGS,
)
