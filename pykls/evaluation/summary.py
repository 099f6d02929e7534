"""From scores to figures with intervals."""

import math
from dataclasses import dataclass

from pykls.evaluation.intervals import Bootstrap, Estimate
from pykls.evaluation.scores import Scores


@dataclass(frozen=True)
class Figures:
    perplexity: Estimate
    kl: Estimate | None = None
    kl_99: Estimate | None = None
    kl_999: Estimate | None = None
    top1_agreement: Estimate | None = None


@dataclass(frozen=True)
class Change:
    """What a filter does, as a share of the unfiltered figure. Below zero is better."""

    perplexity: Estimate
    kl: Estimate | None


def figures(scores: Scores) -> Figures:
    bootstrap = Bootstrap(scores.documents)
    perplexity = bootstrap.mean(scores.surprise).through(_exp)
    if scores.kl is None or scores.agrees is None:
        return Figures(perplexity)
    tails = (bootstrap.upper_quantile(scores.kl, share) for share in (0.99, 0.999))
    kl_99, kl_999 = tails
    return Figures(
        perplexity, bootstrap.mean(scores.kl), kl_99, kl_999, bootstrap.mean(scores.agrees)
    )


def change(plain: Scores, filtered: Scores) -> Change:
    bootstrap = Bootstrap(plain.documents)
    perplexity = bootstrap.mean(filtered.surprise - plain.surprise).through(lambda x: _exp(x) - 1)
    if plain.kl is None or filtered.kl is None:
        return Change(perplexity, None)
    return Change(perplexity, bootstrap.ratio(filtered.kl - plain.kl, plain.kl))


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # a ruined model must still fit in JSON
