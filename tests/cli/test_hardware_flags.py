"""llama.cpp's flags for devices, batches and the cache, as far as a CPU can show them."""

import re
import subprocess
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pykls._native import cpu
from pykls.backend.log import recorded_log
from pykls.cli import cli
from tests.conftest import needs_new_ggml
from tests.helpers.models import chat_model
from tests.helpers.serving import ask, serving
from tests.helpers.tiny_models import write_model


def chat(path, flags):
    command = ["chat", str(path), "-p", "Hi", "-n", "4", "--temp", "0", "-t", "1", *flags.split()]
    return CliRunner().invoke(cli, command)


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ("-b 64", r"n_batch += 64\s.*n_ubatch += 64\s"),
        ("-b 2048", r"n_batch += 2048\s.*n_ubatch += 512\s"),
        ("-ub 1024", r"n_batch += 1024\s.*n_ubatch += 1024\s"),
        ("-ctk F32 -ctv bf16", r"K \(f32\).*V \(bf16\)"),
        pytest.param(
            "--exact -b 7 -ub 3", r"n_batch += 7\s.*n_ubatch += 3\s", marks=needs_new_ggml
        ),
    ],
)
def test_llama_cpp_gets_them(tiny_path, flags, logged):
    with recorded_log() as lines:
        assert chat(tiny_path, flags).exit_code == 0
    assert re.search(logged, "".join(lines), re.DOTALL)


def test_quantized_values_get_flash_attention_and_stock_kernels(smollm_path, monkeypatch):
    monkeypatch.setattr("pykls.chat.loading.is_quicker", lambda _: True)
    with recorded_log() as lines:
        assert chat(smollm_path, "-ctv q8_0 --device none").exit_code == 0
    assert "V (q8_0)" in "".join(lines)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-b 0", "not in the range"),
        ("-ctk q4_k", "is not one of"),
        ("-ctk q8_0", "blocks of 32 do not divide a head of 16"),
        *((f"-ts {each}", "proportions") for each in ("1,x", "1,-1", "nan", "inf,1")),
        ("--device CUDA99", "there is no device 'CUDA99'"),
        ("--device a,a", "name each once"),
        *((f"--rpc {each}", "HOST:PORT") for each in ("localhost", "localhost:65536", ":1")),
        ("--exact -ctv f32", "needs an F16 cache"),
        ("--exact --rpc 127.0.0.1:0", "leave out --rpc"),
        ("--exact -dev CUDA0", "leave out --device"),
        ("--exact -ts 1,1", "leave out --tensor-split"),
        ("--exact -ncmoe 1", "leave out --n-cpu-moe"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(tiny_path, flags, cause):
    result = chat(tiny_path, flags)
    assert result.exit_code
    assert cause in result.stderr + str(result.exception)


def test_a_build_without_rpc_says_how_to_get_it(tiny_path, monkeypatch):
    monkeypatch.setattr("pykls.backend.rpc.ggml", lambda *_: lambda *_: None)
    assert "-DGGML_RPC=on" in str(chat(tiny_path, "--rpc 127.0.0.1:1").exception)


@pytest.mark.parametrize("keys", [{}, {"llama.attention.causal": False}])
def test_a_batch_may_be_smaller_than_the_slots(tmp_path, keys):
    model = chat_model(
        write_model(tmp_path / "m.gguf", keys=keys), n_parallel=4, n_batch=2, n_ubatch=1
    )
    with serving(model) as client:
        assert ask(client, max_tokens=3).usage.completion_tokens == 3


def test_a_mac_uses_its_performance_cores(monkeypatch):
    def sysctl(command, **_):
        return subprocess.CompletedProcess(
            command, 0, b"8\n" if "perflevel0" in command[-1] else b"10\n"
        )

    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cpu, "subprocess", SimpleNamespace(run=sysctl))
    monkeypatch.setattr(cpu, "usable_cores", lambda: 10)
    monkeypatch.setattr(cpu, "_performance_cores", cpu._performance_cores.__wrapped__)
    assert (cpu.physical_cores(), cpu.prompt_cores()) == (8, 8)
