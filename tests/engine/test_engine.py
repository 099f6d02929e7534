"""Several sequences on one context."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pykls import Filter, Guard
from pykls.backend import state
from pykls.engine.events import Delta
from pykls.sampling.filter import fresh_state
from pykls.sampling.params import SamplingParams
from tests.helpers.models import chat_model
from tests.helpers.tiny_models import KINDS, N_VOCAB, write_model

LETTERS = dict.fromkeys(range(ord("a"), ord("z")), 20)
LOOPING = SamplingParams(0, logit_bias={ord("a"): 40, ord("b"): 39})


@pytest.fixture(scope="module", params=KINDS)
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("engine") / "model.gguf", request.param)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def asking(model, tokens, max_tokens=20, seed=0, sampling=None, **others):
    guard = replace(model.guard, guard=sampling is LOOPING and Guard(sensitivity=8, max_retries=2))
    guard = replace(guard, messages=[{"role": "user", "content": "Hi"}])
    sampling = sampling or SamplingParams(1.5, seed=seed, logit_bias=LETTERS)
    others = {"guard": guard, "logprobs": 1} | others
    return model.request(tokens, sampling, max_tokens=max_tokens, **others)


def finish(model, *requests):
    sequences = [model.engine.add(request) for request in requests]
    while not all(each.is_finished for each in sequences):
        model.engine.step()
    return sequences


def assert_right(path, sequence):
    """Its logprobs are those of its own tokens, read afresh."""
    assert sequence.error is None
    with closing(chat_model(path)) as model:
        request = asking(model, sequence.tokens.tolist(), 0, prompt_logprobs=True)
        expected = finish(model, request)[0].prompt_logprobs
    found = sequence.prompt_logprobs + sequence.answer.logprobs
    assert [each.logprob for each in found] == pytest.approx(
        [each.logprob for each in expected[-len(found) :]], abs=0.05
    )


def test_each_sequence_rewinds_on_its_own(path):
    model = chat_model(path, n_parallel=3)
    loops = [asking(model, prompt(40 * n, n), 500, sampling=LOOPING, stream=n == 2) for n in (1, 2)]
    *rewound, calm, late = finish(
        model, *loops, *(asking(model, prompt(n, n), 300) for n in (3, 300))
    )
    assert all(each.report().discarded_tokens for each in rewound)
    assert len(calm.answer) == len(late.answer) == 300
    for each in (*rewound, calm, late):
        assert_right(path, each)


@pytest.mark.parametrize(("cache_mib", "flash_attn"), [(0, "auto"), (64, "on"), (64, "off")])
def test_answers_that_outgrow_the_shared_context_take_turns(path, cache_mib, flash_attn):
    model = chat_model(path, n_ctx=256, n_parallel=4, cache_mib=cache_mib, flash_attn=flash_attn)
    for each in finish(model, *(asking(model, prompt(30 + 70 * n, n), None) for n in range(4))):
        assert (len(each.tokens), each.report().stop_cause) == (256, "length")
        assert_right(path, each)


def test_conversations_keep_their_prefixes_though_only_one_fits(path):
    model, system = chat_model(path, n_ctx=512, n_parallel=3), prompt(200)
    histories = [system + prompt(100, seed) for seed in (1, 2, 3)]
    for turn in range(3):
        for history in histories:
            (sequence,) = finish(model, asking(model, list(history)))
            assert turn == 0 or sequence.trace.cached_tokens == len(history) - 11
            history[:] = sequence.tokens.tolist() + prompt(10, turn)
    assert_right(path, sequence)


def test_choices_of_one_prompt_read_it_once(path):
    model = chat_model(path, n_parallel=3)
    first, *others = finish(model, *(asking(model, prompt(300), seed=seed) for seed in range(3)))
    for each in others:
        assert each.trace.cached_tokens >= 300 - 16
        assert each.answer.tokens != first.answer.tokens
        assert_right(path, each)


def test_a_scored_prefix_is_not_scored_again(path):
    model = chat_model(path, n_parallel=2)
    endings = (prompt(200) + prompt(9, seed) for seed in range(4))
    *_, last = finish(model, *(asking(model, each, 1, prompt_logprobs=True) for each in endings))
    assert len(last.prompt_logprobs) == 208
    assert last.trace.cached_tokens >= 128
    assert_right(path, last)


def test_a_long_prompt_is_read_between_the_tokens_of_others(tiny_path):
    model = chat_model(tiny_path, n_parallel=3)
    essay = model.engine.add(asking(model, prompt(5), 500))
    model.engine.step()
    long = model.engine.add(asking(model, prompt(1000, 1)))
    model.engine.step()
    (short,) = finish(model, asking(model, prompt(20, 2), 5))
    assert (len(essay.answer), len(short.answer), len(long.answer)) == (8, 5, 0)


@pytest.mark.parametrize("where", ["sampler", "decode"])
def test_a_failure_stays_with_its_sequence(path, where, monkeypatch):
    model = chat_model(path, n_parallel=3)
    context = model.engine.context

    def decode(entries, real=context.decode):
        rows = real(entries)
        if any(token == 257 for token, *_ in entries):
            raise RuntimeError("llama_decode returned -3")
        return rows

    def fails(tokens, logits):
        return logits if len(tokens) < 12 else logits * np.nan

    monkeypatch.setattr(context, "decode", decode)
    faults = {"sampler": {"logits_processor": [fails]}, "decode": {"logit_bias": {257: 99}}}
    bad = asking(model, prompt(9), sampling=SamplingParams(0, **faults[where]))
    before, failed, after = finish(
        model, asking(model, prompt(7, 1)), bad, asking(model, prompt(8, 2))
    )
    with pytest.raises((RuntimeError, ValueError), match=r"returned -3|no token"):
        list(failed.events())
    for each in (before, after):
        assert len(each.answer) == 20
        assert_right(path, each)


def test_the_last_one_left_is_packed_into_the_first_cells(tiny_path, monkeypatch):
    model, restored = chat_model(tiny_path, n_parallel=2), []
    restore = state.restore
    monkeypatch.setattr(state, "restore", lambda *given: restored.append(1) or restore(*given))
    long = model.engine.add(asking(model, prompt(1500), 3))
    while not long.answer:
        model.engine.step()
    (short,) = finish(model, asking(model, prompt(20, 1), 50))
    assert len(restored) == 1
    assert_right(tiny_path, short)


@pytest.fixture(scope="module")
def exact_pair(tiny_path):
    shared = chat_model(tiny_path, exact=True, n_ctx=512, n_parallel=4)
    with closing(shared), closing(chat_model(tiny_path, exact=True, n_ctx=512)) as alone:
        shared.kls = alone.kls = fresh_state(Filter.from_gains(0.7), N_VOCAB)
        yield shared, alone


ARRIVALS = st.fixed_dictionaries(
    {
        "tokens": st.builds(prompt, st.sampled_from([1, 40, 41, 200, 400]), st.integers(0, 1)),
        "max_tokens": st.sampled_from([0, 1, 30, 300]),
        "seed": st.integers(0, 9),
        "sampling": st.sampled_from([None, LOOPING]),
        "stream": st.booleans(),
        "prompt_logprobs": st.booleans(),
    }
)


@settings(max_examples=15)
@given(st.lists(st.tuples(ARRIVALS, st.integers(0, 40), st.booleans()), min_size=2, max_size=7))
def test_in_exact_mode_neighbours_change_no_bit(exact_pair, arrivals):
    def run(model, arrivals):
        texts = {}

        def step():
            model.engine.step()
            for each in texts:
                texts[each] += "".join(e.text for e in each.events() if isinstance(e, Delta))

        for options, steps, leaves in arrivals:
            texts[sequence := model.engine.add(asking(model, **options))] = ""
            for _ in range(steps):
                step()
            if leaves:
                model.engine.abort(sequence)
                del texts[sequence]
        while not all(each.is_finished for each in texts):
            step()
        return [(texts[e], e.prompt_logprobs, e.answer.logprobs, e.report()) for e in texts]

    shared, alone = exact_pair
    expected = [
        run(alone, [(options, 0, False)])[0] for options, _, leaves in arrivals if not leaves
    ]
    assert run(shared, arrivals) == expected
