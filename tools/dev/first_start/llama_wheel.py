"""Builds llama-cpp-python for this CPU, and for an NVIDIA card if there is one.

The wheel is kept outside the checkout, under a name that depends on the CPU and on the build's
settings. Until it is whole, the source and the objects lie beside it, so that a build resumes.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tools.dev.first_start.jobs import Jobs, SetUpError
from tools.dev.first_start.locks import locked
from tools.dev.first_start.machine import available_memory, nvidia_cards

TESTED_VERSION = "0.3.38"
QUICK_BUILD = Path(__file__).with_name("quick_build.cmake")

# ggml's AMX kernels die with "Illegal instruction" under some compilers, such as gcc 12.2.
_NO_AMX = ("-mno-amx-tile", "-mno-amx-int8", "-mno-amx-bf16")
_BUILD_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_OLDEST_CMAKE = (3, 21)
_BYTES_FOR_A_COMPILER = 1_200_000_000
_JOBS = "CMAKE_BUILD_PARALLEL_LEVEL"
_SUBJECT = "llama.cpp"
_BACKEND_CHOICE = re.compile(r"GGML_(CUDA|HIP|MUSA|OPENCL|SYCL|VULKAN)\b")
# llama.cpp's web interface has paths too long for Windows, and pip unpacks what it downloads.
_PIP_WITHOUT_UI = """
import runpy, tarfile
members = tarfile.TarFile.getmembers
tarfile.TarFile.getmembers = lambda tar: [each for each in members(tar) if "/ui/" not in each.name]
runpy.run_module("pip", run_name="__main__")
"""
_NO_COMPILER = (
    "No C++ compiler found; install build-essential, Xcode's command line tools, or Visual "
    "Studio's Build Tools."
)
WITHOUT_CUDA = "CMAKE_ARGS=-DGGML_CUDA=off builds for the CPU alone."


def version() -> str:
    named = os.environ.get("PYKLS_LLAMA_VERSION") or TESTED_VERSION
    if not re.fullmatch(r"\d+\.\d+\.\d+", named):
        raise SetUpError(f"PYKLS_LLAMA_VERSION must be like {TESTED_VERSION}, got {named!r}.")
    return named


def requirement() -> str:
    series, _, patch = version().rpartition(".")
    return f"llama-cpp-python>={version()},<{series}.{int(patch) + 1}"


def wanted_cards() -> list[str]:
    """No card, if the user has chosen a backend."""
    return [] if _BACKEND_CHOICE.search(os.environ.get("CMAKE_ARGS", "")) else nvidia_cards()


def _toolkit_builds_for(card: str) -> bool:
    """An nvcc may lack cuBLAS, be older than the card, or refuse the host's compiler."""
    code = f"-arch=sm_{card}" if card.isdigit() else "-arch=native"
    command = ["nvcc", code, "-E", "-x", "cu", "-include", "cublas_v2.h", os.devnull]
    return (
        bool(shutil.which("nvcc")) and not subprocess.run(command, capture_output=True).returncode
    )


def cuda_arguments() -> list[str]:
    """Only for these cards, since each generation is a compilation of its own."""
    if not (cards := wanted_cards()) or not all(map(_toolkit_builds_for, cards)):
        return []
    codes = ";".join(f"{card}-real" if card.isdigit() else card for card in cards)
    return ["-DGGML_CUDA=on", f"-DCMAKE_CUDA_ARCHITECTURES={codes}", "-DGGML_CUDA_NCCL=off"]


def announcement() -> str:
    if cuda_arguments():
        return (
            "Building llama-cpp-python with CUDA, once. That takes about 7 minutes on 16 cores, "
            f"and far longer on a few. {WITHOUT_CUDA}"
        )
    usual = "Building llama-cpp-python, once. That takes a few minutes on two cores."
    advice = " Your NVIDIA card needs an nvcc on the PATH that has cuBLAS and knows the card."
    return usual + advice * bool(wanted_cards())


def build_variables(cpu: str) -> dict[str, str]:
    """For a native build without AMX. The user's own settings come last, and so count."""
    variables = {name: os.environ.get(name, "") for name in _BUILD_VARIABLES}
    if "amx_tile" in cpu.split() and _compiler_accepts(_NO_AMX):
        for name in ("CFLAGS", "CXXFLAGS"):
            variables[name] = " ".join([*_NO_AMX, *variables[name].split()])
    arguments = ["-DGGML_NATIVE=ON", "-DLLAVA_BUILD=off", *cuda_arguments()]
    arguments.append(os.environ.get("CMAKE_ARGS", ""))
    variables["CMAKE_ARGS"] = " ".join(arguments).strip()
    return {name: value for name, value in variables.items() if value}


def compiler() -> list[str]:
    for command in (os.environ.get("CXX", "").split(), ["c++"], ["g++"], ["clang++"]):
        if command and shutil.which(command[0]):
            return command
    raise SetUpError(_NO_COMPILER)


