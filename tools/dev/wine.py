"""Runs Windows' own Python under Wine, with pykls and llama.cpp built for it by MinGW.

    python -m tools.dev.wine -m pykls chat model.gguf

It needs Linux on x86-64, micromamba, and Debian's wine, wine64 and g++-mingw-w64-x86-64-posix.
Each part is built once, into build/wine.
"""

import os
import runpy
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from tools.dev.bootstrap import ROOT, requirements, source_state
from tools.dev.first_start import llama_wheel
from tools.dev.first_start.jobs import Jobs, SetUpError

WORK = ROOT / "build/wine"
_PYTHON, _VERSION = WORK / "python", "3.11"  # 3.12 calls a function that Wine 8 lacks
_SITE = _PYTHON / "Lib/site-packages"
_CC, _CXX = "x86_64-w64-mingw32-gcc-posix", "x86_64-w64-mingw32-g++-posix"
# GCC does not align the stack for AVX on Windows.
_UNALIGNED = "-Wa,-muse-unaligned-vector-move"
_RUNTIME = ("libgcc_s_seh-1", "libgomp-1", "libstdc++-6", "libwinpthread-1")
_VARIABLES = {
    "WINEPREFIX": str(WORK / "prefix"),
    "WINEPATH": f"Z:{_PYTHON};Z:{_PYTHON}/Library/bin",
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe=",
    "PYTHONPATH": f"Z:{ROOT}",
    "PYTHONDONTWRITEBYTECODE": "",  # or every child compiles what it imports
    "HF_HOME": f"Z:{WORK}/hub",
    "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it made a link, and makes none
    "HF_HUB_ETAG_TIMEOUT": "300",  # a longer one that Linux takes may overflow on Windows
}
# Rust's wheels call this, and Wine 8 lacks it.
_RANDOM = """
#include <windows.h>
BOOLEAN WINAPI SystemFunction036(void *, ULONG);
BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
"""


def _python(jobs: Jobs) -> None:
    shutil.rmtree(_PYTHON, ignore_errors=True)
    options = ("--platform", "win-64", "-c", "conda-forge", f"python={_VERSION}")
    jobs.run("fetch Windows' Python", "micromamba", "create", "-y", "-p", _PYTHON, *options)
    source = WORK / "random.c"
    source.write_text(_RANDOM)
    jobs.run("complete Wine", _CC, "-shared", source, "-o", _PYTHON / "bcryptprimitives.dll")
    jobs.run("set up Wine", "wine", "winecfg", "-v", "win10")


def _packages(jobs: Jobs, project: str) -> None:
    wanted = [*requirements(project, "dependencies"), *requirements(project, "dev")]
    wanted += distribution("llama-cpp-python").requires or []
    # pip reads markers for the system that it runs on, so it misses what only Windows needs.
    wanted = [each.partition(";")[0] for each in wanted if "extra" not in each or "server" in each]
    wanted = [each for each in wanted if not each.startswith("llama")]
    target = ("--platform", "win_amd64", "--python-version", _VERSION, "--target", _SITE)
    options = ("--only-binary", ":all:", "--upgrade", *target)
    jobs.run("fetch Windows' wheels", sys.executable, "-m", "pip", "install", *options, *wanted)


