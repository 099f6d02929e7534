"""Which model `make chat` takes, from a mock hub whose models are tiny."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pykls.convert.resolve import open_named
from tests.helpers.checkpoints import write_checkpoint
from tools.dev import bootstrap
from tools.dev.first_start import default_model
from tools.dev.first_start.default_model import CANDIDATES, choose

LARGE, MIDDLE = (f"HuggingFaceTB/{candidate.title}" for candidate in CANDIDATES[1:3])


@pytest.fixture
def machine(monkeypatch):
    """In MB."""
    has = SimpleNamespace(memory=3_500, disk=100_000)
    monkeypatch.setattr(default_model, "available_memory", lambda: has.memory * 10**6)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=has.disk * 10**6))
    return has


@pytest.fixture
def makers(hub, machine, tiny_path):
    hub.repositories[f"{LARGE}-GGUF"] = {"large-q4_k_m.gguf": tiny_path.read_bytes()}
    hub.repositories[f"{MIDDLE}-GGUF"] = {"middle-q8_0.gguf": tiny_path.read_bytes()}
    return hub


def test_a_ready_gguf_is_fetched_once_and_then_needs_no_network(makers, machine, tiny_path, capsys):
    machine.memory, name = 16_000, "ggml-org/SmolLM3-3B-GGUF"
    makers.repositories[name] = {"SmolLM3-Q4_K_M.gguf": tiny_path.read_bytes()}
    assert choose(only_fetch=True) == choose() == f"{name}:Q4_K_M"
    assert makers.downloads == ["SmolLM3-Q4_K_M.gguf"]
    asked = makers.requests
    assert choose() == f"{name}:Q4_K_M"
    assert makers.requests == asked
    assert "smaller" not in capsys.readouterr().err


def test_the_3b_is_never_converted(makers, machine):
    machine.memory = 16_000
    makers.repositories["HuggingFaceTB/SmolLM3-3B"] = {"model.safetensors": b"", "config.json": b""}
    assert choose() == f"{LARGE}-GGUF:Q4_K_M"
    assert makers.downloads == ["large-q4_k_m.gguf"]


def test_without_it_the_checkpoint_is_fetched_early_and_converted_later(makers, tmp_path):
    del makers.repositories[f"{LARGE}-GGUF"]
    files = write_checkpoint(tmp_path / "checkpoint").iterdir()
    makers.repositories[LARGE] = {path.name: path.read_bytes() for path in files}
    choose(only_fetch=True)
    assert makers.downloads == ["model.safetensors"]
    assert choose() == f"{LARGE}:Q4_K_M"
    assert makers.downloads.count("model.safetensors") == 1
    asked = makers.requests
    assert open_named(choose()).path.name.endswith("-Q4_K_M.gguf")
    assert makers.requests == asked


@pytest.mark.parametrize(
    ("lack", "told"),
    [
        ({"memory": 1500}, "MB of memory, and 1,500 are available"),
        ({"disk": 900}, "about 1,056 MB of disk space"),
        ({}, "HTTP 404"),
    ],
)
def test_the_next_smaller_is_taken_and_the_cause_is_told(makers, machine, capsys, lack, told):
    vars(machine).update(lack)
    if not lack:
        del makers.repositories[f"{LARGE}-GGUF"]
    assert choose() == f"{MIDDLE}-GGUF:Q8_0"
    assert makers.downloads == ["middle-q8_0.gguf"]
    notices = [line for line in capsys.readouterr().err.splitlines() if "smaller" in line]
    assert len(notices) == 2
    assert "1.7B" in notices[1]
    assert told in notices[1]


def test_a_download_and_its_conversion_share_a_disk(makers, machine, monkeypatch):
    monkeypatch.setattr(default_model, "CANDIDATES", [replace(CANDIDATES[-1], weights=1000)])
    machine.disk = 2000
    with pytest.raises(OSError, match="about 2,600 MB of disk space"):
        choose()


def test_a_named_model_is_fetched_before_anything_is_compiled(makers, tmp_path):
    flag, program = bootstrap._CHOOSER
    program = (
        f"import sys; sys.modules['llama_cpp'] = sys.modules['pykls._native'] = None\n{program}"
    )
    places = {"HF_ENDPOINT": makers.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, flag, program, "--prefetch=org/repo"]
    subprocess.run(command, env=os.environ | places, cwd=tmp_path, check=True)
    assert makers.downloads == ["m-Q4_K_M.gguf"]
