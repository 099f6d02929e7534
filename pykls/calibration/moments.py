"""Kalman gains by the method of moments, from the quantized model's logits alone.

If a logit is a random walk with variance Q a step, seen through noise of variance R, then its
differences have variance Q + 2R and lag-one covariance -R.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls.backend.arrays import Logits, Tokens
from pykls.gguf.gains import KalmanGain

Values = NDArray[np.float64]

FEWEST_DIFFERENCES = 10_000  # in a band
_LEAST_VARIANCE = 1e-12
_LEAST_GAIN = 1e-4
_DEVIATIONS_PER_MEDIAN = 1.4826  # for a normal distribution
_SCALE_SAMPLE = 64
_ACTIVE = 1024
_WARMUP = 2


@dataclass(frozen=True)
class MomentSettings:
    bands: int | None = 8  # None gives each token its own, as far as the text allows
    band_by: str = "size"  # or "frequency"
    huber: float = 5.0  # differences are clipped at this many deviations; 0 for no clipping
    shrinkage: float = 0.1
    centre: bool = True


def steady_state_gain(q: Values, r: Values) -> Values:
    """Written so that nothing cancels when Q is far below R."""
    prior_variance = (q + np.sqrt(q * q + 4 * q * r)) / 2
    gain: Values = np.clip(q / prior_variance, _LEAST_GAIN, 1 - _LEAST_GAIN)
    return gain


class Moments:
    """Running sums for each token. Bands are formed at the end, so one pass is enough."""

    def __init__(self, n_vocab: int, settings: MomentSettings) -> None:
        self.settings = settings
        self._steps = self._differences = self._pairs = 0
        self._size = np.zeros(n_vocab)
        self._frequency = np.zeros(n_vocab)
        self._sum, self._squares = np.zeros((2, n_vocab))
        self._later, self._earlier, self._products = np.zeros((3, n_vocab))
        self._recent = np.empty((0, n_vocab), dtype=np.float32)
        # Clipping waits until there are enough differences to tell their scale.
        self._bound: Logits | None = None
        self._waiting: list[tuple[Logits, int]] = []

    def start_sequence(self) -> None:
        self._recent = self._recent[:0]

    def add(self, logits: Logits, tokens: Tokens) -> None:
        """The next steps of the current sequence, and the tokens that followed them."""
        if self.settings.centre:
            logits = logits - logits.mean(axis=1, keepdims=True)
        self._steps += len(logits)
        self._size += np.abs(logits).sum(axis=0)
        np.add.at(self._frequency, tokens, 1)
        counted = max(0, len(self._recent) - 1)
        rows = np.concatenate([self._recent, logits])
        self._recent = rows[-2:].copy()
        self._waiting.append((np.diff(rows, axis=0), counted))
        if self._bound is not None or sum(len(d) for d, _ in self._waiting) >= _SCALE_SAMPLE:
            self._accumulate()

    def _accumulate(self) -> None:
        if self._bound is None:
            sample = np.abs(np.concatenate([differences for differences, _ in self._waiting]))
            scale = _DEVIATIONS_PER_MEDIAN * np.median(sample, axis=0)
            self._bound = np.where(
                self.settings.huber * scale > 0, self.settings.huber * scale, np.inf
            )
        for differences, counted in self._waiting:
            np.clip(differences, -self._bound, self._bound, out=differences)
            fresh, later, earlier = differences[counted:], differences[1:], differences[:-1]
            self._differences += len(fresh)
            self._sum += fresh.sum(axis=0)
            self._squares += np.einsum("tv,tv->v", fresh, fresh)
            self._pairs += len(later)
            self._later += later.sum(axis=0)
            self._earlier += earlier.sum(axis=0)
            self._products += np.einsum("tv,tv->v", later, earlier)
        self._waiting.clear()

    def fit(self) -> tuple[KalmanGain, dict[str, Any]]:
        """The gain, and its diagnostics."""
        if self._waiting:
            self._accumulate()
        if self._pairs < 2:
            raise ValueError("the method of moments needs sequences of at least three tokens")
        bands = self._form_bands()
        tokens = np.bincount(bands)
        gamma0, gamma1 = self.autocovariances(bands)
        q, r = (self._shrunk(each) for each in (gamma0 + 2 * gamma1, -gamma1))

        gain, q32, r32 = (each.astype(np.float32) for each in (steady_state_gain(q, r), q, r))
        diagnostics = {
            "bands": len(tokens),
            "band_by": self.settings.band_by,
            "huber": self.settings.huber,
            "shrinkage": self.settings.shrinkage,
            "mean_gain": float(np.average(gain, weights=tokens)),
            "mean_gamma0": float(np.average(gamma0, weights=tokens)),
            "mean_gamma1": float(np.average(gamma1, weights=tokens)),
            # The random walk needs a negative covariance, so these bands contradict it.
            "share_of_bands_with_gamma1_not_negative": float((gamma1 >= 0).mean()),
        }
        centre = self.settings.centre
        return KalmanGain(
            gain, q32, r32, bands.astype(np.uint32), _ACTIVE, _WARMUP, centre
        ), diagnostics

    def autocovariances(self, bands: NDArray[np.intp]) -> tuple[Values, Values]:
        """Of the differences in each band, at lags 0 and 1."""

        def pooled(values: Values) -> Values:
            return np.bincount(bands, values).astype(np.float64)

        count, pairs = np.bincount(bands) * self._differences, np.bincount(bands) * self._pairs
        gamma0 = (pooled(self._squares) - pooled(self._sum) ** 2 / count) / (count - 1)
        drift = pooled(self._later) * pooled(self._earlier) / pairs
        return gamma0, (pooled(self._products) - drift) / (pairs - 1)

    def _shrunk(self, estimates: Values) -> Values:
        floored = np.maximum(estimates, _LEAST_VARIANCE)
        share = self.settings.shrinkage
        shrunk: Values = (1 - share) * floored + share * floored.mean()
        return shrunk

    def _form_bands(self) -> NDArray[np.intp]:
        """Quantiles of the chosen statistic. A band with too few differences joins the next."""
        statistic = self._frequency if self.settings.band_by == "frequency" else self._size
        n_vocab = len(statistic)
        order = np.argsort(statistic, kind="stable")
        if self.settings.bands is None:
            starts = np.arange(n_vocab)
        else:
            quantiles = np.arange(self.settings.bands) * n_vocab // self.settings.bands
            # Equal values, such as those of all unseen tokens, stay together.
            starts = np.unique(np.searchsorted(statistic[order], statistic[order][quantiles]))
        fewest_tokens = -(-FEWEST_DIFFERENCES // self._differences)
        kept = [0]
        for start in starts.tolist():
            if start - kept[-1] >= fewest_tokens and n_vocab - start >= fewest_tokens:
                kept.append(start)
        bands = np.empty(n_vocab, dtype=np.intp)
        bands[order] = np.searchsorted(kept, np.arange(n_vocab), side="right") - 1
        return bands