def _llama(jobs: Jobs) -> None:
    work = WORK / "llama"
    source = llama_wheel.fetch_source(jobs, Path(sys.executable), work) / "vendor/llama.cpp"
    settings = [f"CMAKE_C_COMPILER={_CC}", f"CMAKE_CXX_COMPILER={_CXX}", "GGML_NATIVE=OFF"]
    # Debian's headers lack a call that ggml makes from Windows 8 on.
    settings += [f"CMAKE_C_FLAGS={_UNALIGNED} -D_WIN32_WINNT=0x601"]
    settings += [f"CMAKE_CXX_FLAGS={_UNALIGNED}"]
    settings += [f"GGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")]
    settings += ["CMAKE_SYSTEM_NAME=Windows", "CMAKE_SYSTEM_PROCESSOR=AMD64", "LLAMA_BUILD_TOOLS=0"]
    settings += ["BUILD_SHARED_LIBS=ON", f"CMAKE_PROJECT_INCLUDE={llama_wheel.QUICK_BUILD}"]
    settings += [f"LLAMA_BUILD_{part}=OFF" for part in ("APP", "EXAMPLES", "TESTS")]
    options = ("-GNinja", "-DCMAKE_BUILD_TYPE=Release", *(f"-D{each}" for each in settings))
    jobs.run("configure llama.cpp", "cmake", "-S", source, "-B", work / "build", *options)
    jobs.run("build llama.cpp", "cmake", "--build", work / "build", "--target", "llama")

    installed = Path(str(distribution("llama-cpp-python").locate_file("")))
    ignored = shutil.ignore_patterns("*.so*", "__pycache__")
    for folder in (*installed.glob("llama_cpp*"), *installed.glob("pykls*.dist-info")):
        shutil.copytree(folder, _SITE / folder.name, ignore=ignored, dirs_exist_ok=True)
    runtime = [
        subprocess.check_output([_CXX, f"-print-file-name={name}.dll"], text=True).strip()
        for name in _RUNTIME
    ]
    for library in (*work.glob("build/bin/*.dll"), *map(Path, runtime)):
        shutil.copy(library, _SITE / "llama_cpp/lib")


def _extension(jobs: Jobs) -> None:
    recipe = runpy.run_path("pykls/_native/build.py")
    glue = WORK / "core.c"
    recipe["ffibuilder"].emit_c_code(str(glue))

    def compiled(source: Path) -> Path:
        made = WORK / "objects" / f"{'-'.join(source.parts[-3:])}.o"
        made.parent.mkdir(exist_ok=True)
        flags = (*recipe["FLAGS"], _UNALIGNED, "-DMS_WIN64", "-Icsrc", f"-I{_PYTHON}/include")
        jobs.run("build pykls", _CC, *flags, "-c", source, "-o", made)
        return made

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, [glue, *Path("csrc").rglob("*.c")]))
    linked = [*objects, _PYTHON / "python3.dll"]
    jobs.run("link pykls", _CC, "-shared", "-static", *linked, "-o", "pykls/_native/_core.pyd")


def build(jobs: Jobs) -> None:
    project = Path("pyproject.toml").read_text(encoding="utf-8")
    steps: dict[str, tuple[str, Callable[[], None]]] = {
        "python": (_VERSION, lambda: _python(jobs)),
        "packages": (llama_wheel.digest([project]), lambda: _packages(jobs, project)),
        "llama.cpp": (llama_wheel.version(), lambda: _llama(jobs)),
        "pykls": (source_state(project), lambda: _extension(jobs)),
    }
    WORK.mkdir(parents=True, exist_ok=True)
    for name, (state, step) in steps.items():
        stamp = WORK / f"{name}.stamp"
        if not stamp.is_file() or stamp.read_text() != state:
            jobs.say(f"Preparing {name} for Windows")
            step()
            stamp.write_text(state)


def main() -> None:
    if missing := [name for name in ("wine", _CXX, "micromamba") if not shutil.which(name)]:
        sys.exit(f"{' and '.join(missing)} must be on the PATH.\n\n{__doc__}")
    os.environ.update(_VARIABLES)
    try:
        build(Jobs(PYTHONPATH=""))
    except SetUpError as error:
        sys.exit(error.report())
    command = ["wine", str(_PYTHON / "python.exe"), *sys.argv[1:]]
    if not any(stat.S_ISREG(os.fstat(each).st_mode) for each in (1, 2)):
        os.execvp("wine", command)
    # Python under Wine cannot start with its output in a file.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        sys.stdout.buffer.writelines(child.stdout or ())
    sys.exit(child.returncode)


if __name__ == "__main__":
    main()
