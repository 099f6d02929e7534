"""Exact mode on a GPU. It needs our CUDA kernels, but no CUDA build of llama-cpp-python."""

import numpy as np
import pytest

from pykls import Llama
from pykls.evaluation.verify import cuda_lack, verify
from pykls.exact.engines import current_cpu_engine, trusted_engine
from pykls.gguf.shards import open_model
from tests.conftest import REAL
from tools.studies.common import arithmetic

pytestmark = pytest.mark.skipif(cuda_lack() is not None, reason=cuda_lack() or "")


@pytest.fixture(params=["smollm_path", "gpt2_path"])
def path(request):
    return request.getfixturevalue(request.param)


def test_every_linear_layer_gives_the_cpus_bits(path):
    random = np.random.default_rng(0)
    for placed in open_model(path).tensors.values():
        if len(placed.tensor.shape) == 2:
            length, rows = placed.tensor.shape
            data = np.frombuffer(placed.read(range(length * rows)), np.uint8)
            given = random.standard_t(3, (5, length)).astype(np.float32)
            gpu, cpu = (
                arithmetic.engine_product(
                    trusted_engine(name), placed.tensor.ggml_type, data, rows, given
                )
                for name in ("cuda", current_cpu_engine())
            )
            assert gpu.tobytes() == cpu.tobytes(), placed.name


def test_logits_are_the_cpus(path):
    verdict = verify(open_model(path), True, 600, None)
    assert (verdict.is_exact, verdict.outcomes[-1].change) == (True, "GPU, batch 1")


def test_eight_greedy_sequences_are_the_cpus(path):
    gpu, cpu = (Llama(path, exact=True, n_gpu_layers=layers, **REAL) for layers in (-1, 0))
    for number in range(8):
        texts = [
            llm(f"Story {number}:", temperature=0, max_tokens=128)["choices"] for llm in (gpu, cpu)
        ]
        assert texts[0] == texts[1]
