"""The log-probability martingale, which the e-CUSUM paper shows to be the wrong thing to watch.

Its step is log p(token) + entropy, which has mean zero if tokens are drawn from p. It raises an
alarm when its last 64 steps add up to more than three standard deviations.
"""

import numpy as np

from pykls.backend.arrays import Logits
from pykls.evaluation.scores import log_probabilities

_WINDOW = 64
_DEVIATIONS = 3
# A runaway that meets the cap is in its loop for this long before it.
_LAST_TOKENS = 128


class Martingale:
    def __init__(self, temperature: float) -> None:
        # Greedy decoding has no law of its own, so the model's stands in.
        self._temperature = temperature or 1.0
        self._pending: tuple[Logits, float, float] | None = None
        self._steps: list[float] = []
        self._variances: list[float] = []

    def observe(self, last_token: int, next_logits: Logits) -> None:
        if self._pending:
            logs, entropy, variance = self._pending
            self._steps.append(float(logs[last_token]) + entropy)
            self._variances.append(variance)
        logs = log_probabilities(next_logits / self._temperature)
        weighted = np.exp(logs) * logs
        entropy = -float(weighted.sum())
        self._pending = (logs, entropy, max(0.0, float(weighted @ logs) - entropy**2))

    def alarms_at_end(self) -> bool:
        steps = np.array([0.0, *self._steps])
        sums, variances = (
            np.convolve(each, np.ones(_WINDOW))[: len(steps)]
            for each in (steps, [0, *self._variances])
        )
        alarms = np.abs(sums) > _DEVIATIONS * np.sqrt(variances + 1)
        return bool(alarms[-_LAST_TOKENS:].any())
