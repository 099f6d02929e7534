"""What goes on a GPU. The cards are made up; the measurements and parameters are llama.cpp's."""

import ctypes
import re
from contextlib import closing

import llama_cpp
import pytest

from pykls.backend import devices
from pykls.backend.devices import INTEGRATED, Gpu
from pykls.backend.footprint import Footprint, read_footprint
from pykls.backend.log import recorded_log
from pykls.backend.model import Model, Placement
from pykls.backend.offload import MARGIN_BYTES, Offload, fit
from pykls.chat import loading
from pykls.chat.model import ModelSettings
from pykls.gguf.shards import open_model
from tests.helpers.models import chat_model
from tests.helpers.tiny_models import HIDDEN, N_EXPERTS, N_VOCAB, WIDTH, write_model

GIB = 2**30
# The tiny mixture of experts, in F32.
OUTPUT = 4 * N_VOCAB * WIDTH
DENSE = 4 * WIDTH * (4 * WIDTH + 2 + N_EXPERTS)
TENSOR = 4 * N_EXPERTS * HIDDEN * WIDTH
EXPERTS = 3 * TENSOR
CACHE, COMPUTE = 1000, 5000
FOOTPRINT = Footprint(dict.fromkeys(range(4), CACHE), COMPUTE)
LAYER = DENSE + CACHE


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return open_model(write_model(tmp_path_factory.mktemp("experts") / "m.gguf", "experts"))


def cards(*rooms):
    return [Gpu("card", MARGIN_BYTES + COMPUTE + room) for room in rooms]


def test_a_sliding_windows_cache_is_as_long_as_the_window(tmp_path):
    file = open_model(write_model(tmp_path / "m.gguf", "window"))
    caches = loading.footprint_of(file, ModelSettings(n_ctx=32768)).cache_bytes
    cell = 2 * 2 * WIDTH  # a key and a value in F16
    # The window and a batch, rounded up to 256 cells.
    assert caches == pytest.approx({0: 768 * cell, 1: 32768 * cell}, abs=2**20 / 100)


@pytest.mark.parametrize("kind", ["attention", "window", "hybrid", "recurrent", "experts"])
@pytest.mark.parametrize("others", [{}, {"n_parallel": 8, "embeddings": True, "n_ctx": 1024}])
def test_the_dry_run_measures_what_a_real_load_takes(tmp_path, kind, others):
    path = write_model(tmp_path / "m.gguf", kind)
    settings = {"n_ctx": 4096, "flash_attn": "on"} | others
    with recorded_log() as lines:
        chat_model(path, **settings).close()
    real = read_footprint(lines)
    measured = loading.footprint_of(open_model(path), ModelSettings(**settings))
    allocated = re.findall(r"(?:KV|RS) buffer size = +([\d.]+)", "".join(lines))
    assert set(measured.cache_bytes) == set(range(4 if kind == "experts" else 2))
    total = sum(measured.cache_bytes.values()) / 2**20
    assert total == pytest.approx(sum(map(float, allocated)), abs=0.03)
    assert measured.compute_bytes >= real.compute_bytes > 0


def test_more_memory_or_less_context_fits_more_layers(smollm_path):
    file = open_model(smollm_path)
    long, short = (loading.footprint_of(file, ModelSettings(n_ctx=size)) for size in (4096, 512))

    def layers(gibibytes, footprint):
        return fit(file, footprint, [Gpu("card", int(gibibytes * GIB))]).layers

    assert (layers(0.5, long), layers(8, long)) == (0, 31)
    assert 1 < layers(1.2, long) < layers(1.2, short) <= 31


@pytest.mark.parametrize(
    ("room", "layers", "cpu_experts"),
    [
        (OUTPUT + 4 * (LAYER + EXPERTS), 5, ()),
        (OUTPUT + 4 * (LAYER + EXPERTS) - 1, 5, (3,)),
        (TENSOR + OUTPUT + 4 * LAYER + EXPERTS, 5, (1, 2, 3)),
        (TENSOR + OUTPUT + 4 * LAYER, 5, (0, 1, 2, 3)),
        (TENSOR + OUTPUT + 4 * LAYER - 1, 4, (1, 2, 3)),
        (TENSOR + OUTPUT, 0, ()),
        (-MARGIN_BYTES - COMPUTE, 0, ()),
    ],
)
def test_experts_leave_the_gpu_before_any_layer_does(mixture, room, layers, cpu_experts):
    assert fit(mixture, FOOTPRINT, cards(room)) == Offload(layers, Placement((), cpu_experts))


@pytest.mark.parametrize(
    ("rooms", "placement"),
    [
        ((GIB, GIB), Placement()),
        ((LAYER + EXPERTS, OUTPUT + 3 * (LAYER + EXPERTS)), Placement((1, 4))),
        ((TENSOR + LAYER + EXPERTS, OUTPUT + 3 * LAYER), Placement((1, 4), (1, 2, 3))),
    ],
)
def test_two_gpus_each_get_what_they_hold(mixture, rooms, placement):
    assert fit(mixture, FOOTPRINT, cards(*rooms)) == Offload(5, placement)


