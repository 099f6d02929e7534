"""Exceptions, dropped streams, memory, and input that makes llama.cpp abort."""

import gc
import itertools
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from llama_cpp import LlamaGrammar, LogitsProcessorList
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from pykls import Filter, Llama
from tests.conftest import REAL, TINY
from tests.helpers.answers import QUESTION, ask, from_events, streamed, whole
from tests.helpers.tiny_models import KINDS, write_model

SHORT = {"temperature": 0, "max_tokens": 12}
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_megabytes():
    gc.collect()
    # Pages of mapped files come and go as the kernel pleases, and are no leak.
    resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE") / 1e6


def steady_growth(work, times):
    """The least of four rounds, in megabytes. A leak shows in each, an allocator's step in one."""
    sizes = [resident_megabytes()]
    for _ in range(4):
        for _ in range(times):
            work()
        sizes.append(resident_megabytes())
    return min(np.diff(sizes))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("way", [whole, streamed, from_events])
def test_a_processors_exception_reaches_the_caller(smollm, way, error):
    calls = []

    def fails_at_token_5(input_ids, scores):
        calls.append(len(input_ids))
        if len(calls) == 5:
            raise error
        return scores

    expected = whole(smollm, **SHORT)
    smollm.reset()
    with pytest.raises(error):
        way(smollm, logits_processor=LogitsProcessorList([fails_at_token_5]), **SHORT)
    assert (smollm.last_report.stop_cause, smollm.last_report.decoded_tokens) == ("cancelled", 4)
    assert whole(smollm, **SHORT) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_between_decoding_and_counting_spoils_nothing(tmp_path, kind, monkeypatch):
    llm = Llama(write_model(tmp_path / "m.gguf", kind), **TINY)
    expected, decode = whole(llm, **SHORT), llm._ctx.decode
    llm.reset()

    def interrupted(batch):
        decode(batch)
        if llm.n_tokens > 40:
            raise KeyboardInterrupt

    monkeypatch.setattr(llm._ctx, "decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        whole(llm, **SHORT)
    monkeypatch.undo()
    assert whole(llm, **SHORT) == expected


@pytest.mark.parametrize("events", [False, True])
def test_a_stream_dropped_half_way_is_reported_and_spoils_nothing(smollm, events):
    expected = whole(smollm, **SHORT)
    start = smollm.stream_events if events else smollm.create_chat_completion
    stream = start(QUESTION, stream=True, **SHORT)
    for _ in range(5):
        next(stream)
    del stream
    assert smollm.last_report.stop_cause == "cancelled"
    assert whole(smollm, **SHORT) == expected


def test_a_stream_collected_late_leaves_the_next_answer_alone(tiny):
    stale = tiny.create_completion("Q", stream=True, max_tokens=99, logit_bias={97: 99})
    for _ in range(20):
        next(stale)
    whole(tiny, **SHORT)
    report, tokens = tiny.last_report, tiny.eval_tokens
    stale.close()
    assert (tiny.last_report, tiny.eval_tokens) == (report, tokens)


def test_two_streams_of_one_model_can_be_read_in_turns(tiny):
    def stream(prompt):
        return (token for token, _ in zip(tiny.generate(prompt, temp=0), range(20), strict=False))

    apart = list(zip(list(stream([1, 2])), list(stream([3])), strict=True))
    assert list(zip(stream([1, 2]), stream([3]), strict=True)) == apart


def test_a_stream_that_outlives_its_model_raises(tiny):
    tokens = tiny.generate([1], temp=5)
    next(tokens)
    tiny.close()
    with pytest.raises(ValueError, match="closed"):
        next(tokens)
    for use in (lambda: whole(tiny), tiny.save_state, tiny.n_ctx):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_a_stream_dropped_after_close_touches_nothing_freed(tiny_path):
    program = f"""
import llama_cpp, pykls
llm = pykls.Llama({str(tiny_path)!r}, verbose=False, n_threads=1)
grammar = llama_cpp.LlamaGrammar.from_string('root ::= "ab"{{200}}')
stream = llm("hi", stream=True, grammar=grammar, max_tokens=100)
[next(stream) for _ in range(30)]
llm.close()
stream.close()
"""
    poison = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | poison).returncode == 0


