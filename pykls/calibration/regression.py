"""Predicts how quantization moved the last hidden state, from the quantized model's logits.

Neither model's hidden state is ever read. Both make their logits with nearly the same output
matrix, so least squares on some thousands of its rows turns a difference in logits into one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pykls.backend.arrays import Logits
from pykls.sampling.output_rows import OutputRows

Matrix = NDArray[np.float64]

ANCHORS = 1024
# As multiples of a middling variance among the anchors. Their best mixture is found later.
_RIDGES = (0.5, 3, 20, 200)
_ROWS_AT_ONCE = 4096


def count_probes(width: int, n_vocab: int) -> int:
    """How many tokens' logits must be compared to tell a hidden state of this width."""
    return min(n_vocab, max(3072, 2 * width))


@dataclass(frozen=True)
class Solution:
    anchors: NDArray[np.intp]
    anchor_means: Matrix
    maps: list[Matrix]  # anchors by width, one for each ridge
    feature_covariance: Matrix
    row_covariance: Matrix  # of the probes' rows: how much each direction of a shift matters
    # Three parts of a bias, each by token.
    mean_shift: Matrix  # the mean error that a shift of the hidden state explains
    residual: Matrix  # the rest of it, which is the output matrix's own
    mean_logits: Matrix

    def features(self, logits: Logits) -> Logits:
        return _centred(logits[:, self.anchors] - self.anchor_means.astype(np.float32))


class Regression:
    """Running sums, whose size does not depend on the length of the text."""

    def __init__(self, rows: OutputRows, probes: NDArray[np.intp], n_vocab: int) -> None:
        """`probes` are tokens, the likeliest first."""
        self._rows = rows
        self._probes = probes
        probe_rows = rows.read(probes).astype(np.float64)
        probe_rows -= probe_rows.mean(axis=0)
        self._row_covariance = probe_rows.T @ probe_rows / len(probes)
        steadied = self._row_covariance + 1e-4 * _mean_variance(self._row_covariance) * np.eye(
            rows.width
        )
        self._to_hidden = (np.linalg.solve(steadied, probe_rows.T).T / len(probes)).astype(
            np.float32
        )

        self._anchors = probes[:ANCHORS]
        self._count = 0
        self._logit_sum = np.zeros(n_vocab)
        self._shift_sum = np.zeros(rows.width)
        self._squares = np.zeros((len(self._anchors), len(self._anchors)))
        self._products = np.zeros((len(self._anchors), rows.width))

    def add(self, logits: Logits, reference_at_probes: Logits) -> None:
        features = _centred(logits[:, self._anchors]).astype(np.float64)
        shifts = _centred(reference_at_probes - logits[:, self._probes]) @ self._to_hidden
        self._count += len(logits)
        self._logit_sum += logits.sum(axis=0)
        self._shift_sum += shifts.sum(axis=0)
        self._squares += features.T @ features
        self._products += features.T @ shifts

    def solve(self, reference_means: Matrix) -> Solution:
        mean_logits = self._logit_sum / self._count
        anchor_means = mean_logits[self._anchors] - mean_logits[self._anchors].mean()
        shift = self._shift_sum / self._count
        covariance = self._squares / self._count - np.outer(anchor_means, anchor_means)
        cross = self._products / self._count - np.outer(anchor_means, shift)

        variances, axes = np.linalg.eigh(covariance)
        # No more directions can vary than the hidden state has.
        middling = max(float(np.median(variances[-self._rows.width :])), 1e-9)
        along = axes.T @ cross
        maps = [axes @ (along / (np.abs(variances) + each * middling)[:, None]) for each in _RIDGES]

        blocks = np.array_split(np.arange(len(mean_logits)), len(mean_logits) // _ROWS_AT_ONCE + 1)
        explained = np.concatenate([self._rows.read(block) @ shift for block in blocks])
        residual = reference_means - mean_logits - explained
        biases = (each - each[self._probes].mean() for each in (explained, residual, mean_logits))
        return Solution(
            self._anchors, anchor_means, maps, covariance, self._row_covariance, *biases
        )


def _centred(rows: Logits) -> Logits:
    centred: Logits = rows - rows.mean(axis=1, keepdims=True)
    return centred


def _mean_variance(covariance: Matrix) -> float:
    return max(float(np.trace(covariance)) / len(covariance), 1e-12)
