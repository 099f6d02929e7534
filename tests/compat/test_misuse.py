"""One Llama in several threads, and after or during `close`."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_cpp import LogitsProcessorList

from tests.helpers.answers import ask, from_events, streamed, whole

LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 30), "max_tokens": 60, "temperature": 2}
# Freed memory is overwritten, so that using it shows.
POISON = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
PRELUDE = """
import sys, threading, llama_cpp, pykls
def load(**options):
    return pykls.Llama(sys.argv[1], verbose=False, n_threads=1, n_threads_batch=1, **options)
def fails(use, *given, **options):
    try:
        result = use(*given, **options)
        hasattr(result, "__next__") and list(result)
    except ValueError as error:
        assert "closed" in str(error), error
    else:
        raise AssertionError(use)
"""


def run(program, path):
    command = [sys.executable, "-c", PRELUDE + program, path]
    result = subprocess.run(
        command, env=os.environ | POISON, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result


def test_threads_take_turns_and_get_what_they_get_alone(tiny, monkeypatch):
    def answer(number):
        way = (whole, streamed, from_events)[number % 3]
        return way(tiny, ask(f"{number} is the question"), seed=number, **LETTERS)

    read, evaluate = [], tiny.eval
    monkeypatch.setattr(tiny, "eval", lambda tokens: read.extend(tokens) or evaluate(tokens))
    expected = list(map(answer, range(12)))
    alone = len(read)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == expected
    assert len(read) < 3 * alone  # no stream lost its cache to another at each token


def test_a_stream_that_nobody_reads_blocks_nobody(tiny):
    expected = tiny("Q", seed=1, **LETTERS)["choices"][0]["text"]
    stream = (chunk["choices"][0]["text"] for chunk in tiny("Q", seed=1, stream=True, **LETTERS))
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(whole, tiny, **LETTERS).result(30)) == 60
        assert first + pool.submit("".join, stream).result(30) == expected


def test_a_callback_may_use_the_model_and_wait_for_a_thread_that_tokenizes(tiny):
    def meddle(tokens, scores):
        thread = threading.Thread(target=tiny.tokenize, args=[b"a"])
        thread.start()
        thread.join()
        tiny("Another", max_tokens=2)
        return scores

    expected = whole(tiny, seed=1, **LETTERS)
    assert (
        whole(tiny, seed=1, logits_processor=LogitsProcessorList([meddle]), **LETTERS) == expected
    )


def test_every_method_raises_after_close(tiny_path):
    program = """
llm = load(embedding=True)
llm.eval([1, 2])
state, tokenizer, monitor = llm.save_state(), llm.tokenizer(), llm.monitor()
llm.close()
names = "n_ctx n_embd n_vocab pooling_type token_bos token_eos token_nl tokenizer reset sample"
for name in (*names.split(), "save_state", "monitor"):
    fails(getattr(llm, name))
for use in (llm, llm.embed, llm.create_embedding, tokenizer.encode, llm.tokenizer_.encode):
    fails(use, "a")
for use in (llm.eval, llm.generate, llm.detokenize, tokenizer.decode):
    fails(use, [1])
for use in (llm.create_chat_completion, llm.stream_events):
    fails(use, [{"role": "user", "content": "a"}])
fails(llm.tokenize, b"a")
fails(llm.load_state, state)
monitor.step(97)
"""
    run(program, tiny_path)


@pytest.mark.parametrize(
    "closer", ["llm.close()", "t = threading.Thread(target=llm.close); t.start(); t.join()"]
)
def test_closing_from_a_callback_ends_the_call_and_frees_the_model(tiny_path, closer):
    program = f"""
grammar = llama_cpp.LlamaGrammar.from_string('root ::= [a-z]+')
for stream in (False, True):
    for name, result in (("logits_processor", lambda s: s), ("stopping_criteria", lambda s: False)):
        llm = load()
        def callback(tokens, scores):
            if len(tokens) == 5:
                {closer}
            return result(scores)
        given = [callback] if name == "logits_processor" else callback
        fails(llm, "a", max_tokens=99, stream=stream, grammar=grammar, **{{name: given}})
        assert llm.ctx is None and llm.last_report.stop_cause == "cancelled"
"""
    run(program, tiny_path)


def test_closing_from_another_thread_at_any_moment(tiny_path):
    program = """
def forever(use):
    while True:
        use()
for number in range(40):
    llm = load(embedding=number % 2 == 1)
    uses = [lambda: llm.embed("a" * 300)] if number % 2 else [lambda: llm("a" * 300, max_tokens=99)]
    uses += [lambda: llm.detokenize(llm.tokenize(b"a" * 999)), llm.save_state]
    failures = []
    until_closed = lambda use: failures.append(fails(forever, use))
    threads = [threading.Thread(target=until_closed, args=[use]) for use in uses]
    [thread.start() for thread in threads]
    threading.Event().wait(number / 2000)
    llm.close()
    [thread.join() for thread in threads]
    assert len(failures) == 3 and llm.ctx is None
"""
    run(program, tiny_path)


def test_threads_that_load_at_once_each_read_the_whole_system_info(tiny_path):
    program = """
from concurrent.futures import ThreadPoolExecutor
from pykls.backend import limits
limits.check_build = lambda info, _: info
with ThreadPoolExecutor(4) as pool:
    read = pool.map(lambda _: {limits.must_avoid_amx() for _ in range(10_000)}, range(4))
assert set().union(*read) == {llama_cpp.llama_print_system_info().decode()}
"""
    run(program, tiny_path)


def test_loading_in_several_threads_leaves_the_output_alone(tiny_path):
    program = """
threads = [threading.Thread(target=lambda: [load() for _ in range(5)]) for _ in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print("out")
print("error", file=sys.stderr)
"""
    result = run(program, tiny_path)
    assert (result.stdout, result.stderr) == ("out\n", "error\n")
