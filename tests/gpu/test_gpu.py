"""Layers on a GPU, all or some. `make test-gpu` runs these."""

import subprocess
import sys

import llama_cpp
import numpy as np
import pytest

from pykls import Filter, Llama
from pykls.backend.binding import gpus
from tests.conftest import REAL
from tests.helpers.models import last_logits

pytestmark = pytest.mark.skipif(not gpus(), reason="this llama-cpp-python finds no GPU")

ESSAY = [
    {
        "role": "user",
        "content": "Write a long essay on why bridges matter, with ten numbered points.",
    }
]


@pytest.fixture(params=[-1, 12], ids=["whole", "partial"])
def options(request):
    return REAL | {"n_gpu_layers": request.param}


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_with_no_alarm_the_tokens_are_stocks(smollm_path, options, temperature):
    ours, stock = Llama(smollm_path, **options), llama_cpp.Llama(str(smollm_path), **options)
    for seed, prompt in enumerate(["Bridges matter because", "def mean(values):", "In 1969,"]):
        settings = {"temperature": temperature, "seed": seed, "max_tokens": 48}
        texts = [llm(prompt, **settings)["choices"][0]["text"] for llm in (ours, stock)]
        assert (texts[0], ours.last_report.alarms) == (texts[1], [])


def test_a_rewind_with_a_filter_leaves_the_right_cache(smollm_path, options):
    kls = Filter.from_gains(np.full(49152, 0.999, dtype=np.float32))
    llm = Llama(smollm_path, kls=kls, **options)
    llm.create_chat_completion(ESSAY, temperature=0, max_tokens=700, logit_bias={198: 6})
    assert llm.last_report.discarded_tokens > 0
    llm.eval([198])
    fresh = llama_cpp.Llama(str(smollm_path), **options)
    fresh.eval(llm.eval_tokens)
    assert np.corrcoef(last_logits(llm), last_logits(fresh))[0, 1] > 0.99


@pytest.mark.parametrize(("flags", "said"), [([], "31 of 31 layers"), (["-ngl", "5"], "5 of 31")])
def test_chat_offloads_and_says_so(smollm_path, flags, said):
    command = [sys.executable, "-m", "pykls", "chat", smollm_path, "-p", "Hi", "-n", "8", *flags]
    result = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert said in result.stderr
