"""`make test-gpu`: builds, tests and times, with the most important first.

A run goes on where the last one stopped, until the code changes. It needs no package.
"""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

from tools.dev import bootstrap, manifest
from tools.dev.bootstrap import ROOT
from tools.dev.device import bundle
from tools.dev.first_start.jobs import Jobs, SetUpError
from tools.dev.first_start.llama_wheel import cuda_arguments, digest
from tools.dev.first_start.machine import nvidia_cards

WORK = ROOT / "build/gpu"
PASSED, FAILED, UNFINISHED, WAITING = "passed", "FAILED", "out of time", "not run"
STATUS_UNFINISHED = 3
_LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
_SOURCES = ("pykls/**/*.py", "csrc/**/*.[ch]*", "tests/**/*.py", "tools/**/*.py")

Stages = dict[str, list[str]]


def plan(options: argparse.Namespace, work: Path) -> Stages:
    """The command of each stage."""
    python = [options.python or str(bootstrap.PYTHON)]
    if options.stand_in:
        python = [*python, "-m", "tools.dev.device.stand_in", *python]
    smollm = str(WORK / "bundle" / bundle.MODEL) if options.bundle else manifest.model("smollm2")
    # With a worker, a test that aborts does not take the others along.
    tests = [*python, "-m", "pytest", "-v", "-n1", "--require-gpu", f"--smollm={smollm}"]
    tests += [f"--passed={work / 'tests.passed'}", *shlex.split(options.pytest)]
    tests += ["-k", "not gpt2_path"] if options.bundle and "-k" not in tests else []
    bench, small = [*python, "-m", "tools.bench.gpu"], options.model or smollm
    stages = {
        "build": [sys.executable, "tools/dev/bootstrap.py", "--dev"],
        "guard": [*tests, "tests/gpu/test_gpu.py"],
        "exact": [*tests, "tests/gpu/test_gpu_exact.py", "tests/gpu/test_gpu_architectures.py"],
        "guard-speed": [*bench, small, "--only", "guard", "filter", "partial"],
        "exact-speed": [*bench, small, "--only", "exact", "agreement"],
        "large": [
            *bench,
            options.large_model or _LARGE_MODEL,
            "--only",
            "guard",
            "filter",
            "exact",
        ],
    }
    absent = {
        "build": options.python,
        "exact": options.stand_in,  # its kernels are for CUDA
        "exact-speed": options.stand_in,
        "large": options.stand_in or (options.bundle and not options.large_model),
    }
    return {name: command for name, command in stages.items() if not absent.get(name)}


def run(stages: Stages, work: Path, seconds: float, variables: dict[str, str]) -> dict[str, str]:
    """The outcome of each. Only a failed build, or the clock, keeps the later ones from running."""
    outcomes, deadline = dict.fromkeys(stages, WAITING), time.monotonic() + seconds
    work.mkdir(parents=True, exist_ok=True)
    for name, command in stages.items():
        stamp, state = work / f"{name}.passed", shlex.join(command)
        # Set-up knows best what it has left to do.
        if name != "build" and stamp.is_file() and stamp.read_text() == state:
            outcomes[name] = PASSED
            continue
        log, start = work / f"{name}.log", time.monotonic()
        outcomes[name] = _run_one(name, command, log, deadline - start, variables)
        if outcomes[name] == PASSED:
            stamp.write_text(state)
        line = f"== {name}: {outcomes[name]} after {time.monotonic() - start:.0f} s"
        with log.open("a") as file:
            print(line, file=file)
        print(line, flush=True)
        if outcomes[name] == UNFINISHED or (name, outcomes[name]) == ("build", FAILED):
            break
    return outcomes


def _run_one(
    name: str, command: list[str], log: Path, seconds: float, variables: dict[str, str]
) -> str:
    jobs, ended = Jobs(PYTHONUNBUFFERED="1", **variables), threading.Event()

    def follow(line: str) -> None:
        print(line, file=file, flush=True)
        jobs.say(line)

    def work() -> None:
        try:
            jobs.run(name, *command, on_line=follow)
        finally:
            ended.set()

    def watch() -> None:
        if not ended.wait(min(seconds, threading.TIMEOUT_MAX)):
            raise TimeoutError

    with log.open("a", encoding="utf-8") as file:
        follow(f"== {name}: {shlex.join(command)}")
        jobs.show("stage", name)
        try:
            jobs.together(work, watch)
        except SetUpError:
            return FAILED
        except TimeoutError:
            return UNFINISHED
    return PASSED


def _work_folder(is_stand_in: bool) -> Path:
    """What passed with other code, or on another card, counts for nothing."""
    sources = sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern))
    state = digest([*nvidia_cards(), *(path.read_text("utf-8") for path in sources)])
    work = WORK / ("stand-in" if is_stand_in else "reports")
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "state").is_file() or (work / "state").read_text() != state:
        for stamp in work.glob("*.passed"):
            stamp.unlink()
        (work / "state").write_text(state)
    return work


def _main(options: argparse.Namespace) -> int:
    start, variables = time.monotonic(), {}
    if options.bundle:
        bundle.unpack(Path(options.bundle), WORK / "bundle")
        packages = (WORK / "bundle" / bundle.PACKAGES).as_uri()  # pip would split it at a space
        variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": packages, "HF_HUB_OFFLINE": "1"}
    if not (options.stand_in or options.python or os.environ.get("CMAKE_ARGS") or cuda_arguments()):
        raise SetUpError(
            "This needs a card that nvidia-smi lists, and an nvcc on the PATH that has cuBLAS. "
            "With STAND_IN=1, it runs on llama.cpp's RPC device instead."
        )
    work = _work_folder(bool(options.stand_in))
    stages = plan(options, work)
    if options.stage:
        if options.stage not in stages:
            raise SetUpError(f"STAGE must be one of {', '.join(stages)}, got {options.stage!r}.")
        (work / f"{options.stage}.passed").unlink(missing_ok=True)
        stages = {name: stages[name] for name in stages if name in ("build", options.stage)}
    outcomes = run(stages, work, 60 * options.minutes - (time.monotonic() - start), variables)
    print(*(f"{name:12} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    print(f"Each stage's log is in {work}")
    if UNFINISHED in outcomes.values():
        print("The same command goes on from here.")
        return STATUS_UNFINISHED
    return int(FAILED in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", help="the folder that `make gpu-bundle` wrote")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="after which it stops")
    parser.add_argument("--stage", help="only this one")
    parser.add_argument("--stand-in", action="store_true", help="llama.cpp's RPC device")
    parser.add_argument("--python", help="of an environment to use as it is, in place of .venv")
    parser.add_argument("--model", help="the small one to time")
    parser.add_argument("--large-model")
    parser.add_argument("--pytest", default="", help="more arguments for it")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(_main(parser.parse_args()))
    except SetUpError as error:
        sys.exit(error.report())
    except OSError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. The next run goes on from here.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
