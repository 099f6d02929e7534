"""Sets up .venv, and with --chat starts a chat. It needs only the standard library.

While llama.cpp compiles, the other packages are installed, our extension is built and the model is
fetched. Each step leaves a stamp, so that a second run does only what is missing.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tools.dev.first_start import llama_wheel  # noqa: E402
from tools.dev.first_start.jobs import Jobs, SetUpError  # noqa: E402
from tools.dev.first_start.llama_wheel import digest  # noqa: E402
from tools.dev.first_start.locks import locked  # noqa: E402
from tools.dev.first_start.machine import describe_cpu  # noqa: E402

ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 10)

_PROXY_NEEDS = ("aiohttp", "cffi", "click", "jsonschema", "pydantic", "regex")
_LLAMA = "llama-cpp-python"
# From any folder, and before pykls is installed.
_CHOOSER = (
    "-c",
    f"import sys; sys.path[0] = {str(ROOT)!r}\n"
    "from tools.dev.first_start.default_model import main; main()",
)


def requirements(project: str, key: str) -> list[str]:
    """One list in pyproject.toml. Python 3.10 has no reader for TOML."""
    (listed,) = re.findall(rf"(?ms)^{key} = \[(.*?)\]$", project)
    return re.findall(r'"([^"]+)"', listed)


def proxy_requirements(project: str) -> list[str]:
    found = (re.search(rf'"({name}>=[^"]+)"', project) for name in _PROXY_NEEDS)
    return [each[1] for each in found if each]


def _stamp(step: str) -> Path:
    return ENVIRONMENT / f"pykls-{step}.stamp"


def _state_of(step: str) -> str:
    return _stamp(step).read_text() if _stamp(step).is_file() else ""


def _is_done(step: str, state: str) -> bool:
    if _state_of(step) == state:
        return True
    _stamp(step).unlink(missing_ok=True)
    return False


def _claim_environment() -> None:
    marker = ENVIRONMENT / "made-by-pykls"
    if ENVIRONMENT.exists() and not marker.exists():
        raise SetUpError(
            f"{ENVIRONMENT} is your own, and set-up would replace it; move it away first."
        )
    ENVIRONMENT.mkdir(exist_ok=True)
    marker.touch()


def _make_environment(jobs: Jobs) -> None:
    state = digest([str(ROOT)])
    if not (PYTHON.exists() and _is_done("environment", state)):
        jobs.say("Creating .venv")
        for path in ENVIRONMENT.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in ("made-by-pykls", "lock"):
                path.unlink()
        if find_spec("ensurepip") or not find_spec("pip"):
            jobs.run("create .venv", sys.executable, "-m", "venv", ENVIRONMENT)
        else:  # Debian and Ubuntu pack ensurepip apart
            jobs.run("create .venv", sys.executable, "-m", "venv", "--without-pip", ENVIRONMENT)
            jobs.run(
                "install pip", sys.executable, "-m", "pip", "--python", PYTHON, "install", "pip"
            )
        _stamp("environment").write_text(state)


def _install(jobs: Jobs, what: str, *arguments: str | Path, **variables: str) -> None:
    # Python compiles the few modules that it imports, unless it is told to keep no bytecode.
    lazily = () if os.environ.get("PYTHONDONTWRITEBYTECODE") else ("--no-compile",)
    jobs.show("pip", what)
    command = (PYTHON, "-m", "pip", "install", *lazily, *arguments)
    jobs.run(f"install {what}", *command, variables=variables)
    jobs.finish("pip")


def source_state(project: str) -> str:
    sources = [
        *ROOT.glob("csrc/**/*.[ch]*"),
        *ROOT.glob("pykls/_native/build*.py"),
        ROOT / "setup.py",
    ]
    return digest([project, *(path.read_text(encoding="utf-8") for path in sorted(sources))])


def _extension_step(jobs: Jobs, project: str, for_proxy: bool) -> Callable[[], None] | None:
    """None if it is built. The proxy uses no CUDA kernels, but does not take them away."""
    can_use_cuda = shutil.which("nvcc") and shutil.which("nvidia-smi") and not for_proxy
    cuda = os.environ.get("PYKLS_CUDA") or ("native" if can_use_cuda else "off")
    sources = source_state(project)
    is_built = any(ROOT.glob(f"pykls/_native/_core*.{'pyd' if os.name == 'nt' else 'so'}"))
    built_from, _, built_for = _state_of("extension").partition(" ")
    if is_built and built_from == sources and cuda in (built_for, "off"):
        return None

    def build() -> None:
        _stamp("extension").unlink(missing_ok=True)
        _install(jobs, "pykls", "--no-deps", "--no-build-isolation", "-e", ROOT, PYKLS_CUDA=cuda)
        _stamp("extension").write_text(f"{sources} {cuda}")

    return build


def _set_up_proxy(jobs: Jobs, project: str) -> None:
    """Without llama-cpp-python, and the other packages that only a local model needs."""
    wanted = [*requirements(project, "requires"), *proxy_requirements(project)]
    if not _is_done("proxy", digest(wanted)):
        jobs.say("Installing the proxy")
        _install(jobs, "the proxy's packages", *wanted)
        _stamp("proxy").write_text(digest(wanted))
    extension = _extension_step(jobs, project, for_proxy=True)
    if extension:
        extension()


def _prefetch(jobs: Jobs, model: str) -> None:
    def follow(line: str) -> None:
        if line.endswith(" MB"):
            jobs.show("model", line)

    try:
        jobs.run("fetch the model", PYTHON, *_CHOOSER, f"--prefetch={model}", on_line=follow)
    except SetUpError as error:  # the build is still wanted, and the chat will try again
        if error.log and not jobs.stopped.is_set():
            jobs.say(error.log[-1])
    jobs.finish("model")


def _set_up(jobs: Jobs, project: str, for_development: bool, model: str | None) -> None:
    """`model` is fetched meanwhile if llama.cpp must be compiled. Empty means the default."""
    cpu = describe_cpu()
    variables = llama_wheel.build_variables(cpu)
    folder = llama_wheel.wheel_folder(llama_wheel.requirement(), cpu, variables)
    groups = ("requires", "dependencies", *(("dev",) if for_development else ()))
    lists = {group: requirements(project, group) for group in groups}
    missing = [group for group in groups if not _is_done(group, digest(lists[group]))]
    packages = [each for group in missing for each in lists[group] if not each.startswith(_LLAMA)]
    has_llama = _is_done("llama", folder.name)
    must_compile = not has_llama and not llama_wheel.wheel_in(folder)
    extension = _extension_step(jobs, project, for_proxy=False)

    def install_the_rest() -> None:
        if packages:
            _install(jobs, "packages", *packages)
        tasks = [extension] if extension else []
        if must_compile and model is not None:
            tasks.append(partial(_prefetch, jobs, model))
        jobs.together(*tasks)

    if must_compile:
        tools = llama_wheel.build_tools()
        jobs.say(llama_wheel.announcement())
        jobs.say(f"The wheel will be kept in {folder}")
        _install(jobs, "build tools", *tools)
        jobs.together(partial(llama_wheel.build, jobs, PYTHON, folder, variables), install_the_rest)
    elif packages or extension:
        jobs.say("Installing pykls")
        install_the_rest()
    if not has_llama:
        _install(jobs, _LLAMA, "--force-reinstall", "--no-deps", *folder.glob("*.whl"))
    if missing or not has_llama:
        # pip finds the package itself installed, and adds what that depends on.
        _install(jobs, "packages", f"{_LLAMA}[server]" if for_development else _LLAMA)
        _stamp("llama").write_text(folder.name)
    for group in missing:
        _stamp(group).write_text(digest(lists[group]))


def _run(options: argparse.Namespace, model: str | None) -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")

    def steps() -> None:
        with locked(ENVIRONMENT / "lock", jobs):
            _make_environment(jobs)
            if options.proxy:
                _set_up_proxy(jobs, project)
            else:
                _set_up(jobs, project, options.dev, model)

    _claim_environment()
    # A pip that is stopped leaves its temporary files behind.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        jobs = Jobs(TMPDIR=scratch)
        jobs.together(steps)


def _chat(model: str, arguments: list[str]) -> NoReturn:
    if not model:
        chosen = subprocess.run([PYTHON, *_CHOOSER], stdout=subprocess.PIPE, text=True)
        if chosen.returncode:
            sys.exit(chosen.returncode)
        arguments = [chosen.stdout.strip(), *arguments]
    command = [str(PYTHON.with_name("pykls")), "chat", *arguments]
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec, and gives Ctrl-C to every process of the console.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="also install the development tools")
    parser.add_argument("--proxy", action="store_true", help="only what `pykls proxy` needs")
    parser.add_argument("--chat", nargs="...", help="a model, if not the default, and chat's flags")
    options = parser.parse_args()
    first = options.chat[0] if options.chat else "-"
    model = None if options.chat is None else "" if first.startswith("-") else first
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("pykls needs Python 3.10 or later; name one, as in `make chat PYTHON=python3.12`.")
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        _run(options, model)
        if model is not None:
            _chat(model, options.chat)
    except SetUpError as error:
        sys.exit(error.report())
    except OSError as error:
        sys.exit(f"Could not set up: {error}")
    except KeyboardInterrupt:
        print("Stopped. The next run goes on from here.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
