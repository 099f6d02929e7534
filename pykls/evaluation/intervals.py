"""Bootstrap intervals. Documents are resampled whole, since their tokens are not independent."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from pykls.evaluation.scores import Values

_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A value, and its interval."""

    value: float
    low: float
    high: float

    def through(self, rising: Callable[[float], float]) -> "Estimate":
        return Estimate(*(float(rising(each)) for each in (self.value, self.low, self.high)))

    def within(self, values: Values) -> "Estimate":
        """Widening must not carry a bound past all that was seen, such as below a KL of zero."""
        return self.through(lambda bound: min(max(bound, values.min()), values.max()))


def _widening(documents: int, upper: float) -> float:
    """With few documents a bootstrap is too sure, by about Student's t over the normal quantile."""
    freedom, z2 = max(1, documents - 1), NormalDist().inv_cdf(upper) ** 2
    student = 1 + (z2 + 1) / (4 * freedom) + (5 * z2**2 + 16 * z2 + 3) / (96 * freedom**2)
    return student * math.sqrt(documents / freedom)


class Bootstrap:
    """Uses the same resamples for everything, so that differences are paired."""

    def __init__(self, documents: NDArray[np.int64], level: float = 0.95) -> None:
        self._upper = (1 + level) / 2
        _, self._document = np.unique(documents, return_inverse=True)
        self._count = int(self._document.max()) + 1

    def _resampled(self, statistic: Callable[[NDArray[np.int64]], float]) -> Estimate:
        """`statistic` is given how often each document was drawn."""
        random = np.random.default_rng(0)
        draws = (random.integers(self._count, size=self._count) for _ in range(_RESAMPLES))
        found = [statistic(np.bincount(draw, minlength=self._count)) for draw in draws]
        value = statistic(np.ones(self._count, dtype=np.int64))
        bounds = np.quantile(found, (1 - self._upper, self._upper))
        low, high = value + _widening(self._count, self._upper) * (bounds - value)
        return Estimate(value, float(low), float(high))

    def ratio(self, numerators: Values, denominators: Values) -> Estimate:
        above, below = (np.bincount(self._document, each) for each in (numerators, denominators))
        return self._resampled(
            lambda drawn: float(drawn @ above) / max(float(drawn @ below), 1e-12)
        )

    def mean(self, values: Values) -> Estimate:
        return self.ratio(values, np.ones_like(values)).within(values)

    def upper_quantile(self, values: Values, share: float) -> Estimate:
        sizes = np.bincount(self._document)
        # No resample reaches past the largest tenth, give or take a short text.
        largest = np.argsort(-values)[: len(values) // 10 + 1000]

        def quantile(drawn: NDArray[np.int64]) -> float:
            above = np.cumsum(drawn[self._document[largest]])
            index = np.searchsorted(above, (1 - share) * (drawn @ sizes), side="right")
            return float(values[largest[min(int(index), len(largest) - 1)]])

        return self._resampled(quantile).within(values)