def test_an_applications_log_callback_stays(tiny_path):
    messages = []
    callback = llama_cpp.llama_log_callback(lambda level, text, _: messages.append(text))
    llama_cpp.llama_log_set(callback, None)
    try:
        Llama(tiny_path, **TINY).close()
        messages.clear()
        Llama(tiny_path, **TINY).close()
    finally:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, None)
    assert messages


def test_long_tokens_keep_their_text(smollm):
    text = b"|" + b"-" * 64 + b"|\n" + b" " * 36 + b"x"
    assert smollm.detokenize(smollm.tokenize(text)) == text


def test_attention_both_ways_takes_a_whole_batch(tiny_path):
    llm = Llama(tiny_path, embedding=True, attention_type=1, n_ubatch=4, **TINY)
    assert len(llm.embed("more than four tokens")) == 21


def test_half_a_character_at_the_end_of_the_context_loses_no_text(tiny):
    choice = tiny([97] * 2040, max_tokens=None, logit_bias={0xF0: 99})["choices"][0]
    assert choice["finish_reason"] == tiny.last_report.stop_cause == "length"


@needs_proc
def test_memory_is_flat_over_1000_completions(tmp_path):
    path = write_model(tmp_path / "m.gguf", n_vocab=8000)
    llm = Llama(path, kls=Filter.from_gains(0.9), **TINY)
    ways = itertools.cycle((whole, streamed, from_events))
    assert steady_growth(lambda: next(ways)(llm, max_tokens=4, repeat_penalty=1.1), 250) < 1


@needs_proc
def test_memory_is_flat_over_100_loads(tiny_path):
    def load():
        llm = Llama(tiny_path, kls=Filter.from_gains(0.9), **TINY)
        whole(llm, **SHORT)
        llm.close()
        llm.close()

    assert steady_growth(load, 25) < 1


def test_a_model_is_freed_without_the_cycle_collector(tiny_path):
    llm = Llama(tiny_path, **TINY)
    assert whole(llm, **SHORT) == from_events(llm, **SHORT) == streamed(llm, **SHORT)
    context = llm._ctx
    del llm
    assert context.ctx is None


