"""With neither --exact nor --no-exact."""

import subprocess
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

from pykls import Llama
from pykls.backend.adapters import Adapter
from pykls.backend.devices import Gpu
from pykls.backend.offload import Offload
from pykls.chat import loading
from pykls.chat.model import ModelSettings
from pykls.cli import chat, cli
from pykls.exact import device, speed
from pykls.exact.engines import current_cpu_engine
from pykls.gguf.shards import open_model
from pykls.gguf.tables import write_tables
from tests.conftest import TINY, needs_new_ggml
from tests.engine.test_engine import asking, finish, prompt
from tests.helpers.quantized import random_weights, write_tensors
from tests.helpers.tables import matrix_gain, table_of
from tests.helpers.tiny_families import GENERATORS, write_family
from tests.helpers.tiny_models import N_VOCAB, WIDTH, write_adapter, write_model

pytestmark = needs_new_ggml


@pytest.fixture(autouse=True)
def _tiny_models_are_quicker(monkeypatch):
    monkeypatch.setattr(speed, "QUICKER_TYPES", {current_cpu_engine(): ("F32", "Q4_K")})
    monkeypatch.setattr(loading, "gpus", list)


def load(path, **settings):
    usual = {"exact": None, "n_ctx": 512, "n_threads": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return closing(loading.load(open_model(path), ModelSettings(**usual | settings), print))


def outcome(path, **settings):
    """Whether it took exact mode, and the answer."""
    with load(path, **settings) as model:
        (sequence,) = finish(model, asking(model, prompt(9), 8))
        assert sequence.error is None
        return model.engine.context.is_exact, sequence.answer.logprobs


def takes_exact(path, **settings):
    """The choice must give the bits that its flag gives."""
    found = outcome(path, **settings)
    assert found == outcome(path, **settings | {"exact": found[0], "n_gpu_layers": 0})
    return found[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ({"Q4_K": 1}, True),
        ({"Q4_K": 99, "Q8_0": 1, "Q4_0": 1}, True),
        ({"Q4_K": 30, "F16": 1}, False),  # nearly all of the weights, but not of the bytes
        ({"Q4_0": 1}, False),
        ({}, False),
    ],
)
def test_types_count_by_their_bytes(tmp_path, monkeypatch, rows, expected):
    tensors = {kind: (random_weights(count, 256), kind) for kind, count in rows.items()}
    model = open_model(write_tensors(tmp_path / "m.gguf", tensors))
    assert speed.is_quicker(model) == expected
    monkeypatch.setattr(speed, "current_cpu_engine", lambda: "unlisted")
    assert not speed.is_quicker(model)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"n_parallel": 4, "embeddings": True, "flash_attn": "on"}, True),
        ({"n_gpu_layers": -1}, True),  # there is no GPU
        ({"flash_attn": "off"}, False),
        ({"exact": False}, False),
    ],
)
def test_flags_are_honoured(tiny_path, settings, expected):
    assert takes_exact(tiny_path, **settings) == expected


@pytest.mark.parametrize("name", GENERATORS)
def test_trying_a_model_out_leaves_no_trace(tmp_path, name):
    assert takes_exact(write_family(tmp_path / "m.gguf", name), n_parallel=2)


def test_an_encoder_embeds(tmp_path):
    with load(write_family(tmp_path / "m.gguf", "bert"), embeddings=True) as model:
        assert model.is_exact
        assert np.isfinite(model.embedder.embed([1, 2])).all()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("recurrent", {}), ("hybrid", {}), ("llama", {"llama.rope.scaling.alpha": 1000.0})],
)
def test_what_is_not_covered_runs_on_stock_kernels(tmp_path, tiny_path, kind, keys):
    path = write_model(tmp_path / "m.gguf", kind, keys=keys)
    assert not takes_exact(path)
    assert takes_exact(tiny_path)
    with pytest.raises(ValueError, match="exact mode"):
        load(path, exact=True)


