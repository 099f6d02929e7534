"""With no alarm, pykls.Llama answers as llama_cpp.Llama does. These run on the real model."""

import inspect
import itertools
import json
import pickle

import llama_cpp
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp.llama_tokenizer import LlamaTokenizer

from pykls import Filter, Guard, Llama
from pykls.backend.grammar_host import Matcher
from tests.conftest import REAL, TINY
from tests.helpers.answers import ask, from_events, streamed, whole
from tests.helpers.tiny_models import write_model
from tools.studies.common.judge import is_degenerate

LIST = ask("List three fruits, then list them again.")
LOOPING = ask("Write a long essay on why bridges matter, with ten numbered points.")
WORDS = llama_cpp.LlamaGrammar.from_string('root ::= [A-Z] [a-z]+ (" " [a-z]+){5} "."')
FRUIT = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOL = {
    "tools": [{"type": "function", "function": {"name": "pick", "parameters": FRUIT}}],
    "tool_choice": {"type": "function", "function": {"name": "pick"}},
}


def no_vowel_a(input_ids, scores):
    scores[253] -= len(input_ids) % 7
    return scores


SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.9},
    "unseeded": {"temperature": 0.9, "seed": None},
    "untruncated": {"temperature": -1},
    "typical": {"temperature": 1.2, "top_k": 0, "typical_p": 0.8, "min_p": 0},
    "mirostat 1": {"temperature": 1, "mirostat_mode": 1},
    "mirostat 2": {"temperature": 1, "mirostat_mode": 2},
    "penalties": {"repeat_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    "grammar": {"temperature": 0.9, "grammar": WORDS},
    "json": {"response_format": {"type": "json_object", "schema": FRUIT}},
    "tool": TOOL,
    "stop": {"temperature": 0, "stop": ["an", "\n\n"]},
    "bias": {"temperature": 0.9, "logit_bias": {28: 4.0, "30": -100}},
    "processor": {
        "temperature": 0.9,
        "logits_processor": llama_cpp.LogitsProcessorList([no_vowel_a]),
    },
}


def comparable(response):
    """Without what differs from call to call."""
    if isinstance(response, dict):
        return {k: comparable(v) for k, v in response.items() if k not in ("id", "created")}
    if isinstance(response, list) or inspect.isgenerator(response):
        return [comparable(item) for item in response]
    return response


def pair(path, **options):
    return Llama(path, **REAL | options), llama_cpp.Llama(str(path), **REAL | options)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1.2, "top_k": 10}])
def test_a_loose_grammar_is_asked_only_about_the_best_tokens(smollm, stock, monkeypatch, settings):
    whole, allowed = [], Matcher.allowed
    monkeypatch.setattr(Matcher, "allowed", lambda *given: whole.append(1) or allowed(*given))
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [^e]{300}")
    texts = []
    for llm in (smollm, stock):
        llm.reset()
        reply = llm("The history of Rome", grammar=grammar, max_tokens=16, seed=1, **settings)
        texts.append(reply["choices"][0]["text"])
    assert texts[0] == texts[1]
    assert 0 < len(whole) < 4


@pytest.mark.parametrize("name", SETTINGS)
def test_chat_responses_are_the_same(smollm, stock, name):
    for stream in (False, True):
        options = {"seed": 11, "max_tokens": 24, "stream": stream} | SETTINGS[name]
        expected = comparable(stock.create_chat_completion(LIST, **options))
        assert comparable(smollm.create_chat_completion(LIST, **options)) == expected
        assert smollm.eval_tokens == stock.eval_tokens
        assert smollm.last_report.alarms == []


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_same_while_tokens_are_held(smollm_path, stream):
    options = {"temperature": 0, "max_tokens": 28, "logprobs": 2, "stream": stream}
    ours, stock = (
        comparable(llm("red green blue red green blue red", **options))
        for llm in pair(smollm_path, logits_all=True, n_ctx=256)
    )
    assert ours == stock