def test_no_array_is_context_by_vocabulary(tmp_path):
    path = write_model(tmp_path / "m.gguf", n_vocab=150_000)
    llm = Llama(path, kls=Filter.from_gains(0.9), **TINY | {"n_ctx": 32768, "n_batch": 64})
    tracemalloc.start()
    llm.create_completion("Q", temperature=0, max_tokens=400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert llm.last_report.decoded_tokens > 100
    assert len(llm.scores) == 64
    assert peak < 20 * 150_000 * 4


def test_a_draft_model_can_run_past_one_batch(tiny_path):
    llm = Llama(tiny_path, draft_model=LlamaPromptLookupDecoding(), n_batch=32, guard=False, **TINY)
    assert llm("Q", temperature=0, max_tokens=100)["usage"]["completion_tokens"] >= 100
    other = pickle.loads(pickle.dumps(llm))
    other.load_state(llm.save_state())
    assert other.eval_tokens == llm.eval_tokens


def test_gpt2_stops_at_its_last_learned_position(gpt2_path):
    llm = Llama(gpt2_path, **REAL | {"n_ctx": 2048})
    response = llm.create_completion([262] * 1020, max_tokens=50, logit_bias={50256: -100})
    assert response["usage"]["total_tokens"] == 1024
    with pytest.raises(ValueError, match="1,024"):
        llm.eval([262] * 10)


def nan_scores(input_ids, scores):
    return scores * np.nan


DIGIT = LlamaGrammar.from_string("root ::= [0-1]")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": LlamaGrammar.from_string("root ::= (")}, "grammar is not valid"),
        ({"grammar": LlamaGrammar.from_string("other ::= [a]")}, "grammar is not valid"),
        ({"grammar": DIGIT, "logit_bias": {48: -np.inf, 49: -np.inf}}, "no token"),
        ({"grammar": DIGIT, "logits_processor": LogitsProcessorList([nan_scores])}, "no token"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"logit_bias": {1: np.nan}}, "logit_bias"),
        ({"temperature": np.nan}, "temperature"),
        ({"top_p": None}, "top_p"),
        ({"top_k": 2**40}, "top_k"),
        ({"repeat_penalty": np.nan}, "repeat_penalty"),
        ({"prompt": [1, 10**6]}, "token ids from 0 to 258"),
        ({"prompt": ""}, "empty"),
    ],
)
def test_a_bad_call_is_named_and_spoils_nothing(tiny, options, cause):
    expected = whole(tiny, ask("x"), **SHORT)
    with pytest.raises(ValueError, match=cause):
        tiny.create_completion(**{"prompt": "Q"} | options)
    assert whole(tiny, ask("x"), **SHORT) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_ctx": -1}, "n_ctx"),
        ({"n_batch": 0}, "n_batch"),
        ({"n_threads": 10**6}, "n_threads"),
        ({"type_k": 99}, "type_k"),
        ({"pooling_type": 9, "embedding": True}, "pooling_type"),
        ({"kv_overrides": {"llama.block_count": 0}}, "block_count"),
        ({"lora_path": __file__}, "not a LoRA adapter"),
        ({"kls": Filter.from_gains([0.5, 0.5])}, "gains for 2 tokens"),
    ],
)
def test_a_bad_setting_is_named(tiny_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        Llama(tiny_path, **TINY | options)


def test_an_unknown_token_and_a_bare_vocabulary_raise(tiny_path):
    llm = Llama(tiny_path, vocab_only=True, verbose=False)
    assert llm.detokenize(llm.tokenize(b"hi")) == b"hi"
    with pytest.raises(ValueError, match="token ids"):
        llm.detokenize([10**6])
    with pytest.raises(ValueError, match="cannot generate"):
        llm("hi")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("llama_token_data = struct(id=c_int, p=c_float, logit=c_float)", "llama_token_data"),
        ("llama_token_data_array = struct(data=c_void_p, size=c_size_t)", "llama_token_data_array"),
        ("llama_sampler_i = struct(apply=c_void_p, name=c_void_p)", "llama_sampler_i"),
        ("llama_model_n_swa = None", "llama_model_n_swa"),
    ],
)
def test_an_unknown_layout_is_refused_at_import(change, named):
    program = f"""
from ctypes import *
import llama_cpp
struct = lambda **fields: type("Changed", (Structure,), dict(_fields_=list(fields.items())))
llama_cpp.{change}
import pykls
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: pykls works with llama-cpp-python 0.3.35 to")
    assert f"differs in {named};" in last_line


@pytest.fixture
def pretend(monkeypatch):
    def set_up(built_for, cpu):
        info = "CPU : " + "".join(f"{name} = 1 | " for name in built_for)
        monkeypatch.setattr(llama_cpp, "llama_print_system_info", info.encode)
        monkeypatch.setattr("pykls._native.cpu.cpu_flags", lambda: frozenset(cpu))
        monkeypatch.delenv("PYKLS_AMX", raising=False)

    return set_up


def test_a_build_for_another_cpu_is_named_with_its_cure(tiny_path, pretend):
    pretend(built_for=["AVX2", "AVX512"], cpu=["avx2"])
    with pytest.raises(RuntimeError, match=r"built for AVX512.*--force-reinstall --no-cache-dir"):
        Llama(tiny_path, **TINY)


def test_amx_kernels_are_left_off_unless_the_user_vouches(tiny_path, pretend, monkeypatch):
    pretend(built_for=["AVX2", "AMX_INT8"], cpu=["avx2", "amx_tile"])
    with pytest.warns(RuntimeWarning, match="AMX.*-mno-amx-int8"):
        assert not Llama(tiny_path, **TINY)._model.params.use_extra_bufts
    monkeypatch.setenv("PYKLS_AMX", "1")
    assert Llama(tiny_path, **TINY)._model.params.use_extra_bufts