def _compiler_accepts(flags: tuple[str, ...]) -> bool:
    """One that is older than AMX refuses the flags, and has no need of them."""
    command = [*compiler(), *flags, "-E", "-x", "c++", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def wheel_folder(requirement: str, cpu: str, variables: dict[str, str]) -> Path:
    shared_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pykls")
    cache = Path(os.environ.get("PYKLS_CACHE") or shared_cache).expanduser().absolute()
    system = [sys.platform, platform.machine(), *platform.libc_ver(), platform.mac_ver()[0]]
    return cache / "wheels" / digest([requirement, cpu, *system, repr(variables)])


def digest(parts: list[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def wheel_in(folder: Path) -> Path | None:
    return next(folder.glob("*.whl"), None)


def build_tools() -> list[str]:
    """The packages that `build` needs. Raises if the machine has no compiler."""
    if os.name != "nt":
        compiler()
    tools = ["scikit-build-core>=0.10"]
    tools += [] if shutil.which("ninja") else ["ninja"]
    return tools + ([] if _cmake_version() >= _OLDEST_CMAKE else ["cmake>=3.21"])


def _cmake_version() -> tuple[int, ...]:
    if not shutil.which("cmake"):
        return ()
    printed = subprocess.run(["cmake", "--version"], capture_output=True, text=True).stdout
    return tuple(int(number) for number in re.findall(r"\d+", printed)[:2])


def build(jobs: Jobs, python: Path, folder: Path, variables: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "lock", jobs):
        if wheel_in(folder):
            return
        work = folder / "unfinished"
        source = fetch_source(jobs, python, work)
        try:
            _compile_in_either_way(jobs, python, source, variables)
        except SetUpError as error:
            if any("CMAKE_CXX_COMPILER not set" in line for line in error.log):
                shutil.rmtree(work / "build", ignore_errors=True)  # or CMake would not look again
                raise SetUpError(_NO_COMPILER) from None
            hint = f"The next run resumes it, unless you delete {work}"
            hint += f"\n{WITHOUT_CUDA}" if cuda_arguments() else ""
            raise SetUpError(f"{error} {hint}", error.log) from None
        for wheel in work.glob("wheel/*.whl"):
            wheel.replace(folder / wheel.name)
        shutil.rmtree(work, ignore_errors=True)
    jobs.finish(_SUBJECT)


def fetch_source(jobs: Jobs, python: Path, work: Path) -> Path:
    source, scratch = work / "source", work / "download"
    if not source.is_dir():
        jobs.show(_SUBJECT, "fetching")
        shutil.rmtree(scratch, ignore_errors=True)
        options = ("--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
        command = (python, "-c", _PIP_WITHOUT_UI, "download", *options, "-d", scratch)
        jobs.run("fetch llama-cpp-python", *command, requirement())
        with tarfile.open(next(scratch.iterdir())) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from 3.10.12 on
            archive.extractall(scratch, (each for each in archive if "/ui/" not in each.name))
        next(scratch.glob("*/pyproject.toml")).parent.rename(source)
        shutil.rmtree(scratch)
    return source


def _compile_in_either_way(
    jobs: Jobs, python: Path, source: Path, variables: dict[str, str]
) -> None:
    try:
        _compile(jobs, python, source, variables, merge=True)
    except SetUpError as error:
        # Another compiler or release may find names that clash, or run out of memory.
        if not any(re.search(r"FAILED: .*(merged-|cmake_pch)", line) for line in error.log):
            raise
        jobs.say("llama.cpp's sources did not compile together, so they go one by one.")
        _compile(jobs, python, source, variables, merge=False)


def _compile(
    jobs: Jobs, python: Path, source: Path, variables: dict[str, str], merge: bool
) -> None:
    def follow(line: str) -> None:
        steps = re.match(r"\s*\[(\d+)/(\d+)\]", line)
        if steps:
            jobs.show(_SUBJECT, f"step {steps[1]} of {steps[2]}")

    jobs.show(_SUBJECT, "configuring")
    work = source.parent
    shutil.rmtree(work / "wheel", ignore_errors=True)
    settings = (
        f"build-dir={work / 'build'}",
        f"cmake.define.CMAKE_PROJECT_INCLUDE={QUICK_BUILD.as_posix()}",
        f"cmake.define.PYKLS_MERGE_SOURCES={'ON' if merge else 'OFF'}",
    )
    jobs.run(
        "build llama-cpp-python",
        *(python, "-m", "pip", "wheel", "-v", "--no-deps", "--no-build-isolation"),
        *(f"--config-settings={each}" for each in settings),
        *("-w", work / "wheel", source),
        on_line=follow,
        variables={_JOBS: os.environ.get(_JOBS) or _compilers(), **variables},
    )


def _compilers() -> str:
    """Ninja's own number, two more than the cores, can exhaust a small machine's memory."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = available_memory()
    room = cores + 2 if memory is None else memory // _BYTES_FOR_A_COMPILER
    return str(max(min(cores + 2, room), 1))
