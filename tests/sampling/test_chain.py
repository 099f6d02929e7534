"""Our sampler inside real llama.cpp chains."""

from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Filter
from pykls._native import lib
from pykls.sampling.chain import Chain, own_sampler
from pykls.sampling.filter import fresh_state
from pykls.sampling.params import SamplingParams
from tests.helpers.twins import entropy

pytestmark = pytest.mark.usefixtures("_each_kernel")

NO_TOKENS = np.zeros(0, dtype=np.intc)
SETTINGS = [
    SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0),
    SamplingParams(temperature=1.5, top_k=40, top_p=0.95, min_p=0.01),
    SamplingParams(temperature=3, top_k=200, top_p=1, min_p=0, typical_p=0.9),
    SamplingParams(temperature=1, top_k=0, top_p=0.9, min_p=0),
    SamplingParams(
        temperature=1, top_k=0, top_p=1, min_p=0, mirostat_mode=1, mirostat_tau=5, mirostat_eta=0.3
    ),
    SamplingParams(
        temperature=1, top_k=0, top_p=1, min_p=0, mirostat_mode=2, mirostat_tau=5, mirostat_eta=0.3
    ),
]


def watching(n_vocab, kls=None):
    return own_sampler(n_vocab, kls and fresh_state(kls, n_vocab), measures_entropy=True)


def random_logits(seed, steps, n_vocab):
    return np.random.default_rng(seed).normal(0, 2, (steps, n_vocab)).astype(np.float32)


def draws(chain, rows):
    return [chain.sample(logits, NO_TOKENS) for logits in rows]


@given(
    params=st.sampled_from(SETTINGS),
    n_vocab=st.sampled_from([3, 41, 500, 5000]),
    decimals=st.sampled_from([0, 2, 6]),
    seed=st.integers(0, 2**31),
)
def test_watching_changes_no_pick_even_among_equal_logits(params, n_vocab, decimals, seed):
    rows = random_logits(seed, 12, n_vocab).round(decimals)
    ours = Chain(n_vocab, replace(params, seed=seed), own=watching(n_vocab))
    assert draws(ours, rows) == draws(Chain(n_vocab, replace(params, seed=seed)), rows)


@given(params=st.sampled_from(SETTINGS), active=st.sampled_from([None, 16, 1024]))
def test_the_chain_picks_from_what_the_filter_gives(params, active):
    kls, rows = Filter.from_gains(0.2, active), random_logits(0, 30, 5000)
    rows += 3 * random_logits(1, 1, 5000)  # some tokens are always likely
    filtered = [kls.step(logits) for logits in rows]
    picked = draws(Chain(5000, replace(params, seed=7), own=watching(5000, kls)), rows)
    assert picked == draws(Chain(5000, replace(params, seed=7)), filtered)
    assert picked != draws(Chain(5000, replace(params, seed=7)), rows)


@pytest.mark.parametrize("spread", [0, 0.5, 3, 40])
def test_entropy_is_that_of_the_filtered_logits(spread):
    n_vocab, kls = 151_936, Filter.from_gains(0.5, warmup=0)
    sampler = watching(n_vocab, kls)
    chain = Chain(n_vocab, SETTINGS[0], own=sampler)
    for logits in random_logits(1, 3, n_vocab) * np.float32(spread):
        logits[::50] = -np.inf
        chain.sample(logits, NO_TOKENS)
        expected = entropy(kls.step(logits))
        assert lib.pykls_sampler_entropy(sampler.handle) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("params", SETTINGS)
@pytest.mark.parametrize("kept", [0, 9])
def test_a_rewind_restores_penalties_random_state_and_mirostat(params, kept):
    def new_chain():
        penalties = {"last_n_tokens_size": 16, "repeat_penalty": 1.5, "frequency_penalty": 1}
        return Chain(60, replace(params, seed=3, **penalties), own=watching(60))

    rows = random_logits(2, 40, 60)
    expected = draws(new_chain(), rows)
    chain = new_chain()
    draws(chain, [*rows[:kept], *random_logits(3, 30, 60) * 10])
    chain.begin_override(SETTINGS[2])
    draws(chain, rows[:5])
    chain.rewind(kept)
    assert draws(chain, rows[kept:]) == expected[kept:]


def test_after_a_rewind_the_filter_warms_up_afresh():
    chain = Chain(2, SETTINGS[0], own=watching(2, Filter.from_gains(0.1, warmup=0)))
    rows = np.array([[5, 0], [0, 5]], dtype=np.float32)
    assert draws(chain, rows) == [0, 0]
    chain.rewind(1)
    assert draws(chain, rows[1:]) == [1]


def test_llama_cpp_can_name_clone_copy_reset_and_free_it():
    def pick(sampler, *logits):
        return draws(Chain(2, SETTINGS[0], own=sampler), np.array([logits], np.float32))[0]

    original = watching(2, Filter.from_gains(0.1, warmup=0))
    assert llama_cpp.llama_sampler_name(original.pointer) == b"pykls"
    pick(original, 5, 0)
    clone, copy = original.clone(), watching(2, Filter.from_gains(0.1, warmup=0))
    llama_cpp.llama_sampler_copy(original.pointer, copy.pointer)
    llama_cpp.llama_sampler_reset(original.pointer)
    assert [pick(sampler, 0, 5) for sampler in (original, clone, copy)] == [1, 0, 0]


def test_it_runs_under_llama_sampler_sample(tiny):
    tiny.eval(list(b"hello"))
    sampler = watching(tiny.n_vocab())
    chain = Chain(tiny.n_vocab(), SETTINGS[0], own=sampler)
    assert llama_cpp.llama_sampler_sample(chain._whole.pointer, tiny.ctx, -1) == tiny.sample(temp=0)
    assert lib.pykls_sampler_entropy(sampler.handle) > 0