def test_llama_cpp_keeps_just_those_experts_on_the_cpu(mixture, monkeypatch):
    monkeypatch.setattr(loading, "gpus", lambda: cards(TENSOR + OUTPUT + 4 * LAYER + 2 * EXPERTS))
    monkeypatch.setattr(loading, "footprint_of", lambda *_: FOOTPRINT)
    notices = []
    with recorded_log() as lines:
        loading.load(mixture, ModelSettings(n_threads=1), notices.append).close()
    moved = set(re.findall(r"tensor (\S+) .* overridden to CPU", "".join(lines)))
    parts = ("gate", "up", "down")
    assert moved == {f"blk.{at}.ffn_{part}_exps.weight" for at in (2, 3) for part in parts}
    assert re.match(r"\[5 of 5 layers on card .*the experts of 2 on the CPU", notices[0])


@pytest.fixture
def handed(monkeypatch):
    """The parameters that llama.cpp got for a model, and then for a context."""
    seen = []
    for name in ("llama_model_load_from_file", "llama_init_from_model"):
        real = getattr(llama_cpp, name)
        monkeypatch.setattr(llama_cpp, name, lambda x, p, real=real: seen.append(p) or real(x, p))
    return seen


def test_with_no_layers_llama_cpp_is_shown_no_gpu(tiny_path, handed):
    loading.load(open_model(tiny_path), ModelSettings(n_gpu_layers=0), print).close()
    model, context = handed
    assert model.devices  # a null list would stand for every device
    assert ctypes.c_void_p.from_address(model.devices).value is None
    assert not context.op_offload


def test_with_some_layers_it_gets_every_gpu_and_the_split(tiny_path, handed):
    with closing(Model(tiny_path, 3, placement=Placement((1, 2)))) as model:
        model.new_context(256, 32)
        assert (handed[0].devices, handed[0].tensor_split[:3]) == (None, [1, 2, 0])
    assert handed[1].op_offload


def test_a_load_that_fails_is_tried_with_fewer_layers(smollm_path, monkeypatch):
    def model_that_fits_ten(file, settings):
        if settings.n_gpu_layers > 10:
            raise ValueError("out of memory")
        return settings.n_gpu_layers

    monkeypatch.setattr(loading, "gpus", lambda: [Gpu("card", 8 * GIB)])
    monkeypatch.setattr(loading, "ChatModel", model_that_fits_ten)
    file, notices = open_model(smollm_path), []
    assert loading.load(file, ModelSettings(), notices.append) == 7
    assert notices[0].startswith("[7 of 31 layers on card")
    with pytest.raises(ValueError, match="out of memory"):
        loading.load(file, ModelSettings(n_gpu_layers=20), notices.append)


def test_llama_cpp_chooses_whether_to_map_the_file(tiny_path, handed):
    Model(tiny_path, 3).close()
    assert handed[0].load_mode == llama_cpp.llama_model_default_params().load_mode


@pytest.mark.parametrize(
    ("present", "used"),
    [
        ("CUDA0 CUDA1 Vulkan0 Vulkan1 RPC0 RPC1", "RPC0 RPC1 CUDA0 CUDA1"),
        ("Vulkan1 SYCL0 RPC0", "RPC0 Vulkan1"),
    ],
)
def test_each_gpu_counts_once_in_llama_cpps_order(monkeypatch, present, used):
    others = {
        "CUDA0": {"bus_id": b"01"},
        "Vulkan0": {"bus_id": b"01"},
        "Vulkan1": {"kind": INTEGRATED},
        "SYCL0": {"kind": INTEGRATED},
    }
    found = [Gpu("card", GIB, id_, id_[:-1], **others.get(id_, {})) for id_ in present.split()]
    monkeypatch.setattr(devices, "devices", lambda: found)
    assert [each.id for each in devices.gpus()] == used.split()


def test_the_user_places_the_first_experts_and_the_layers(mixture, monkeypatch):
    monkeypatch.setattr(loading, "gpus", lambda: cards(0, 0))
    monkeypatch.setattr(loading, "ChatModel", lambda _, settings: settings)
    chosen = loading.load(mixture, ModelSettings(n_cpu_moe=2, tensor_split=(3, 1)), print)
    assert (chosen.n_gpu_layers, chosen.placement) == (5, Placement((3, 1), (0, 1)))
    with pytest.raises(ValueError, match="has 3 shares"):
        loading.load(mixture, ModelSettings(tensor_split=(1, 1, 1)), print)


def test_a_smaller_cache_or_batch_is_measured(tiny_path):
    usual, wide, small = (
        loading.footprint_of(open_model(tiny_path), ModelSettings(n_ctx=32768, **each))
        for each in ({}, {"type_k": "f32", "type_v": "f32"}, {"n_ubatch": 8})
    )
    assert wide.cache_bytes[0] == 2 * usual.cache_bytes[0]
    assert small.compute_bytes < usual.compute_bytes / 4
