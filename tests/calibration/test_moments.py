"""The method of moments, on simulated streams whose Q and R are known."""

import numpy as np
import pytest

from pykls.calibration.moments import Moments, MomentSettings, steady_state_gain

RAW = {"huber": 0, "shrinkage": 0, "centre": False}


def walks(q, r, sequences=40, steps=100, tokens=200, seed=0):
    random = np.random.default_rng(seed)
    moves = random.normal(0, np.sqrt(q), (sequences, steps, tokens))
    return moves.cumsum(axis=1) + random.normal(0, np.sqrt(r), moves.shape)


def fit(streams, block=37, tokens=None, **settings):
    moments = Moments(streams.shape[-1], MomentSettings(**RAW | {"bands": 1} | settings))
    for stream in streams.astype(np.float32):
        moments.start_sequence()
        for start in range(0, len(stream), block):
            moments.add(stream[start : start + block], np.array(tokens or [0]))
    return moments.fit()


def assert_recovers(gain, q, r):
    np.testing.assert_allclose([gain.q, gain.r], np.reshape([q, r], (2, -1)), rtol=0.06)


@pytest.mark.parametrize(("q", "r"), [(1, 1), (0.2, 1), (4, 0.5)])
def test_recovers_q_and_r(q, r):
    gain, diagnostics = fit(walks(q, r))
    assert_recovers(gain, q, r)
    assert diagnostics["share_of_bands_with_gamma1_not_negative"] == 0


def test_the_size_of_blocks_changes_nothing():
    streams = walks(1, 1, sequences=3)
    np.testing.assert_allclose(fit(streams, block=1)[0].q, fit(streams, block=100)[0].q, rtol=1e-4)


def test_jumps_between_sequences_and_drift_are_not_counted():
    streams = walks(1, 1) + np.arange(40)[:, None, None] * 500 + np.arange(100)[:, None] * 2
    assert_recovers(fit(streams)[0], 1, 1)


def test_centring_removes_a_level_that_jumps():
    streams = walks(1, 1) + np.random.default_rng(1).normal(0, 7, (40, 100, 1))
    assert fit(streams)[0].r > 30
    assert_recovers(fit(streams, centre=True)[0], 1, 1)


def test_clipping_withstands_outliers():
    streams = walks(1, 1)
    streams[np.random.default_rng(1).random(streams.shape) < 0.0004] += 200
    assert fit(streams)[0].r > 10
    assert_recovers(fit(streams, huber=4)[0], 1, 1)


def two_kinds():
    return np.concatenate([walks(1, 0.5), walks(1, 3, seed=1) + 300], axis=2)


def test_bands_by_size_tell_two_kinds_of_noise_apart():
    gain, _ = fit(two_kinds(), bands=2)
    assert gain.bands.tolist() == [0] * 200 + [1] * 200
    assert_recovers(gain, [1, 1], [0.5, 3])


def test_shrinkage_draws_bands_together():
    assert_recovers(fit(two_kinds(), bands=2, shrinkage=0.4)[0], [1, 1], [1, 2.5])


def test_bands_by_frequency_keep_unseen_tokens_together():
    gain, _ = fit(two_kinds(), bands=8, band_by="frequency", tokens=list(range(200)))
    assert gain.bands.tolist() == [1] * 200 + [0] * 200


@pytest.mark.parametrize(("sequences", "bands"), [(110, 12), (40, 4), (5, 1)])
def test_bands_with_too_few_differences_are_merged(sequences, bands):
    assert len(fit(walks(1, 1, sequences, tokens=12), bands=None)[0].gain) == bands


def test_the_diagnostic_flags_streams_that_are_no_random_walk():
    gain, diagnostics = fit(walks(1, 0).cumsum(axis=1))
    assert diagnostics["share_of_bands_with_gamma1_not_negative"] == 1
    assert gain.gain[0] == pytest.approx(1 - 1e-4)


def test_the_gain_is_the_limit_of_the_kalman_recursion():
    q, r, variance = np.array([1, 0.01, 50, 1e-7]), np.array([1, 4, 0.1, 1]), 0
    for _ in range(50_000):
        gain = (variance + q) / (variance + q + r)
        variance = (1 - gain) * (variance + q)
    np.testing.assert_allclose(steady_state_gain(q, r), gain, rtol=1e-6)
