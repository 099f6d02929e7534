"""Counts of yes and no, and ratios, with their uncertainty."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest

_RESAMPLES = 4000


def share(hits: Sequence[bool]) -> str:
    """With Wilson's 95% interval."""
    count, total = int(sum(hits)), len(hits)
    if not total:
        return "none"
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count}/{total}, {count / total:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> tuple[int, int, float]:
    """How often only the first is right, how often only the second, and the exact two-sided p."""
    pairs = list(zip(first, second, strict=True))
    wins, losses = pairs.count((True, False)), pairs.count((False, True))
    return wins, losses, float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Of the sums, with a 95% interval from a bootstrap over the pairs."""
    pairs = np.array([ours, theirs], dtype=np.float64)
    drawn = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
    low, high = np.percentile(np.divide(*pairs[:, drawn].sum(axis=2)), [2.5, 97.5])
    return f"{sum(ours) / sum(theirs):.3f} ({low:.3f} to {high:.3f})"
