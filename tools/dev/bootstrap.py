"""Sets up .venv for `make chat`, `make proxy` and `make test`. It needs only the standard library.

llama-cpp-python comes as source and takes minutes to build, so its wheel is kept outside the
checkout, under a name that depends on the CPU and on the build's settings.
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 10)

# ggml's AMX kernels die with "Illegal instruction" under some compilers, such as gcc 12.2.
_NO_AMX = ("-mno-amx-tile", "-mno-amx-int8", "-mno-amx-bf16")
_BUILD_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_LOG_TAIL_LINES = 30
_PROXY_NEEDS = ("aiohttp", "cffi", "click", "jsonschema", "pydantic")


def describe_cpu() -> str:
    """Its model and its instruction sets."""
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace").splitlines()
    except OSError:
        return platform.processor()
    wanted = ("model name", "flags", "Features", "CPU part")
    return "\n".join(sorted({line for line in lines if line.startswith(wanted)}))


def build_variables(cpu: str) -> "dict[str, str]":
    """For a native build without AMX. The user's own settings come last, and so count."""
    variables = {name: os.environ.get(name, "") for name in _BUILD_VARIABLES}
    if "amx_tile" in cpu.split() and _compiler_accepts(_NO_AMX):
        for name in ("CFLAGS", "CXXFLAGS"):
            variables[name] = " ".join([*_NO_AMX, *variables[name].split()])
    arguments = ["-DGGML_NATIVE=ON", "-DLLAVA_BUILD=off", os.environ.get("CMAKE_ARGS", "")]
    variables["CMAKE_ARGS"] = " ".join(arguments).strip()
    return {name: value for name, value in variables.items() if value}


def _compiler() -> "list[str]":
    for command in (os.environ.get("CXX", "").split(), ["c++"], ["g++"], ["clang++"]):
        if command and shutil.which(command[0]):
            return command
    sys.exit("No C++ compiler found; install build-essential, or Xcode's command line tools.")


def _compiler_accepts(flags: "tuple[str, ...]") -> bool:
    """One that is older than AMX refuses the flags, and has no need of them."""
    command = [*_compiler(), *flags, "-E", "-x", "c++", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def wheel_folder(requirement: str, cpu: str, variables: "dict[str, str]") -> Path:
    shared_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pykls")
    cache = Path(os.environ.get("PYKLS_CACHE") or shared_cache).expanduser().absolute()
    system = [sys.platform, platform.machine(), *platform.libc_ver(), platform.mac_ver()[0]]
    return cache / "wheels" / _digest([requirement, cpu, *system, repr(variables)])


def _digest(parts: "list[str]") -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _run(what: str, *command: "str | Path", **variables: str) -> None:
    result = subprocess.run(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        _say("\n".join(result.stdout.splitlines()[-_LOG_TAIL_LINES:]))
        sys.exit(f"Could not {what}; the cause is above.")


def _pip(what: str, *arguments: "str | Path", **variables: str) -> None:
    _run(what, PYTHON, "-m", "pip", *arguments, **variables)


def _build_wheel(requirement: str, variables: "dict[str, str]", folder: Path) -> None:
    if os.name != "nt":
        _compiler()
    _say("Building llama-cpp-python. This takes about 10 minutes on two cores, once.")
    _say(f"The wheel will be kept in {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # pip's own cache knows nothing of CPUs or CMake arguments.
        options = ["--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python", "-w", scratch]
        _pip("build llama-cpp-python", "wheel", *options, requirement, **variables)
        for wheel in Path(scratch).glob("*.whl"):
            wheel.replace(folder / wheel.name)


def _is_done(step: str, state: str) -> bool:
    stamp = ENVIRONMENT / f"pykls-{step}.stamp"
    if stamp.is_file() and stamp.read_text() == state:
        return True
    stamp.unlink(missing_ok=True)
    return False


def _mark_done(step: str, state: str) -> None:
    (ENVIRONMENT / f"pykls-{step}.stamp").write_text(state)


def _make_environment() -> None:
    marker = ENVIRONMENT / "made-by-pykls"
    if ENVIRONMENT.exists() and not marker.exists():
        sys.exit(f"{ENVIRONMENT} is your own, and set-up would replace it; move it away first.")
    state = _digest([str(ROOT)])
    if not (PYTHON.exists() and _is_done("environment", state)):
        _say("Creating .venv")
        shutil.rmtree(ENVIRONMENT, ignore_errors=True)
        ENVIRONMENT.mkdir(exist_ok=True)
        marker.touch()
        _run("create .venv", sys.executable, "-m", "venv", ENVIRONMENT)
        _mark_done("environment", state)


def _install_llama(project: str) -> None:
    (requirement,) = re.findall(r'"(llama-cpp-python[<>=][^"]+)"', project)
    cpu = describe_cpu()
    variables = build_variables(cpu)
    folder = wheel_folder(requirement, cpu, variables)
    if _is_done("llama", folder.name):
        return
    if not any(folder.glob("*.whl")):
        _build_wheel(requirement, variables, folder)
    wheel = next(folder.glob("*.whl"))
    _pip("install llama-cpp-python", "install", "--force-reinstall", "--no-deps", wheel)
    _mark_done("llama", folder.name)


def proxy_requirements(project: str) -> "list[str]":
    found = (re.search(rf'"({name}>=[^"]+)"', project) for name in _PROXY_NEEDS)
    return [each[1] for each in found if each]


def _source_state(project: str) -> str:
    sources = [
        *ROOT.glob("csrc/**/*.[ch]*"),
        *ROOT.glob("pykls/_native/build*.py"),
        ROOT / "setup.py",
    ]
    return _digest([project, *(path.read_text(encoding="utf-8") for path in sorted(sources))])


def _is_built() -> bool:
    return any(path.suffix in (".so", ".pyd") for path in ROOT.glob("pykls/_native/_core*"))


def _install_proxy(project: str) -> None:
    """Without llama-cpp-python, and the other packages that only a local model needs."""
    state = _source_state(project)
    if _is_built() and _is_done("proxy", state):
        return
    _say("Installing the proxy")
    _pip("install the proxy's packages", "install", "--no-compile", *proxy_requirements(project))
    _pip("install pykls", "install", "--no-deps", "-e", ROOT)
    _mark_done("proxy", state)


def _install_project(project: str, for_development: bool) -> None:
    state = _source_state(project)
    steps = ["project", "tools"] if for_development else ["project"]
    if _is_built() and all(_is_done(step, state) for step in steps):
        return
    _say("Installing pykls")
    _pip("install pykls", "install", "-e", f"{ROOT}[dev]" if for_development else ROOT)
    for step in steps:
        _mark_done(step, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="also install the development tools")
    parser.add_argument("--proxy", action="store_true", help="only what `pykls proxy` needs")
    options = parser.parse_args()
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("pykls needs Python 3.10 or later; name one, as in `make chat PYTHON=python3.12`.")
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    _make_environment()
    if options.proxy:
        _install_proxy(project)
    else:
        _install_llama(project)
        _install_project(project, options.dev)


if __name__ == "__main__":
    main()
