"""The filter and the monitor again, as plainly as NumPy allows."""

import numpy as np

MASKED_AT = -1e4


def best(values_by_token, count):
    return sorted(values_by_token, key=lambda token: (-values_by_token[token], token))[:count]


class FilterTwin:
    def __init__(self, gains, active, warmup, centre):
        self.gains, self.active, self.warmup, self.centre = gains, active, warmup, centre
        self.estimates = {}
        self.steps = 0

    def step(self, logits):
        usable = {token: logit for token, logit in enumerate(logits) if logit > MASKED_AT}
        members = set(usable)
        if self.active is not None and self.active < len(logits):
            half = self.active // 2
            members &= {*best(usable, self.active - half), *best(self.estimates, half)}
        level = np.mean(list(usable.values()), dtype=float) if self.centre and usable else 0.0

        filtered, estimates = logits.astype(float), {}
        for token in members:
            observed = float(logits[token]) - level
            previous = self.estimates.get(token, observed)
            gain = self.gains[token] if self.steps >= self.warmup else 1
            estimates[token] = previous + gain * (observed - previous)
            filtered[token] = estimates[token] + level
        self.estimates = estimates
        self.steps += 1
        return filtered


def entropy(logits):
    shifted = logits[np.isfinite(logits)].astype(float) - logits.max()
    log_p = shifted - np.log(np.exp(shifted).sum())
    return -(np.exp(log_p) * log_p).sum()


def monitor_twin(guard, tokens, entropies):
    """The paper's score, statistic and alarm after each token."""
    n = guard.ngram
    ngrams = [tokens[end - n : end] if end >= n else None for end in range(1, len(tokens) + 1)]
    covered = np.zeros(len(tokens), dtype=bool)
    found = np.zeros(len(tokens))  # how many tokens each step showed to be repeats
    mean = variance = statistic = 0.0
    for t, (ngram, value) in enumerate(zip(ngrams, entropies, strict=True)):
        if ngram and ngram in ngrams[:t]:
            found[t] = (~covered[t + 1 - n : t + 1]).sum()
            covered[t + 1 - n : t + 1] = True
        repetition = min(1, found[max(0, t + 1 - guard.window) :].sum() / guard.window)

        spike = t >= 8 and value - mean > 2 * (np.sqrt(variance) + 0.1)
        rate, excess = 1 / min(t + 1, 32), value - mean
        mean, variance = mean + rate * excess, (1 - rate) * (variance + rate * excess**2)

        score = min(1, 0.7 * repetition + 0.3 * spike)
        statistic += np.log1p(guard.bet * (score - 0.41))
        if guard.delta is None:
            statistic = max(0, statistic)
        threshold = guard.tau if guard.delta is None else np.log(1 / guard.delta)
        yield score, statistic / threshold, statistic >= threshold
        statistic *= statistic < threshold


def matrix_gain_twin(gain, output_matrix, logits):
    """The formulas of docs/format.md."""
    logits = logits.astype(float)
    usable = logits > MASKED_AT
    seen = usable[gain.anchors]
    deviations = np.where(seen, logits[gain.anchors] - gain.anchor_means, 0)
    deviations[seen] -= deviations[seen].mean() if seen.any() else 0
    factors = gain.projection_scales * (gain.projection.reshape(gain.rank, -1) @ deviations)
    shift = gain.expansion_scales * (gain.expansion.reshape(-1, gain.rank) @ factors)

    members = best({token: logits[token] for token in np.flatnonzero(usable)}, gain.active)
    raw = output_matrix[members] @ shift + gain.bias_scale * gain.bias[members]
    raw += gain.sharpening * logits[members]
    corrections = raw - raw[len(members) // 2 :].mean() - gain.tail_offset
    logits[members] += np.clip(corrections, -gain.limit, gain.limit)
    return logits
