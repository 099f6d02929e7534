"""The set-up's steps, with stand-ins for pip and the compilers."""

import os
import re
import signal
import subprocess
import sys
import tarfile
import threading
from functools import partial
from pathlib import Path

import pytest

from pykls._native import build_cuda
from pykls.backend.binding import TESTED_VERSION
from tests.helpers.windows import not_on_windows
from tools.dev import bootstrap
from tools.dev.first_start import llama_wheel, machine
from tools.dev.first_start.jobs import Jobs, SetUpError
from tools.dev.first_start.locks import locked

PROJECT = (bootstrap.ROOT / "pyproject.toml").read_text()
SLOW = (sys.executable, "-uc", "import time; print('started'); time.sleep(600)")
XEON = "model name: Xeon\nflags\t: sse4_2 avx avx2 bmi2 fma f16c avx512f amx_tile amx_int8"


class Pretended(Jobs):
    """Notes each command, and leaves the files that it would. `failures` holds their logs."""

    def __init__(self, failures=()):
        super().__init__()
        self.failures, self.commands = dict(failures), []

    def run(self, what, *command, on_line=None, variables=None):
        self.commands.append((what, " ".join(map(str, command)), variables or {}))
        if what in self.failures:
            raise SetUpError(f"Could not {what}", self.failures.pop(what))
        if {"download", "wheel"} & set(command):
            command[-2].mkdir(parents=True, exist_ok=True)
        if "wheel" in command:
            (command[-2] / "llama.whl").touch()
        if "download" in command:
            with tarfile.open(command[-2] / "source.tar.gz", "w:gz") as archive:
                for name in ("pyproject.toml", f"vendor/llama.cpp/ui/{'long' * 70}"):
                    archive.addfile(tarfile.TarInfo(f"llama/{name}"))

    @property
    def steps(self):
        return {what for what, *_ in self.commands}


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "ENVIRONMENT", tmp_path)
    monkeypatch.setenv("PYKLS_CACHE", str(tmp_path / "cache"))

    def run(jobs, for_development=False, model=None):
        jobs.together(partial(bootstrap._set_up, jobs, PROJECT, for_development, model))
        return jobs

    return run


def test_it_builds_for_the_cpu_at_hand_but_never_for_amx(monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    monkeypatch.setattr(llama_wheel, "_compiler_accepts", lambda flags: True)
    variables = llama_wheel.build_variables(XEON)
    assert {"-DGGML_NATIVE=ON", "-DGGML_CUDA=on"} <= set(variables["CMAKE_ARGS"].split())
    assert all("-mno-amx-int8" in variables[name] for name in ("CFLAGS", "CXXFLAGS"))
    assert "amx" not in str(llama_wheel.build_variables("Features\t: fp asimd"))


@pytest.mark.skipif(os.name == "nt", reason="its stand-ins are shell scripts")
@pytest.mark.parametrize(
    ("cards", "nvcc", "given", "codes", "said"),
    [
        ("8.9 8.6 8.9", "exit 0", "", "86-real;89-real", "with CUDA"),
        ("unknown", "exit 0", "-DGGML_CUDA_FA=off", "native", "with CUDA"),
        ("9.0", None, "", None, "nvcc on the PATH"),
        ("9.0", "exit 1", "", None, "has cuBLAS"),
        ("9.0", "exit 0", "-DGGML_CUDA=off", None, "two cores.$"),
        ("9.0", "exit 0", "-DGGML_VULKAN=on", None, "two cores.$"),
        (None, "exit 0", "", None, "two cores.$"),
    ],
)
def test_it_builds_for_the_cards_that_it_finds(
    tmp_path, monkeypatch, cards, nvcc, given, codes, said
):
    listing = f"printf '%s\\n' 'GPU 0: Card' {cards}" if cards else "echo no driver; exit 9"
    for name, script in ({"nvidia-smi": listing} | ({"nvcc": nvcc} if nvcc else {})).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CMAKE_ARGS", given)
    arguments = dict(
        each.split("=") for each in llama_wheel.build_variables("")["CMAKE_ARGS"].split()
    )
    assert arguments.get("-DCMAKE_CUDA_ARCHITECTURES") == codes
    assert (arguments.get("-DGGML_CUDA") == "on") == bool(codes)
    assert re.search(said, llama_wheel.announcement())


@not_on_windows("builds with MSVC, which gets no such flags")
def test_a_compiler_gets_no_flag_that_it_does_not_know():
    assert llama_wheel._compiler_accepts(("-O2",))
    assert not llama_wheel._compiler_accepts(("-mno-such-thing",))


def test_a_wheel_is_kept_outside_the_checkout_for_one_cpu_and_one_build():
    cuda = {"CMAKE_ARGS": "-DGGML_CUDA=on"}
    builds = [(XEON, {}), (XEON, {}), (XEON.replace(" avx512f", ""), {}), (XEON, cuda)]
    first, again, *others = (llama_wheel.wheel_folder("llama", *each) for each in builds)
    assert first == again
    assert first not in others
    assert bootstrap.ROOT not in first.parents


def test_it_builds_the_tested_release_unless_another_is_named(monkeypatch):
    monkeypatch.delenv("PYKLS_LLAMA_VERSION", raising=False)
    assert f">={TESTED_VERSION},<" in llama_wheel.requirement()
    monkeypatch.setenv("PYKLS_LLAMA_VERSION", "0.3.39")
    assert llama_wheel.requirement() == "llama-cpp-python>=0.3.39,<0.3.40"
    monkeypatch.setenv("PYKLS_LLAMA_VERSION", "latest")
    with pytest.raises(SetUpError, match="got 'latest'"):
        llama_wheel.requirement()


def test_it_reads_the_lists_that_a_toml_reader_would():
    project = pytest.importorskip("tomllib").loads(PROJECT)
    read = partial(bootstrap.requirements, PROJECT)
    assert read("requires") == project["build-system"]["requires"]
    assert read("dependencies") == project["project"]["dependencies"]
    assert read("dev") == project["project"]["optional-dependencies"]["dev"]


def test_a_users_own_environment_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "pyvenv.cfg").touch()
    monkeypatch.setattr(bootstrap, "ENVIRONMENT", tmp_path)
    with pytest.raises(SetUpError, match="your own"):
        bootstrap._claim_environment()
    assert list(tmp_path.iterdir()) == [tmp_path / "pyvenv.cfg"]


