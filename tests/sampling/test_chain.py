"""The filter and the shortlist, before real llama.cpp chains."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Filter
from pykls.sampling.chain import Chain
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


def filtering(n_vocab, params, kls):
    return Chain(n_vocab, params, kls=fresh_state(kls, n_vocab), measures_entropy=True)


def random_logits(seed, steps, n_vocab):
    return np.random.default_rng(seed).normal(0, 2, (steps, n_vocab)).astype(np.float32)


def draws(chain, rows):
    return [chain.sample(logits, NO_TOKENS) for logits in rows]


@given(
    params=st.sampled_from(SETTINGS),
    n_vocab=st.sampled_from([3, 41, 500, 5000]),
    decimals=st.sampled_from([0, 2, 6]),
    seed=st.integers(0, 2**31),
    exact=st.booleans(),
)
def test_a_shortlist_changes_no_pick_even_among_equal_logits(
    params, n_vocab, decimals, seed, exact
):
    rows, params = random_logits(seed, 12, n_vocab).round(decimals), replace(params, seed=seed)
    rows[:, 1 :: seed % 7 + 1] -= [0, np.inf][seed % 2]
    seeing_all = replace(params, logits_processor=[lambda _, scores: scores])
    expected = draws(Chain(n_vocab, seeing_all, exact=exact), rows)
    for measures_entropy in (False, True):
        short = Chain(n_vocab, params, measures_entropy=measures_entropy, exact=exact)
        assert draws(short, rows) == expected


@given(params=st.sampled_from(SETTINGS), active=st.sampled_from([None, 16, 1024]))
def test_the_chain_picks_from_what_the_filter_gives(params, active):
    kls, rows = Filter.from_gains(0.2, active), random_logits(0, 30, 5000)
    rows += 3 * random_logits(1, 1, 5000)  # some tokens are always likely
    filtered = [kls.step(logits) for logits in rows]
    picked = draws(filtering(5000, replace(params, seed=7), kls), rows)
    assert picked == draws(Chain(5000, replace(params, seed=7)), filtered)
    assert picked != draws(Chain(5000, replace(params, seed=7)), rows)


@pytest.mark.parametrize("spread", [0, 0.5, 3, 40])
def test_entropy_is_that_of_the_filtered_logits(spread):
    n_vocab, kls = 151_936, Filter.from_gains(0.5, warmup=0)
    chain = filtering(n_vocab, SETTINGS[0], kls)
    for logits in random_logits(1, 3, n_vocab) * np.float32(spread):
        logits[::50] = -np.inf
        chain.sample(logits, NO_TOKENS)
        expected = entropy(kls.step(logits))
        assert chain.entropy == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("params", SETTINGS)
@pytest.mark.parametrize("kept", [0, 9])
def test_a_rewind_restores_penalties_random_state_and_mirostat(params, kept):
    def new_chain():
        penalties = {"last_n_tokens_size": 16, "repeat_penalty": 1.5, "frequency_penalty": 1}
        return Chain(60, replace(params, seed=3, **penalties), measures_entropy=True)

    rows = random_logits(2, 40, 60)
    expected = draws(new_chain(), rows)
    chain = new_chain()
    draws(chain, [*rows[:kept], *random_logits(3, 30, 60) * 10])
    chain.begin_override(SETTINGS[2])
    draws(chain, rows[:5])
    chain.rewind(kept)
    assert draws(chain, rows[kept:]) == expected[kept:]


def test_after_a_rewind_the_filter_warms_up_afresh():
    chain = filtering(2, SETTINGS[0], Filter.from_gains(0.1, warmup=0))
    rows = np.array([[5, 0], [0, 5]], dtype=np.float32)
    assert draws(chain, rows) == [0, 0]
    chain.rewind(1)
    assert draws(chain, rows[1:]) == [1]
