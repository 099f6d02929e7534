"""What this machine has, by the standard library alone."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def describe_cpu() -> str:
    """Its model and its instruction sets."""
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    lines = _read("/proc/cpuinfo").splitlines()
    wanted = ("model name", "flags", "Features", "CPU part")
    found = sorted({line for line in lines if line.startswith(wanted)})
    return "\n".join(found) if lines else platform.processor()


def nvidia_cards() -> list[str]:
    """Their compute capabilities, as in 86; or "native", if the driver is too old to tell."""

    def ask(*arguments: str) -> str:
        try:
            return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return ""

    if not re.search(r"(?m)^GPU \d", ask("-L")):
        return []
    listed = ask("--query-gpu=compute_cap", "--format=csv,noheader")
    found = {major + minor for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", listed)}
    return sorted(found) or ["native"]


def available_memory() -> int | None:
    """In bytes, within any container's limit. Where only the total is known, that."""
    limits = [int(text) for text in map(_read, _CONTAINER_LIMITS) if text.strip().isdigit()]
    found = re.search(r"MemAvailable: +(\d+) kB", _read("/proc/meminfo"))
    if found:
        limits.append(int(found[1]) * 1024)
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((limit for limit in limits if limit > 0), default=None)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="ascii", errors="replace")
    except OSError:
        return ""
