"""The CUDA engine, as far as it can be tested without a GPU."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from pykls import Llama
from pykls._native import build_cuda
from pykls.exact.coverage import TYPES
from pykls.exact.device import ExactDevice, device_named
from pykls.exact.engines import check_engine, load_cuda
from tests.conftest import TINY
from tests.exact.test_operations import *  # noqa: F403 (its tests take the `run` below)
from tests.helpers.engines import ROOT, assert_same_product, built, rows_of
from tests.helpers.graphs import compute
from tests.helpers.tiny_models import write_model
from tools.dev.remote_engine import using


@pytest.fixture(scope="module")
def library():
    if not Path("/usr/include/ucontext.h").exists():
        pytest.skip("needs glibc's coroutines")
    return built("build/emulated-cuda.so", "c++")


@pytest.fixture
def free_bytes(library):
    """Of the emulated card, which stands in for the first GPU."""
    card = {"cuda": ExactDevice(load_cuda(library))}
    free = ctypes.c_size_t.in_dll(ctypes.CDLL(library), "emulated_free_bytes")
    before = free.value
    with patch(
        "pykls.exact.device.device_named", lambda name: card.get(name) or device_named(name)
    ):
        yield free
    free.value = before


@pytest.fixture(scope="module", params=[False, True], ids=["vectors", "tiles"])
def run(request, library):
    engine = load_cuda(library, always_tiles=request.param)
    check_engine(engine)
    device = ExactDevice(engine)
    return lambda build: compute(device, build)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(("rows", "length", "tokens"), [(5, 2304, 2), (67, 512, 33)])
def test_products_have_the_references_bits(library, name, rows, length, tokens):
    assert_same_product(load_cuda(library), name, rows, length, tokens)


@pytest.mark.parametrize(("count", "batch"), [(8, 1), (45, 21)])
def test_a_whole_model_has_the_cpus_bits(library, tmp_path, count, batch):
    path = write_model(tmp_path / "model.gguf", "llama3")
    with using(load_cuda(library)):
        found = rows_of(path, count, batch)
    assert found == rows_of(path, count, batch)


def test_a_model_that_does_not_fit_runs_on_the_cpu(free_bytes, tiny_path):
    free_bytes.value = 3 << 20
    with pytest.warns(
        UserWarning, match="on the CPU.*tiny.gguf needs 256 MiB on the GPU, where 3 "
    ):
        llm = Llama(tiny_path, exact=True, n_gpu_layers=-1, **TINY)
    assert llm("Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
    assert free_bytes.value == 3 << 20


def test_a_context_that_does_not_fit_is_refused_with_the_cause(free_bytes, tiny_path):
    free_bytes.value = 260 << 20
    with pytest.raises(ValueError, match=r"needs 51\d MiB more on the GPU, where 259 are free"):
        Llama(tiny_path, exact=True, n_gpu_layers=-1, **TINY | {"n_ctx": 2**21})


def test_nvcc_compiles_the_kernels_without_fusing(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    command = ["nvcc", *build_cuda.FLAGS, "-arch=compute_90", "-ptx", build_cuda.SOURCE]
    subprocess.run([*command, "-o", tmp_path / "kernels.ptx"], cwd=ROOT, check=True)
    text = (tmp_path / "kernels.ptx").read_text()
    assert "mul.rn.f32" in text
    assert not any(word in text for word in ("fma.", "mad.rn", "mul.f32", ".approx", ".ftz"))
    # A kernel that did not wait would race with the one before it.
    assert all("griddepcontrol.wait" in kernel for kernel in re.split(r"\.entry", text)[1:])
