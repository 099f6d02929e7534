"""Weighs the parts of a correction so that KL to the reference is least.

Least squares cares as much for an unlikely token as for a likely one, and flattens the
distribution. KL is convex in a handful of weights, so Newton's method mends that exactly.
"""

from dataclasses import dataclass

import numpy as np

from pykls.backend.arrays import Logits
from pykls.calibration.regression import Matrix, Solution
from pykls.evaluation.scores import log_probabilities
from pykls.sampling.output_rows import OutputRows

_STEPS = 8
_HALVINGS = 12
_RIDGE = 1e-5


@dataclass(frozen=True)
class Weights:
    map: Matrix  # anchors by width
    bias: Matrix
    sharpening: float
    tail_offset: float


class Mixture:
    """For each token of the tuning text: the active set, and last the whole tail as one outcome."""

    def __init__(self, solution: Solution, rows: OutputRows, active: int) -> None:
        self._solution = solution
        self._rows = rows
        self._active = active
        self._maps = np.stack(solution.maps).astype(np.float32)
        self._biases = np.stack([solution.mean_shift, solution.residual, solution.mean_logits], 1)
        self._parts: list[Logits] = []  # tokens by outcomes by parts
        self._model: list[Logits] = []  # probabilities
        self._reference: list[Logits] = []

    def add(self, logits: Logits, reference: Logits) -> None:
        shifts = (self._solution.features(logits) @ self._maps).transpose(1, 2, 0)
        upper = self._active // 2
        parts = []
        model: list[Logits] = []
        expected: list[Logits] = []
        for row, reference_row, shift in zip(logits, reference, shifts, strict=True):
            members = np.argpartition(row, -self._active)[-self._active :]
            members = members[np.argsort(-row[members])]
            columns = [self._rows.read(members) @ shift, self._biases[members], row[members]]
            corrections = np.column_stack([*columns, -np.ones(self._active)])
            corrections[:, :-1] -= corrections[upper:, :-1].mean(axis=0)
            parts.append(np.vstack([corrections, np.zeros(corrections.shape[1])]))
            for target, source in ((model, row), (expected, reference_row)):
                inside = np.exp(log_probabilities(source)[members])
                target.append(np.append(inside, max(1 - inside.sum(), 0)))
        self._parts.append(np.array(parts, dtype=np.float32))
        self._model.append(np.array(model, dtype=np.float32))
        self._reference.append(np.array(expected, dtype=np.float32))

    def solve(self) -> Weights:
        weights = np.zeros(self._parts[0].shape[-1])
        loss, gradient, curvature = self._evaluate(weights)
        for _ in range(_STEPS):
            step = np.linalg.solve(curvature, gradient)
            for _ in range(_HALVINGS):
                found = self._evaluate(weights - step)
                if found[0] <= loss:
                    weights, (loss, gradient, curvature) = weights - step, found
                    break
                step /= 2
            else:
                break
        of_maps, of_biases = np.split(weights[:-2], [len(self._maps)])
        combined = np.tensordot(of_maps, self._solution.maps, axes=1)
        return Weights(combined, self._biases @ of_biases, float(weights[-2]), float(weights[-1]))

    def _evaluate(self, weights: Matrix) -> tuple[float, Matrix, Matrix]:
        """The change in mean KL, with its gradient and its Hessian."""
        size = len(weights)
        loss, gradient, curvature = 0.0, np.zeros(size), np.zeros((size, size))
        for stored, model, reference in zip(self._parts, self._model, self._reference, strict=True):
            parts = stored.astype(np.float64)
            corrections = np.clip(parts @ weights, -50, 50)
            corrected = model * np.exp(corrections)
            totals = corrected.sum(axis=1, keepdims=True)
            corrected /= totals
            loss += float(np.log(totals).sum() - (reference * corrections).sum())
            flat = parts.reshape(-1, size)
            means = np.einsum("to,top->tp", corrected, parts)
            gradient += (corrected - reference).ravel() @ flat
            curvature += (flat.T * corrected.ravel()) @ flat - means.T @ means
        count = sum(map(len, self._parts))
        return (
            loss / count + _RIDGE / 2 * float(weights @ weights),
            gradient / count + _RIDGE * weights,
            curvature / count + _RIDGE * np.eye(size),
        )
