import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Filter
from tests.helpers.twins import FilterTwin

pytestmark = pytest.mark.usefixtures("_each_kernel")


def plain(gain, active=None, **options):
    return Filter.from_gains(gain, active, **{"warmup": 0, "centre": False} | options)


def run(kls, *steps):
    return [kls.step(logits).tolist() for logits in steps][-1]


@given(
    n_vocab=st.sampled_from([1, 5, 64, 65, 700, 4100]),
    active=st.sampled_from([None, 1, 2, 9, 64, 1024]),
    warmup=st.integers(0, 3),
    centre=st.booleans(),
    seed=st.integers(0, 2**32 - 1),
)
def test_matches_its_twin(n_vocab, active, warmup, centre, seed):
    random = np.random.default_rng(seed)
    gains, bands = random.uniform(0.05, 1, 8), random.integers(0, 8, n_vocab)
    ours = Filter.from_gains(gains, active, bands=bands, warmup=warmup, centre=centre)
    twin = FilterTwin(gains[bands], active, warmup, centre)
    usual = random.normal(0, 3, n_vocab)
    for _ in range(8):
        logits = (usual + random.normal(random.normal(0, 20), 2, n_vocab)).astype(np.float32)
        logits[random.random(n_vocab) < 0.05] = random.choice([-np.inf, -1e9])
        np.testing.assert_allclose(ours.step(logits), twin.step(logits), atol=1e-4)


def test_moves_by_the_gain():
    assert run(plain(0.25), [0, 8], [4, 0]) == [1, 6]


def test_the_argmax_weighs_estimates_inside_the_set_against_logits_outside():
    # Token 0 has the best logit, but its estimate falls below token 2, which is not in the set.
    assert run(plain([0.25, 0.5, 0.5], 1), [1, 0, 0], [9, 0, 4]) == [3, 0, 4]


def test_a_token_with_a_poor_logit_stays_a_candidate_by_its_estimate():
    assert run(plain(0.25, 2), [8, 0, 0], [-4, 3, 2]) == [5, 3, 2]


def test_an_evicted_token_starts_cold():
    assert run(plain(0.5, 2), [8, 0, 0], [0, 20, 0], [0, 20, 0], [30, 0, 0])[0] == 30


def test_equal_logits_go_to_the_lower_token():
    assert run(plain(0.5, 1), [0, 2, 2], [0, 4, 4]) == [0, 3, 4]


def test_warm_up_passes_logits_through_again_after_a_reset():
    kls = plain(0.5, warmup=2)
    for _ in range(2):
        assert [run(kls, [value]) for value in (0, 8, 0)] == [[0], [8], [4]]
        kls.reset()


def test_by_default_an_offset_of_all_logits_changes_nothing():
    random = np.random.default_rng(1)
    level, jumping = Filter.from_gains(0.5, 16), Filter.from_gains(0.5, 16)
    for offset in (0, 40, -70, 25, 3):
        logits = random.normal(0, 3, 200)
        np.testing.assert_allclose(
            jumping.step(logits + offset) - offset, level.step(logits), atol=1e-4
        )


def test_a_gain_of_one_changes_no_bit():
    kls = Filter.from_gains(1.0)
    for logits in np.random.default_rng(2).normal(5, 3, (6, 3000)).astype(np.float32):
        assert kls.step(logits).tobytes() == logits.tobytes()


def test_step_returns_a_new_array_and_takes_a_strided_one():
    kls = plain(0.5)
    logits = np.array([2, -1, 4, -1], dtype=np.float32)[::2]
    first, second = kls.step([0, 0]), kls.step(logits)
    assert (first.tolist(), second.tolist(), logits.tolist()) == ([0, 0], [1, 2], [2, 4])
    assert second.dtype == np.float32


@pytest.mark.parametrize("duplicate", [Filter.clone, copy.copy, copy.deepcopy])
def test_a_clone_goes_its_own_way(duplicate):
    kls = plain(0.5)
    kls.step([8])
    clone = duplicate(kls)
    assert (run(kls, [0]), run(clone, [16])) == ([4], [12])


def test_a_pickle_keeps_the_settings():
    assert run(pickle.loads(pickle.dumps(plain([0.25, 0.5]))), [0, 0], [4, 4]) == [1, 2]


@pytest.mark.parametrize(
    ("logits", "cause"),
    [([np.nan, 0], "NaN"), ([np.inf, 0], r"\+inf"), ([0], "expected 2"), ([[0, 0]], "dimension")],
)
def test_bad_logits_are_refused_and_leave_no_trace(logits, cause):
    kls = plain(0.5)
    kls.step([8, 8])
    with pytest.raises(ValueError, match=cause):
        kls.step(logits)
    assert run(kls, [0, 0]) == [4, 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gain": 0}, "gain must be above 0"),
        ({"gain": [0.5, 1.5]}, "got 1.5"),
        ({"gain": np.nan}, "got nan"),
        ({"gain": []}, "flat sequence"),
        ({"gain": 0.5, "active": 0}, "active"),
        ({"gain": 0.5, "warmup": -1}, "warmup"),
        ({"gain": [0.5, 0.6], "bands": [0, 2]}, "bands must be from 0 to 1"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        Filter.from_gains(**options)
