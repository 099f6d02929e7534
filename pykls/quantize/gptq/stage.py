"""Rounds the matrices of one stage, each in the way that does best on held-out tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pykls.backend.arrays import Floats
from pykls.backend.rounding import dequantize_rows
from pykls.quantize.gptq.feedback import COMPENSATED_TYPES, Rounder, group_length
from pykls.quantize.gptq.fit import Fit, Probe, Samples, fit
from pykls.quantize.gptq.matrices import Matrix, round_plainly
from pykls.quantize.gptq.threads import Threads

_FEWEST_TOKENS = 64  # for an expert, both to fit and to tune
_PROBED_ROWS = 128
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
    """The tasks' matrices share their inputs."""
    lengths = {group_length(t.new_type) for t in tasks if t.new_type in COMPENSATED_TYPES}
    rows = [np.asarray(task.matrix.rows[:: _stride(task.matrix)]) for task in tasks]
    probed = [task.matrix.pick(each.tolist()) for task, each in zip(tasks, rows, strict=True)]
    tuning_tokens = sum(len(batch.inputs) for batch in samples.tune)
    found = None
    if lengths and min(samples.tokens, tuning_tokens) >= _FEWEST_TOKENS:
        probe = Probe(rows[0], np.concatenate(probed))
        ridge = _TIED_RIDGE if any(task.is_tied for task in tasks) else 0
        with threads.in_blas():
            found = fit(samples, probe, tasks[0].matrix.read, lengths, ridge)

    results, start = [], 0
    for task, weights in zip(tasks, probed, strict=True):
        place, start = slice(start, start + len(weights)), start + len(weights)
        plainly = partial(_plainly, task, pow2)
        if found and task.new_type in COMPENSATED_TYPES:
            data = _all_rows(task.matrix, Rounder(found, task.new_type, pow2), threads)
            by_row = np.frombuffer(data, np.uint8).reshape(len(task.matrix.rows), -1)
            ours = _loss(found, place, task, by_row[:: _stride(task.matrix)].tobytes())
            theirs = _loss(found, place, task, plainly(range(0), weights))
            if ours < theirs:
                results.append(Rounded(data, True))
                continue
        results.append(Rounded(_all_rows(task.matrix, plainly, threads), False))
    return results


def _stride(matrix: Matrix) -> int:
    # Odd, so that it meets every place in a head.
    return len(matrix.rows) // _PROBED_ROWS | 1


def _plainly(task: Assignment, pow2: bool, _: range, weights: Floats) -> bytes:
    return round_plainly(weights, task.new_type, task.importance, pow2)


def _loss(found: Fit, place: slice, task: Assignment, data: bytes) -> float:
    return found.loss(place, dequantize_rows(data, task.new_type, task.matrix.columns))


def _all_rows(matrix: Matrix, encode: Callable[[range, Floats], bytes], threads: Threads) -> bytes:
    size = min(_MOST_ROWS, 32 * -(-len(matrix.rows) // (32 * threads.count)))
    parts = [matrix.rows[start : start + size] for start in matrix.rows[::size]]
    return b"".join(threads.map(lambda rows: encode(rows, matrix.read(rows)), parts))