def test_a_second_run_does_only_what_is_missing(set_up, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_METAL=on")
    first = set_up(Pretended(), model="")
    assert {"build llama-cpp-python", "install pykls", "fetch the model"} <= first.steps
    assert any("METAL" in variables.get("CMAKE_ARGS", "") for *_, variables in first.commands)
    assert set_up(Pretended(), model="").steps == set()
    later = set_up(Pretended(), for_development=True)
    assert later.steps == {"install packages"}
    assert "pytest" in later.commands[0][1]
    assert "llama-cpp" not in later.commands[0][1]  # pip would compile it in its own way


def test_a_failed_build_resumes_with_its_source_and_objects(set_up, tmp_path):
    failing = Pretended({"build llama-cpp-python": ["FAILED: ggml.c.o"]})
    with pytest.raises(SetUpError, match="Could not build"):
        set_up(failing)
    again = set_up(Pretended())
    assert "fetch llama-cpp-python" not in again.steps
    builds = [line for jobs in (failing, again) for _, line, _ in jobs.commands if "-dir=" in line]
    assert builds == 2 * builds[:1]
    assert sorted(path.name for path in tmp_path.glob("cache/wheels/*/*")) == ["llama.whl", "lock"]


def test_a_missing_compiler_is_named(set_up):
    log = ["CMake Error: CMAKE_CXX_COMPILER not set, after EnableLanguage"]
    with pytest.raises(SetUpError, match="Visual Studio"):
        set_up(Pretended({"build llama-cpp-python": log}))


def test_sources_that_clash_when_merged_are_compiled_apart(set_up):
    jobs = set_up(Pretended({"build llama-cpp-python": ["FAILED: x/merged-models.cpp.o"]}))
    builds = [line for what, line, _ in jobs.commands if what == "build llama-cpp-python"]
    assert ["MERGE_SOURCES=OFF" in line for line in builds] == [False, True]


def test_a_model_that_cannot_be_fetched_does_not_stop_the_build(set_up, capsys):
    jobs = set_up(Pretended({"fetch the model": ["no such model"]}), model="org/typo")
    assert "install llama-cpp-python" in jobs.steps
    assert "no such model" in capsys.readouterr().err


def test_a_failure_stops_the_other_jobs_and_their_children():
    jobs, started = Jobs(), threading.Event()

    def fail():
        started.wait(10)
        error = "print('FAILED: a.o', 'a.c: error: no', *range(100), sep='\\n'); exit(1)"
        jobs.run("compile", sys.executable, "-c", error)

    # A child that lived on would hold the pipe open, and the call would not return.
    slow = (sys.executable, "-c", f"import subprocess; subprocess.run({SLOW})")
    with pytest.raises(SetUpError) as raised:
        jobs.together(partial(jobs.run, "wait", *slow, on_line=lambda _: started.set()), fail)
    report = raised.value.report().splitlines()
    assert (report[0], *report[-2:]) == ("a.c: error: no", "99", str(raised.value))
    assert "Could not compile" in report[-1]


@pytest.mark.usefixtures("_ctrl_c_works")
def test_ctrl_c_stops_every_job(monkeypatch):
    monkeypatch.setattr("tools.dev.first_start.jobs._LOG_INTERVAL_SECONDS", 0.1)
    jobs = Jobs()
    interrupt = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        jobs.together(partial(jobs.run, "wait", *SLOW, on_line=lambda _: interrupt()))


def test_a_second_set_up_waits_for_the_first(tmp_path):
    first, second, order = Jobs(), Jobs(), []

    def follow():
        with locked(tmp_path / "lock", second):
            order.append("second")

    with locked(tmp_path / "lock", first):
        (thread := threading.Thread(target=follow)).start()
        thread.join(0.1)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_containers_memory_limits_the_compilers(tmp_path, monkeypatch):
    (tmp_path / "v1").write_text("max\n")
    (tmp_path / "v2").write_text("1000000\n")
    monkeypatch.setattr(machine, "_CONTAINER_LIMITS", [tmp_path / "v1", tmp_path / "v2"])
    assert (machine.available_memory(), llama_wheel._compilers()) == (10**6, "1")


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA kernels need Linux")
@pytest.mark.parametrize(
    ("choice", "cards", "codes"),
    [
        ("", None, "sm_75 sm_80 sm_90 compute_75"),
        ("native", "8.6 8.9", "sm_80"),
        ("native", "9.0 12.0", "sm_90 compute_75"),
        ("native", "unknown", "sm_75 sm_80 sm_90 compute_75"),
        ("native", None, ""),
        ("off", "9.0", ""),
    ],
)
def test_cuda_kernels_are_built_for_the_cards_asked_for(
    tmp_path, monkeypatch, choice, cards, codes
):
    for name, words in {"nvcc": "sm_75 sm_80 sm_86 sm_90", "nvidia-smi": cards}.items():
        if words:
            (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {words}")
            (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYKLS_CUDA", choice)
    command = build_cuda.compile_command(tmp_path / "out") or []
    assert [word.rpartition("=")[2] for word in command if "-gencode" in word] == codes.split()


@pytest.mark.parametrize(
    ("given", "fetched", "passed"),
    [
        ("", "", "chosen.gguf"),
        ("-n 1", "", "chosen.gguf -n 1"),
        ("mine.gguf --dev", "mine.gguf", "mine.gguf --dev"),
    ],
)
def test_a_chat_gets_the_model_and_the_flags(monkeypatch, given, fetched, passed):
    seen = []
    monkeypatch.setattr(sys, "argv", ["bootstrap.py", "--chat", *given.split()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(bootstrap, "_run", lambda _, model: seen.append(model))
    monkeypatch.setattr(bootstrap, "PYTHON", Path(sys.executable))
    monkeypatch.setattr(bootstrap, "_CHOOSER", ("-c", "print('chosen.gguf')"))
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", lambda command: seen.append(command[1:]))
    with pytest.raises(SystemExit):
        bootstrap.main()
    assert seen == [fetched, ["chat", *passed.split()]]


@not_on_windows("has no make")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["chat"], "bootstrap.py --chat"),
        (["chat", "MODEL=mine.gguf", "ARGS=-n 1"], "bootstrap.py --chat mine.gguf -n 1"),
        (["test-gpu", "MODEL=mine.gguf"], " --model='mine.gguf'"),
    ],
)
def test_make_passes_the_model_on(arguments, expected):
    variables = {"PATH": os.environ["PATH"]}
    planned = subprocess.check_output(["make", "-n", *arguments], cwd=bootstrap.ROOT, env=variables)
    assert expected in planned.decode()
