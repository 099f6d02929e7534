"""Counts of yes and no, with their uncertainty."""

import math
from collections.abc import Sequence

_Z_95 = 1.96


def share(hits: Sequence[bool]) -> str:
    """With Wilson's 95% interval."""
    count, total = sum(hits), len(hits)
    if not total:
        return "none"
    centre = (count + _Z_95**2 / 2) / (total + _Z_95**2)
    radius = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4) / (total + _Z_95**2)
    low, high = max(0, centre - radius), centre + radius
    return f"{count}/{total}, {count / total:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> tuple[int, int, float]:
    """How often only the first is right, how often only the second, and the exact two-sided p."""
    pairs = list(zip(first, second, strict=True))
    wins, losses = pairs.count((True, False)), pairs.count((False, True))
    tail = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return wins, losses, min(1.0, 2 * tail / 2 ** (wins + losses))
