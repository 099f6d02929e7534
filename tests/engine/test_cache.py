"""Rewinds on each kind of model memory."""

import itertools

import llama_cpp
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from pykls import Guard, Llama
from pykls.chat.conversation import Conversation
from pykls.compat.memory import ALIGNED, StockContext, StockSlot
from pykls.engine.checkpoints import INTERVAL, MOST
from pykls.engine.engine import Engine
from pykls.engine.request import Request
from pykls.sampling.params import SamplingParams
from tests.conftest import TINY
from tests.helpers.models import chat_model, last_logits
from tests.helpers.tiny_models import KINDS, TEMPLATE, write_model

# Small batches and no full cache, so that the window really overwrites its past.
OPTIONS = TINY | {"swa_full": False, "n_batch": 16, "n_ubatch": 16}
TOKENS = np.random.default_rng(0).integers(0, 256, 700, dtype=np.intc)


@pytest.fixture(scope="module", params=KINDS)
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("memory") / "model.gguf", request.param)


class Reader:
    """Moves a Llama to any tokens, as the engine does for one answer."""

    def __init__(self, llm):
        self._llm, self._n_prompt = llm, 0
        self._slot = StockSlot(llm, context := StockContext(llm))
        self._engine = Engine(context, [self._slot])

    def logits_after(self, tokens):
        found = []
        sequence = self._engine.add(Request(tokens.tolist()))
        sequence.trace.prefilled = self._n_prompt
        sequence.n_prompt = self._n_prompt = self._n_prompt or len(tokens)
        sequence.answer.tokens = tokens[self._n_prompt :].tolist()
        sequence.advance = found.append
        while not (found or sequence.error):
            self._engine.step()
        self._engine.abort(sequence)
        return found[0]


def count_reads(llm, monkeypatch):
    counts, evaluate = [], llm.eval
    monkeypatch.setattr(llm, "eval", lambda new: counts.append(len(new)) or evaluate(new))
    return counts


def assert_fresh(path, logits, tokens):
    fresh = llama_cpp.Llama(str(path), **OPTIONS | {"swa_full": True})
    fresh.eval(list(tokens))
    np.testing.assert_allclose(logits, last_logits(fresh), atol=0.03)


@pytest.mark.parametrize(("prompt", "back"), [(40, 1), (40, 100), (40, 400), (1, 599), (500, 100)])
def test_logits_after_a_rewind_match_a_fresh_evaluation(path, prompt, back):
    model = Reader(Llama(path, **OPTIONS))
    for length in range(prompt, 601):
        model.logits_after(TOKENS[:length])
    kept = TOKENS[: 600 - back]
    assert_fresh(path, model.logits_after(kept), kept)
    onward = np.concatenate([kept, TOKENS[-3:]])
    assert_fresh(path, model.logits_after(onward), onward)


@pytest.mark.parametrize("length", [300, 699])
def test_a_rewind_reads_one_interval_again_at_most(path, length, monkeypatch):
    llm = Llama(path, **OPTIONS)
    model = Reader(llm)
    for each in range(100, length):
        model.logits_after(TOKENS[:each])
    counts = count_reads(llm, monkeypatch)
    model.logits_after(TOKENS[: length - 100])
    assert sum(counts) <= INTERVAL


def test_a_late_turn_reads_little_again(path):
    """Trimming the replies makes each prompt part from the cache, as dropped reasoning does."""
    llm = chat_model(path, template=(TEMPLATE.replace("m.content", "m.content[:60]"), "trimming"))
    llm.is_guarded = False
    conversation = Conversation(llm, None, SamplingParams(logit_bias={ord("z"): 100}), 100, print)
    for turn in range(10):
        list(conversation.ask(f"Question {turn}"))
    trace = conversation.trace
    assert trace.prompt_tokens > 800
    assert trace.prompt_tokens - trace.cached_tokens <= INTERVAL


def test_logits_of_an_interrupted_batch_are_not_used(path, monkeypatch):
    llm, decode = Llama(path, **OPTIONS), llama_cpp.llama_decode

    def interrupted(*arguments):
        status = decode(*arguments)
        if llm.n_tokens:
            raise KeyboardInterrupt
        return status

    with monkeypatch.context() as patch:
        patch.setattr("llama_cpp.llama_cpp.llama_decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            Reader(llm).logits_after(TOKENS[:40])
    assert_fresh(path, Reader(llm).logits_after(TOKENS[:16]), TOKENS[:16])


def test_checkpoints_stay_few_and_thin_out_with_age(tmp_path):
    llm = Llama(write_model(tmp_path / "m.gguf", "recurrent"), **OPTIONS)
    Reader(llm).logits_after(np.resize(TOKENS, 2000))
    assert len(llm._checkpoints) == MOST
    for length in (1990, 1900, 1000):
        found = llm._checkpoints.latest(length, ALIGNED)
        assert length - found.length <= 16 + (2000 - length) / 2


def test_later_prompts_get_the_bits_that_stock_gets(path):
    ours, stock = Llama(path, **OPTIONS), llama_cpp.Llama(str(path), **OPTIONS | {"swa_full": True})
    ours.create_completion(TOKENS[:300].tolist(), max_tokens=200)
    other = [*TOKENS[:290].tolist(), 1, 2]
    for llm in (ours, stock):
        llm.create_completion(other, seed=1)
    assert list(ours.eval_tokens) == list(stock.eval_tokens)[: ours.n_tokens]


def test_a_new_prompt_that_shares_a_prefix_is_read_right(path):
    llm = Llama(path, **OPTIONS)
    llm.create_completion(TOKENS[:600].tolist(), max_tokens=2)
    other = [*TOKENS[:200].tolist(), 1, 2]
    llm.create_completion(other, max_tokens=1)
    assert_fresh(path, last_logits(llm), other)


@pytest.mark.parametrize("draft", [None, LlamaPromptLookupDecoding(num_pred_tokens=3)])
@pytest.mark.parametrize("retries", [0, 4])
def test_the_cache_holds_the_kept_answer_after_an_alarm(path, draft, retries):
    llm = Llama(path, guard=Guard(sensitivity=8, max_retries=retries), draft_model=draft, **OPTIONS)
    prompt = TOKENS[:20].tolist()
    bias = {ord("a"): 40, ord("b"): 39}
    response = llm.create_completion(prompt, temperature=0, max_tokens=500, logit_bias=bias)
    assert llm.last_report.alarms
    kept = prompt + list(response["choices"][0]["text"].encode())[:-1]
    assert llm.input_ids[: len(kept)].tolist() == kept
    llm.eval([7])
    assert_fresh(path, last_logits(llm), llm.input_ids[: llm.n_tokens].tolist())


def test_dropping_a_generator_undoes_its_look_ahead(path):
    llm = Llama(path, guard=Guard(sensitivity=0.1), **OPTIONS)
    options = {"temp": 0, "grammar": llama_cpp.LlamaGrammar.from_string('root ::= "ab"{99} "c"')}
    generator = llm.generate([1, 2, 3], **options)
    sent = list(itertools.islice(generator, 60))
    assert llm.n_tokens > 130
    generator.close()
    assert llm.input_ids[: llm.n_tokens].tolist() == [1, 2, 3, *sent[:-1]]
    assert_fresh(path, last_logits(llm), [1, 2, 3, *sent[:-1]])
    assert llm.last_report.stop_cause == "cancelled"
