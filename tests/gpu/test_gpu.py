"""Layers on a GPU, all or some. `make test-gpu` and `make test-device` run these."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from pykls import Filter, Llama
from pykls.backend.devices import gpus
from pykls.backend.log import recorded_log
from pykls.backend.offload import MARGIN_BYTES
from pykls.chat.loading import footprint_of, load
from pykls.chat.model import ModelSettings
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tests.conftest import REAL
from tests.engine.test_cache import OPTIONS, TOKENS, Reader
from tests.helpers.models import chat_model, last_logits
from tests.helpers.scripts import prose
from tests.helpers.serving import ask, serving
from tests.helpers.tiny_models import KINDS, write_model
from tests.quantize.helpers import files_of, invoke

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
    fresh.eval(list(llm.eval_tokens))
    assert np.corrcoef(last_logits(llm), last_logits(fresh))[0, 1] > 0.99


@pytest.mark.parametrize(("flags", "said"), [([], "31 of 31 layers"), (["-ngl", "5"], "5 of 31")])
def test_chat_offloads_and_says_so(smollm_path, device_flags, flags, said):
    flags = [*flags, *device_flags, "-t", "1"]
    command = [sys.executable, "-m", "pykls", "chat", smollm_path, "-p", "Hi", "-n", "8", *flags]
    result = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert said in result.stderr


def test_a_card_that_is_nearly_full_gets_the_layers_that_fit(smollm_path, leave_free):
    file, settings, said = open_model(smollm_path), ModelSettings(n_parallel=4, n_threads=1), []
    footprint = footprint_of(file, settings)
    whole = file.size_bytes + sum(footprint.cache_bytes.values())
    leave_free(MARGIN_BYTES + footprint.compute_bytes + whole // 2)
    with serving(load(file, settings, said.append)) as client, ThreadPoolExecutor(4) as pool:
        questions = ["What is the capital of France?"] * 4
        replies = list(pool.map(lambda each: ask(client, each, max_tokens=24), questions))
        assert gpus()[0].free_bytes > MARGIN_BYTES // 2
    assert 8 <= int(re.search(r"(\d+) of 31 layers", said[0])[1]) <= 20
    assert all("Paris" in reply.choices[0].message.content for reply in replies)


@pytest.fixture(params=KINDS)
def memory_path(request, tmp_path):
    return write_model(tmp_path / "model.gguf", request.param)


def greedy(model, *prompts):
    """The tokens of answers that are written together, and how many of each prompt were cached."""
    model.is_guarded = False
    requests = [
        model.request(each, SamplingParams(temperature=0), max_tokens=8) for each in prompts
    ]
    sequences = [model.engine.add(each) for each in requests]
    while not all(each.is_finished for each in sequences):
        model.engine.step()
    assert not any(each.error for each in sequences)
    return [(list(each.answer.tokens), each.trace.cached_tokens) for each in sequences]


def test_each_kind_of_memory_rewinds(memory_path):
    options = OPTIONS | {"n_gpu_layers": -1}
    model = Reader(Llama(memory_path, **options))
    for length in range(40, 240):
        model.logits_after(TOKENS[:length])
    fresh = llama_cpp.Llama(str(memory_path), **options | {"swa_full": True})
    fresh.eval(TOKENS[:150].tolist())
    np.testing.assert_allclose(model.logits_after(TOKENS[:150]), last_logits(fresh), atol=0.1)


def test_an_answer_goes_on_after_a_side_questions_context_is_closed(tiny_path):
    def last_row(is_asked):
        with closing(chat_model(tiny_path, n_gpu_layers=-1)) as model:
            context = model.engine.context
            for at in range(6):
                if is_asked and at == 3:
                    with closing(context.sibling(256)) as side:
                        side.decode([(9, 0, 0, True)])
                row = context.decode([(7 + at, at, 0, True)]).copy()
        return row

    np.testing.assert_allclose(last_row(True), last_row(False), atol=1e-3)


def test_a_saved_state_goes_on_in_another_llama(smollm_path, options):
    first, second = Llama(smollm_path, **options), Llama(smollm_path, **options)
    first.eval(first.tokenize(b"The capital of France"))
    second.load_state(first.save_state())
    for llm in (first, second):
        llm.eval(llm.tokenize(b" is"))
    np.testing.assert_allclose(last_logits(second), last_logits(first), atol=1e-3)


@pytest.mark.parametrize("flash_attn", ["on", "off"])
def test_slots_that_were_parked_come_back(memory_path, flash_attn):
    prompts = [TOKENS[start : start + 200].tolist() for start in range(0, 500, 100)]
    settings = {"n_gpu_layers": -1, "n_parallel": len(prompts), "flash_attn": flash_attn}
    with closing(chat_model(memory_path, **settings)) as model:
        longer = [each + greedy(model, each)[0][0] + [7] for each in prompts]
        assert any(slot.parked for slot in model.engine._scheduler._idle)
        resumed = greedy(model, *longer)
    with closing(chat_model(memory_path, **settings)) as model:
        fresh = greedy(model, *longer)
    assert all(cached >= 200 for _, cached in resumed)
    # A device's rounding depends on the batch, and may tip one close choice.
    assert sum(a[0] == b[0] for a, b in zip(resumed, fresh, strict=True)) >= len(prompts) - 1


def test_a_quantized_cache_and_small_batches_still_answer(smollm_path):
    settings = ModelSettings(n_threads=1, n_batch=16, n_ubatch=4, type_k="q8_0", type_v="q8_0")
    with recorded_log() as lines:
        model = load(open_model(smollm_path), settings, print)
    with serving(model) as client:
        reply = ask(client, "What is the capital of France?", max_tokens=24)
    assert "Paris" in reply.choices[0].message.content
    assert re.search(r"K \(q8_0\).*V \(q8_0\)", "".join(lines))


def test_experts_on_the_cpu_give_the_same_logits(tmp_path):
    file, rows = open_model(write_model(tmp_path / "m.gguf", "experts")), []
    for count in (0, 3):
        with closing(load(file, ModelSettings(n_threads=1, n_cpu_moe=count), print)) as model:
            rows.append(model.engine.context.decode([(7, 0, 0, True)]).copy())
    np.testing.assert_allclose(*rows, atol=0.1)


def test_quantize_runs_beside_a_device_and_eval_on_it(tmp_path, tiny_path):
    text, made = tmp_path / "text.txt", tmp_path / "made.gguf"
    text.write_bytes(prose(24000))
    shared = ("--text", text, "-t", 1, "--json")
    (file,) = files_of(
        invoke("quantize", tiny_path, "--type", "Q4_0", "--tokens", 4096, "-o", made, *shared)
    )
    assert file["held_out"]["kl_ratio"]["high"] < 1
    sizes = ("--reference", tiny_path, "-c", 64, "--chunks", 8)
    reports = (json.loads(invoke("eval", made, *sizes, "-ngl", n, *shared).stdout) for n in (0, -1))
    cpu, device = (each["models"][0]["unfiltered"]["kl"]["value"] for each in reports)
    assert device == pytest.approx(cpu, rel=0.2)
