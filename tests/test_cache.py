"""Rewinds on each kind of model memory."""

import itertools

import llama_cpp
import numpy as np
import pytest
from conftest import TINY
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from tiny_models import KINDS, write_model

from pykls import Guard, Llama
from pykls.decoding.cache import CachedModel, logits_row

# Small batches and no full cache, so that the window really overwrites its past.
OPTIONS = TINY | {"swa_full": False, "n_batch": 16, "n_ubatch": 16}
TOKENS = np.random.default_rng(0).integers(0, 256, 700, dtype=np.intc)


@pytest.fixture(scope="module", params=KINDS)
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("memory") / "model.gguf", request.param)


def assert_fresh(path, logits, tokens):
    fresh = llama_cpp.Llama(str(path), **OPTIONS | {"swa_full": True})
    fresh.eval(list(tokens))
    np.testing.assert_allclose(logits, logits_row(fresh, -1), atol=0.03)


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize(("prompt", "back"), [(40, 1), (40, 100), (40, 400), (1, 599), (500, 100)])
def test_logits_after_a_rewind_match_a_fresh_evaluation(path, checkpoint, prompt, back):
    model = CachedModel(Llama(path, **OPTIONS), will_rewind=checkpoint)
    for length in range(prompt, 601):
        model.logits_after(TOKENS[:length])
    kept = TOKENS[: 600 - back]
    assert_fresh(path, model.logits_after(kept), kept)
    onward = np.concatenate([kept, TOKENS[-3:]])
    assert_fresh(path, model.logits_after(onward), onward)


def test_a_rewind_never_reads_the_prompt_again(path, monkeypatch):
    llm = Llama(path, **OPTIONS)
    model = CachedModel(llm, will_rewind=True)
    for length in range(100, 601):
        model.logits_after(TOKENS[:length])
    starts, evaluate = [], llm.eval
    monkeypatch.setattr(llm, "eval", lambda new: starts.append(llm.n_tokens) or evaluate(new))
    model.logits_after(TOKENS[:150])
    assert min(starts) >= 100


def test_a_new_prompt_that_shares_a_prefix_is_read_right(path):
    llm = Llama(path, **OPTIONS)
    llm.create_completion(TOKENS[:600].tolist(), max_tokens=2)
    other = [*TOKENS[:200].tolist(), 1, 2]
    llm.create_completion(other, max_tokens=1)
    assert_fresh(path, logits_row(llm, -1), other)


@pytest.mark.parametrize("draft", [None, LlamaPromptLookupDecoding(num_pred_tokens=3)])
@pytest.mark.parametrize("retries", [0, 4])
def test_the_cache_holds_the_kept_answer_after_an_alarm(path, draft, retries):
    llm = Llama(path, guard=Guard(max_retries=retries), draft_model=draft, **OPTIONS)
    prompt = TOKENS[:20].tolist()
    bias = {ord("a"): 40, ord("b"): 39}
    response = llm.create_completion(prompt, temperature=0, max_tokens=500, logit_bias=bias)
    assert llm.last_report.alarms
    kept = prompt + list(response["choices"][0]["text"].encode())[:-1]
    assert llm.input_ids[: len(kept)].tolist() == kept
    llm.eval([7])
    assert_fresh(path, logits_row(llm, -1), llm.input_ids[: llm.n_tokens].tolist())


def test_dropping_a_generator_undoes_its_look_ahead(path):
    llm = Llama(path, guard=Guard(sensitivity=0.1), **OPTIONS)
    options = {"temp": 0, "grammar": llama_cpp.LlamaGrammar.from_string('root ::= "ab"{99} "c"')}
    generator = llm.generate([1, 2, 3], **options)
    sent = list(itertools.islice(generator, 60))
    assert llm.n_tokens > 130
    generator.close()
    assert llm.input_ids[: llm.n_tokens].tolist() == [1, 2, 3, *sent[:-1]]
    assert_fresh(path, logits_row(llm, -1), [1, 2, 3, *sent[:-1]])
    assert llm.last_report.stop_cause == "cancelled"
