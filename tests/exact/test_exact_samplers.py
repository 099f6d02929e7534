"""Exact mode's samplers, against llama.cpp's own."""

import hashlib
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls._native import ffi
from pykls.backend.arrays import CANDIDATE
from pykls.backend.binding import HOST
from pykls.backend.samplers import SamplerChain
from pykls.sampling.chain import Chain
from pykls.sampling.params import SamplingParams
from tests.engine.test_engine import asking, finish
from tests.helpers.models import chat_model
from tests.helpers.tiny_models import N_VOCAB

UNCUT = SamplingParams(1, 0, 1, 0)
DRY = {"dry_multiplier": 0.8, "dry_base": 1.3, "dry_allowed_length": 1}
XTC = {"xtc_probability": 0.5, "xtc_threshold": 0.05}
NO_CONTEXT = np.array([], dtype=np.intc)


@pytest.fixture(scope="module")
def vocab(tiny_path):
    with closing(chat_model(tiny_path)) as model:
        yield model.vocab


def random_logits(seed, count=N_VOCAB):
    """From integers, so that they are the same everywhere."""
    data = hashlib.shake_128(str(seed).encode()).digest(2 * count)
    return np.frombuffer(data, "<i2").astype(np.float32) / 2**13


def left_by(sampler, logits):
    """The candidates after it."""
    data, array = np.empty(len(logits), CANDIDATE), ffi.new("pykls_candidates *")
    array.data = start = ffi.cast("pykls_candidate *", data.ctypes.data)
    data["id"], data["logit"], data["p"] = np.arange(len(logits)), logits, 0
    array.size, array.selected = len(logits), -1
    HOST.sampler_apply(sampler.handle, array)
    return data[array.data - start :][: array.size]


def after_dry(vocab, params, tokens, exact):
    chain = SamplerChain(params.dry_samplers(vocab, exact))
    for token in tokens:
        HOST.sampler_accept(chain.handle, token)
    return left_by(chain, random_logits(0))["logit"]


@given(
    st.text("ab:c", min_size=1, max_size=12),
    st.integers(2, 30),
    st.builds(
        SamplingParams,
        dry_multiplier=st.floats(0.01, 100),
        dry_base=st.floats(0.9, 4),
        dry_allowed_length=st.integers(0, 4),
        dry_penalty_last_n=st.integers(0, 100),
        dry_sequence_breakers=st.lists(st.sampled_from([":", "ab", "ca", "bbb", ""]), max_size=2),
    ),
)
def test_dry_gives_llama_cpps_penalties(vocab, unit, copies, params):
    tokens = (unit * copies).encode()
    ours, stock = (after_dry(vocab, params, tokens, exact) for exact in (True, False))
    np.testing.assert_allclose(ours, stock, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("base", "length"), [(1.75, 5), (1.75, 500), (2, 500), (100, 40), (1.0001, 50_000), (1, 900)]
)
def test_dry_counts_a_long_repeat_and_stops_where_llama_cpp_does(vocab, base, length):
    params = SamplingParams(dry_multiplier=0.8, dry_base=base, dry_penalty_last_n=length)
    ours, stock = (after_dry(vocab, params, b"a" * length, exact) for exact in (True, False))
    assert np.flatnonzero(ours != random_logits(0)).tolist() == [ord("a")]
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, stock, rtol=1e-6)


def test_dry_is_never_dropped_for_want_of_a_vocabulary():
    with pytest.raises(ValueError, match="vocabulary"):
        Chain(N_VOCAB, SamplingParams(**DRY), exact=True)


@given(
    st.integers(0, 999),
    st.integers(0, 30),
    st.builds(
        SamplingParams,
        top_k=st.sampled_from([0, 1, 7, 99]),
        top_p=st.sampled_from([1, 0.8]),
        min_p=st.sampled_from([0, 0.1]),
        top_n_sigma=st.sampled_from([-1, 0, 0.3, 1, 2.5]),
        xtc_probability=st.sampled_from([0, 1]),
        xtc_threshold=st.sampled_from([0.03, 0.15, 0.4, 0.6]),
    ),
)
def test_the_same_candidates_are_left_as_in_llama_cpp(seed, banned, params):
    logits = random_logits(seed, 32)
    logits[:banned] = -np.inf
    ours, stock = (left_by(params.picker(32, exact), logits) for exact in (True, False))
    assert set(ours["id"]) == set(stock["id"][stock["logit"] > -np.inf])