def test_the_cap_holds_within_a_character(smollm, stock):
    for cap in range(1, 7):
        options = {"prompt": "🦊🐼🦊🐼🦊🐼", "temperature": 0, "max_tokens": cap}
        response = smollm(**options)
        assert response["usage"]["completion_tokens"] == cap
        text = "".join(chunk["choices"][0]["text"] for chunk in smollm(**options, stream=True))
        assert text == response["choices"][0]["text"] == "🐼" * (cap // 3)
        if cap % 3 == 0:
            assert comparable(smollm(**options, stream=True)) == comparable(
                stock(**options, stream=True)
            )


def test_echoed_logprobs_are_the_models_own(smollm, smollm_path):
    """This model has no start token, and llama-cpp-python then reads the wrong rows."""
    stock = llama_cpp.Llama(str(smollm_path), logits_all=True, **REAL)
    stock.eval(tokens := stock.tokenize(text := b"The capital of France is Paris"))
    rows = llama_cpp.Llama.logits_to_logprobs(stock.scores[:5])
    for llm in (smollm, Llama(smollm_path, logits_all=True, **REAL)):
        for _ in ("cold", "cached"):
            found = llm(text.decode(), echo=True, logprobs=1, max_tokens=1)["choices"][0][
                "logprobs"
            ]
            assert found["token_logprobs"][0] is None
            assert found["token_logprobs"][1:6] == pytest.approx(
                rows[range(5), tokens[1:]], abs=1e-4
            )
            assert found["text_offset"] == [0, 3, 11, 14, 21, 24, 30]


@pytest.mark.parametrize("stop", [["ris", "Paris"], ["Paris", "ris"]])
def test_a_stop_string_cuts_at_its_earliest_place(smollm, stop):
    options = {"temperature": 0, "stop": stop}
    options["prompt"] = "The capital of Italy is Rome. The capital of France is"
    assert smollm(**options)["choices"][0]["text"] == " "
    assert "".join(each["choices"][0]["text"] for each in smollm(**options, stream=True)) == " "


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("spm_infill", [False, True])
def test_every_form_of_prompt_gives_stocks_tokens(tmp_path, adds_bos, spm_infill):
    path = write_model(tmp_path / "m.gguf", keys={"tokenizer.ggml.add_bos_token": adds_bos})
    letters = {"logit_bias": dict.fromkeys(range(97, 110), 30), "max_tokens": 5, "seed": 1}
    prompts = [("a<|im_end|>", None), ([97, 98], None), ("a<|im_end|>", "bc"), ([97], "")]
    for prompt, suffix in prompts + [("", None)] * adds_bos:
        ours, stock = pair(path, spm_infill=spm_infill)
        assert comparable(ours(prompt, suffix, **letters)) == comparable(
            stock(prompt, suffix, **letters)
        )
        assert ours.eval_tokens == stock.eval_tokens


def test_a_callers_tokenizer_and_overrides_are_used(tiny_path):
    class Loud(LlamaTokenizer):
        def detokenize(self, tokens, prev_tokens=None, special=False):
            return bytes(tokens).upper()

    class Counting(Llama):
        def generate(self, *args, **kwargs):
            for token in super().generate(*args, **kwargs):
                seen.append(token)
                yield token

    options, seen = {"logit_bias": {ord("a"): 99}, "max_tokens": 3}, []
    loud = Llama(tiny_path, tokenizer=Loud(kept := Llama(tiny_path, **TINY)), **TINY)
    assert whole(loud, **options) == streamed(loud, **options) == whole(kept, **options).upper()
    assert whole(Counting(tiny_path, **TINY), **options) == bytes(seen).decode() == "aaa"


def test_a_draft_model_gives_the_same_answer(smollm_path):
    models = pair(smollm_path, draft_model=LlamaPromptLookupDecoding(num_pred_tokens=4))
    for way in (whole, streamed):
        ours, stock = (way(llm, LIST, seed=1, temperature=0.7, max_tokens=50) for llm in models)
        assert ours == stock


def test_a_draft_is_read_whole_as_stock_does_even_past_the_cap(tiny_path):
    def batches(kind):
        llm = kind(str(tiny_path), draft_model=lambda _: np.array([97] * 9, np.intc), **TINY)
        read, evaluate = [], llm.eval
        llm.eval = lambda tokens: read.append(list(tokens)) or evaluate(tokens)
        llm("Hi", max_tokens=4, temperature=0)
        return read

    assert batches(Llama) == batches(llama_cpp.Llama)


def test_generate_takes_guesses_and_continues_alike_while_tokens_are_held(smollm_path):
    def run(llm):
        llm.set_seed(4)
        generator = llm.generate(llm.tokenize(b"a b c a b c a b c a b c a b c"), temp=0.3)
        tokens = list(itertools.islice(generator, 45))
        assert (llm.n_tokens > 65) == isinstance(llm, Llama)
        tokens += [generator.send(llm.tokenize(b". Now a poem:")), *itertools.islice(generator, 10)]
        generator.close()
        return tokens + list(itertools.islice(llm.generate(tokens[-1:], reset=False), 5))

    ours, stock = map(run, pair(smollm_path, logits_all=True, guard=Guard(sensitivity=0.1)))
    assert ours == stock


def test_eval_and_sample_are_the_same(smollm, stock):
    for llm in (smollm, stock):
        llm.set_seed(3)
        llm.eval(llm.tokenize(b"Once upon a time there was a"))
    assert smollm.sample(temp=1.5) == stock.sample(temp=1.5)


@pytest.mark.parametrize("way", [whole, streamed, from_events])
def test_a_prompt_cache_is_filled_and_used(smollm, stock, way):
    # The stock code takes an empty cache for no cache unless it says otherwise.
    cache_class = type("Cache", (llama_cpp.LlamaRAMCache,), {"__bool__": lambda _: True})
    questions = [LIST, ask("Name a river."), LIST]
    for llm in (smollm, stock):
        llm.set_cache(cache_class())
    ours = [way(smollm, question, max_tokens=8, temperature=1) for question in questions]
    assert ours == [whole(stock, question, max_tokens=8, temperature=1) for question in questions]
    assert list(smollm.cache.cache_state) == list(stock.cache.cache_state) != []


def test_embeddings_are_the_same(smollm_path):
    ours, stock = (llm.embed("a cat") for llm in pair(smollm_path, embedding=True))
    assert ours == stock


def test_a_long_texts_embedding_is_the_mean_of_all_its_tokens(tiny_path):
    options = {"n_ctx": 1024, "n_batch": 1024, "n_threads": 1, "n_threads_batch": 1}
    pooled, rows = (
        Llama(tiny_path, embedding=True, pooling_type=kind, verbose=False, **options).embed(
            "a" * 512 + "b" * 99
        )
        for kind in (llama_cpp.LLAMA_POOLING_TYPE_MEAN, llama_cpp.LLAMA_POOLING_TYPE_NONE)
    )
    assert pooled == pytest.approx(np.mean(rows, axis=0), abs=1e-3)


def test_a_prompt_longer_than_the_context_raises_as_upstream_does(smollm, stock):
    for llm in (smollm, stock):
        with pytest.raises(ValueError, match=r"Requested tokens .* exceed context window"):
            whole(llm, ask("word " * 2000))


def test_a_real_runaway_is_ended(smollm, stock):
    options = {"temperature": 0, "max_tokens": 640}
    assert is_degenerate(whole(stock, LOOPING, **options))
    text = whole(smollm, LOOPING, **options)
    assert smollm.last_report.alarms
    assert not is_degenerate(text)
    smollm.reset()
    assert from_events(smollm, LOOPING, **options) == text


def test_a_filter_changes_the_answer_and_a_gain_of_one_does_not(smollm_path, stock):
    options = {"temperature": 0, "max_tokens": 24}
    neutral, heavy = (
        whole(Llama(smollm_path, kls=Filter.from_gains(gain), **REAL), LIST, **options)
        for gain in (1.0, 0.3)
    )
    assert neutral == whole(stock, LIST, **options) != heavy


def test_logit_bias_and_a_processor_both_apply(tiny):
    def no_a(input_ids, scores):
        return np.where(np.arange(len(scores)) == ord("a"), -np.inf, scores)

    processors = llama_cpp.LogitsProcessorList([no_a])
    bias = {ord("a"): 200, ord("b"): 100}
    assert whole(tiny, logit_bias=bias, logits_processor=processors, max_tokens=3) == "bbb"
    assert processors == [no_a]


def test_the_function_calling_handler_works(smollm_path):
    ours, stock = (
        llm.create_chat_completion(LIST, max_tokens=24, **TOOL)["choices"][0]["message"]
        for llm in pair(smollm_path, chat_format="chatml-function-calling")
    )
    assert comparable(ours) == comparable(stock)
    assert "name" in json.loads(ours["tool_calls"][0]["function"]["arguments"])


def test_a_pickle_keeps_guard_and_filter(tiny_path):
    llm = Llama(tiny_path, guard=Guard(max_retries=0), kls=Filter.from_gains(0.5), **TINY)
    options = {"temperature": 0, "max_tokens": 900}
    restored = pickle.loads(pickle.dumps(llm))
    assert whole(restored, **options) == whole(llm, **options)
    restored.create_completion("Hi", logit_bias={97: 99}, temperature=0, max_tokens=900)
    assert [alarm.remedy for alarm in restored.last_report.alarms] == ["give_up"]


def test_an_unseeded_generate_reports_a_seed_that_repeats_it(tiny):
    def tokens():
        tiny.reset()
        return list(itertools.islice(tiny.generate([1], temp=2), 20))

    first = tokens()
    tiny.set_seed(tiny.last_report.seed)
    assert tokens() == first


@pytest.mark.parametrize("name", ["create_completion", "create_chat_completion", "generate"])
def test_frameworks_see_the_stock_signatures(name):
    assert inspect.signature(getattr(Llama, name)) == inspect.signature(
        getattr(llama_cpp.Llama, name)
    )
