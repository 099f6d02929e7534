"""This CPU: its cores, and which llama-cpp-python builds die on it with "Illegal instruction"."""

import os
import re
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

_REBUILD = "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python=={version}"
_NO_AMX = "-mno-amx-tile -mno-amx-int8 -mno-amx-bf16"
# From ggml's name for an instruction set to Linux's.
_CPU_FLAGS = {
    "AVX": "avx",
    "AVX2": "avx2",
    "FMA": "fma",
    "F16C": "f16c",
    "BMI2": "bmi2",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512f",
    "AVX512_VBMI": "avx512vbmi",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
}


@cache
def cpu_flags() -> frozenset[str]:
    """The instruction sets of an x86 CPU under Linux. Empty elsewhere."""
    try:
        description = Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace")
    except OSError:
        return frozenset()
    listed = re.search(r"^flags\s*:(.*)$", description, re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())


def check_build(system_info: str, version: str) -> bool:
    """Raise if this CPU cannot run the build. Return whether its AMX kernels must stay unused."""
    built_for = set(re.findall(r"(\w+) = 1\b", system_info))
    flags = cpu_flags()
    rebuild = _REBUILD.format(version=version)
    if "amx_tile" in flags:
        rebuild = f'CFLAGS="{_NO_AMX}" CXXFLAGS="{_NO_AMX}" {rebuild}'
    lacking = [name for name, flag in _CPU_FLAGS.items() if name in built_for and flag not in flags]
    if flags and lacking:
        raise RuntimeError(
            f"llama-cpp-python was built for {', '.join(lacking)}, which this CPU lacks, and would "
            f'die with "Illegal instruction"; rebuild it here: {rebuild}'
        )
    # Some compilers drop the set-up of AMX's tiles, and only the crash tells which.
    uses_amx = "AMX_INT8" in built_for and "amx_tile" in flags
    if not uses_amx or os.environ.get("PYKLS_AMX") == "1":
        return False
    warnings.warn(
        'this llama-cpp-python has AMX kernels, which can die with "Illegal instruction", so pykls '
        f"leaves them off; set PYKLS_AMX=1 if yours work, or rebuild without them: {rebuild}",
        RuntimeWarning,
        stacklevel=2,
    )
    return True


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """llama.cpp's default for decoding. Where the system does not tell, half of the cores."""
    try:
        lists = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings")
        count = _performance_cores("physical") or len({each.read_text() for each in lists})
    except OSError:
        count = 0
    return min(count or max(usable_cores() // 2, 1), usable_cores())


def prompt_cores() -> int:
    return _performance_cores("logical") or usable_cores()


@cache
def _performance_cores(kind: str) -> int:
    """Of a Mac, where every step would wait for a thread on an efficiency core. Elsewhere 0."""
    if sys.platform == "darwin":
        for name in (f"hw.perflevel0.{kind}cpu", f"hw.{kind}cpu"):
            told = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout
            if told.strip().isdigit():
                return int(told)
    return 0