@pytest.mark.parametrize(
    "settings",
    [
        XTC,
        {"xtc_probability": 0.2, "xtc_threshold": 0.02, "top_p": 0.9},
        {"dynatemp_range": 0.9, "dynatemp_exponent": 4},
        {"dynatemp_range": 3, "dynatemp_exponent": 0},
        {"dynatemp_range": 2, "dynatemp_exponent": 1, "temperature": 0.3, "top_n_sigma": 1},
        {"dynatemp_range": 2, "dynatemp_exponent": 3, "top_n_sigma": 1, "min_p": 0.01},
        {"dynatemp_range": 1, "dynatemp_exponent": 9, "top_k": 12, **XTC},
    ],
    ids=str,
)
def test_draws_follow_llama_cpps_distribution(settings):
    logits, draws, params = random_logits(1, 30), 5000, replace(UNCUT, **settings)

    def counts(params, exact):
        chain = Chain(len(logits), params, exact=exact)
        return Counter(chain.sample(logits, NO_CONTEXT) for _ in range(draws))

    ours, stock = counts(params, True), counts(params, False)
    without = counts(replace(params, xtc_probability=0, dynatemp_range=0), True)
    assert (ours - stock).total() < 0.04 * draws < (without - stock).total()


@pytest.mark.parametrize(
    ("settings", "golden"),
    [
        ({}, "e56a7017b271"),
        (DRY, "4e6f8bab412b"),
        (XTC | {"top_k": 9}, "fcf2fbe4b51f"),
        ({"top_n_sigma": 0.7}, "f4b49ba52e42"),
        ({"dynatemp_range": 0.6, "dynatemp_exponent": 1.7}, "963ded4adb69"),
    ],
    ids=str,
)
def test_each_sampler_keeps_its_golden_tokens_through_a_rewind(vocab, settings, golden):
    chain = Chain(N_VOCAB, replace(UNCUT, **settings), vocab=vocab, prompt=b"abab", exact=True)
    tokens = [chain.sample(random_logits(step % 3), NO_CONTEXT) for step in range(300)]
    chain.rewind(150)
    assert [chain.sample(random_logits(s % 3), NO_CONTEXT) for s in range(150, 300)] == tokens[150:]
    assert hashlib.sha256(str(tokens).encode()).hexdigest()[:12] == golden


@pytest.mark.parametrize("count", [5, 3000])
def test_candidates_are_ordered_by_logit_and_then_by_token(count):
    logits = random_logits(2, count)
    logits[::2] = np.round(logits[::2])  # ties, and zeros of both signs
    logits[1] = np.inf
    left = left_by(UNCUT.picker(count, exact=True), logits)
    assert left["id"].tolist() == np.argsort(-logits, kind="stable").tolist()


EXTREMES = st.sampled_from([-np.inf, -1, 0, 1e-30, 0.3, 1, 1e30, np.inf])
NUMBERS = """top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent
    dry_multiplier dry_base"""


@given(st.fixed_dictionaries(dict.fromkeys(NUMBERS.split(), EXTREMES)), EXTREMES)
def test_any_settings_pick_a_token_that_is_allowed(vocab, settings, logit):
    logits = np.full(N_VOCAB, -np.inf, dtype=np.float32)
    logits[:4] = 0, 1, -1e30, logit
    chain = Chain(N_VOCAB, replace(UNCUT, **settings), vocab=vocab, prompt=[0] * 9, exact=True)
    assert logits[chain.sample(logits, NO_CONTEXT)] > -np.inf


@pytest.mark.parametrize("name", NUMBERS.split())
def test_a_setting_that_is_no_number_is_refused(name):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: float("nan")})


def test_neighbours_and_speculation_change_no_answer(tiny_path):
    further = {"dry_allowed_length": 12, "top_n_sigma": 2, "dynatemp_range": 0.1}
    settings = DRY | XTC | further | {"xtc_probability": 0.1}
    params = SamplingParams(0.1, logit_bias={ord("a"): 20, ord("b"): 20}, **settings)

    def answers(**options):
        with closing(chat_model(tiny_path, exact=True, **options)) as model:
            prompts = [list(b"one two " * copies) for copies in (2, 5, 9)]
            return finish(model, *(asking(model, each, 120, sampling=params) for each in prompts))

    alone, together = answers(speculate=False), answers(n_parallel=3)
    assert [each.answer.tokens for each in together] == [each.answer.tokens for each in alone]
    assert any(each.trace.drafted for each in together)