def test_a_refusal_that_comes_only_with_a_batch_is_not_seen(tiny_path, monkeypatch):
    claim = device.ExactDevice.claim_context

    def leave_attention_to_ggml(self, params):
        claim(self, params)
        params.offload_kqv = False

    monkeypatch.setattr(device.ExactDevice, "claim_context", leave_attention_to_ggml)
    with load(tiny_path, exact=True) as model, pytest.raises(ValueError, match="another device"):
        model.try_out()
    assert not takes_exact(tiny_path)


def test_another_ggml_means_stock_kernels(tiny_path, monkeypatch):
    monkeypatch.setattr(device, "backend_api_version", lambda: 2)
    assert not takes_exact(tiny_path)


def test_a_tensor_that_stock_may_leave_on_disk_means_stock_kernels(tiny_path, monkeypatch):
    monkeypatch.setattr(loading, "_LAZY_BYTES", N_VOCAB * WIDTH)
    assert not takes_exact(tiny_path)


@pytest.mark.parametrize(("ranks", "expected"), [([8], True), ([4], False), ([8, 16], False)])
def test_any_adapters_apply(tmp_path, ranks, expected):
    output = {"output.weight": random_weights(N_VOCAB, WIDTH)}
    path = write_model(tmp_path / "m.gguf", extra_tensors=output)
    adapters = [Adapter(write_adapter(tmp_path / f"{rank}.gguf", rank), 1) for rank in ranks]
    assert takes_exact(path, adapters=adapters) == expected


@pytest.mark.parametrize("helps_floats", [False, True])
def test_a_filter_stays_on(tiny_path, tmp_path, monkeypatch, helps_floats):
    monkeypatch.setattr("pykls.backend.devices.has_accelerator", lambda: False)
    file = open_model(tiny_path)
    table = table_of(matrix_gain(file), "int8", int8=True, float=helps_floats)
    path = write_tables(file, [table], tmp_path / "m.gguf")
    with load(path) as model:
        assert model.kls
        assert model.is_exact == helps_floats
    assert takes_exact(path, kls=False)


@pytest.mark.parametrize("layers", [0, 1])
def test_a_gpu_that_takes_any_layer_means_stock_kernels(tiny_path, monkeypatch, layers):
    monkeypatch.setattr(loading, "gpus", lambda: [Gpu("card", 2**30)])
    monkeypatch.setattr(loading, "fit", lambda *_: Offload(layers))
    with load(tiny_path) as model:
        assert model.is_exact == (layers == 0)


def test_an_error_that_is_not_exact_modes_is_still_raised(tiny_path):
    with pytest.raises(ValueError, match="mine"):
        load(tiny_path, template=("{% if", "mine"))


def test_llama_keeps_stock_kernels(tiny_path):
    with closing(Llama(tiny_path, **TINY)) as llm:
        assert llm._device is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], "exact mode"), (["--exact"], "exact mode"), (["--no-exact"], "stock kernels")],
)
def test_a_chat_says_which_it_took(tiny_path, monkeypatch, flags, expected):
    def notes():
        command = ["chat", str(tiny_path), "-n", "2", "-t", "1", "-s", "1", *flags]
        return CliRunner().invoke(cli, command, "Hi", catch_exceptions=False).stderr.splitlines()

    assert notes()[-1] == f"[{expected}, seed 1]"
    monkeypatch.setattr(chat, "single_question", lambda _: None)
    monkeypatch.setattr(chat, "_converse", lambda *_: None)
    assert notes()[0] == f"tiny.gguf, {expected}, context 4096, seed 1"


def test_a_servers_first_line_says_which_it_took(tmp_path, monkeypatch):
    monkeypatch.undo()  # the child has the real table
    path = write_family(tmp_path / "m.gguf", "smollm3", width=256, types=["Q4_K"])
    expected = "exact mode" if speed.is_quicker(open_model(path)) else "stock kernels"
    command = [sys.executable, "-m", "pykls", "serve", path, "--port", "0", "-t", "1", "-ngl", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert f"/v1, {expected}, context" in server.stderr.readline()
        finally:
            server.kill()
