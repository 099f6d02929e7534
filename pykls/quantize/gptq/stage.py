"""Rounds the matrices of one stage, each in the way that does best on held-out tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pykls.backend.arrays import Floats
from pykls.backend.rounding import dequantize_rows
from pykls.quantize.gptq.feedback import COMPENSATED_TYPES, Rounder, group_length
from pykls.quantize.gptq.fit import Probe, Samples, fit
from pykls.quantize.gptq.matrices import Matrix, round_plainly
from pykls.quantize.gptq.threads import Threads

Encode = Callable[[range, Floats], bytes]  # these rows, with these weights

_FEWEST_TOKENS = 64  # for an expert, both to fit and to tune
_PROBED_ROWS = 128
_MOST_CODE, _LEAST_STEP = 127, 1e-30
_MOST_ROWS = 512  # for a thread at a time
# A tied output matrix is the embedding too, where every error counts alike.
_TIED_RIDGE = 0.1


@dataclass(frozen=True)
class Assignment:
    matrix: Matrix
    new_type: int
    importance: Floats | None
    is_tied: bool


@dataclass(frozen=True)
class Rounded:
    data: bytes
    is_compensated: bool


def round_stage(
    tasks: Sequence[Assignment], samples: Samples, pow2: bool, threads: Threads
) -> list[Rounded]:
    fitted = Fitted(tasks, [task.new_type for task in tasks], samples, threads)
    return [fitted.round(task, pow2) for task in tasks]


class Fitted:
    """Rounds matrices that share their inputs, to any of `types`."""

    def __init__(
        self, tasks: Sequence[Assignment], types: Iterable[int], samples: Samples, threads: Threads
    ) -> None:
        self._threads, self._tune, self._fit = threads, samples.tune, None
        self._probed: dict[str, tuple[slice, Floats]] = {}  # with their place among all
        start = 0
        for matrix in (task.matrix for task in tasks):
            rows = _probed_rows(matrix)
            self._probed[matrix.ref.name] = slice(start, start + len(rows)), matrix.pick(rows)
            start += len(rows)
        lengths = {group_length(each) for each in types if each in COMPENSATED_TYPES}
        tuning_tokens = sum(len(batch.inputs) for batch in samples.tune)
        if lengths and min(samples.tokens, tuning_tokens) >= _FEWEST_TOKENS:
            weights = np.concatenate([each for _, each in self._probed.values()])
            probe = Probe(np.asarray(_probed_rows(tasks[0].matrix)), weights)
            ridge = _TIED_RIDGE if any(task.is_tied for task in tasks) else 0
            self._fit = fit(samples, probe, tasks[0].matrix.read, lengths, threads, ridge)

    def round(self, task: Assignment, pow2: bool) -> Rounded:
        plainly, matrix = partial(_plainly, task, pow2), task.matrix
        if self._fit and task.new_type in COMPENSATED_TYPES:
            data = _all_rows(matrix, Rounder(self._fit, task.new_type, pow2), self._threads)
            by_row = np.frombuffer(data, np.uint8).reshape(len(matrix.rows), -1)
            ours = self._loss(task, lambda rows, _: by_row[:: rows.step].tobytes())
            if ours < self._loss(task, plainly):
                return Rounded(data, True)
        return Rounded(_all_rows(matrix, plainly, self._threads), False)

    def loss(self, task: Assignment) -> float:
        """The squared error that rounding would leave in some outputs, if there is no drift."""
        if self._fit and task.new_type in COMPENSATED_TYPES:
            return self._loss(task, Rounder(self._fit, task.new_type, False))
        return self._loss(task, partial(_plainly, task, False))

    def activation_loss(self, task: Assignment, block: int) -> float:
        """What llama.cpp adds to that on a CPU, where it rounds the inputs in the type's blocks."""
        weights, total = self._probed[task.matrix.ref.name][1], 0.0
        for batch in self._tune if self._fit else ():
            blocks = batch.inputs.reshape(-1, block)
            steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / _MOST_CODE, _LEAST_STEP)
            errors = (np.rint(blocks / steps) * steps - blocks).reshape(batch.inputs.shape)
            total += float(batch.weights**2 @ np.square(errors @ weights.T).sum(axis=1))
        return total

    def _loss(self, task: Assignment, encode: Encode) -> float:
        place, weights = self._probed[task.matrix.ref.name]
        data = encode(_probed_rows(task.matrix), weights)
        rounded = dequantize_rows(data, task.new_type, task.matrix.columns)
        if self._fit:
            return self._fit.loss(place, rounded)
        return float(np.square(rounded - weights, dtype=np.float64).sum())


def _probed_rows(matrix: Matrix) -> range:
    # The step is odd, so that it meets every place in a head.
    return matrix.rows[:: len(matrix.rows) // _PROBED_ROWS | 1]


def _plainly(task: Assignment, pow2: bool, _: range, weights: Floats) -> bytes:
    return round_plainly(weights, task.new_type, task.importance, pow2)


def _all_rows(matrix: Matrix, encode: Encode, threads: Threads) -> bytes:
    size = min(_MOST_ROWS, 64 * -(-len(matrix.rows) // (64 * threads.count)))
    parts = [matrix.rows[start : start + size] for start in matrix.rows[::size]]
    return b"".join(threads.map(lambda rows: encode(rows, matrix.read(rows)), parts))
