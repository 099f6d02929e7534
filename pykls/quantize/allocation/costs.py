"""What each tensor costs in KL divergence, in each type.

One tensor at a time is rounded, and the text goes on through the source's later layers. KL grows
with the squared error, so that one measurement gives the cost of every other type too.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from pykls._progress import progress_bar
from pykls.backend.arrays import Floats, Tokens
from pykls.backend.graph import trace
from pykls.backend.rounding import dequantize_rows, quantize_rows
from pykls.backend.stages import LOOKUP, Stage, Stages, State
from pykls.evaluation.scores import Values
from pykls.gguf.shards import ModelFile, TensorRef
from pykls.quantize.gptq.activations import Multiply, inputs_of, multiplier
from pykls.quantize.gptq.feedback import COMPENSATED_TYPES
from pykls.quantize.gptq.matrices import Matrix
from pykls.quantize.gptq.threads import Threads
from pykls.quantize.importance import InputSums

Costs = dict[str, dict[int, float]]  # by name and type

WINDOWS, LENGTH = 4, 128
STREAM_BYTES = 2**29  # for the activations of all tensors that are measured at once

_PROBE = Type.Q4_0  # which is quick to round to
_GAIN = 3  # of its error, so that it stands out from that of BF16 products
_LIKELIEST = 64  # tokens, over which KL is taken
_SAMPLED_ROWS = 32
_LEFT_BY_COMPENSATION = 0.7


def measure_costs(
    source: ModelFile,
    texts: Sequence[Tokens],
    choices: Mapping[str, Collection[int]],
    pool: Threads,
) -> Costs:
    """For the tensors in `choices` that the model uses."""
    windows = [each[:LENGTH] for each in texts[:: max(len(texts) // WINDOWS, 1)][:WINDOWS]]
    stages = Stages(trace(source, len(windows[0])), source)
    names = [*dict.fromkeys(name for each in stages.all for name in each.names if name in choices)]
    at_once = max(STREAM_BYTES // (len(windows) * max(each.state_bytes for each in stages.all)), 1)
    probe, divergences = _Probe(source, stages, windows, pool), dict[str, float]()
    with progress_bar("Measuring what each tensor costs", len(names), "tensors") as progress:
        for start in range(0, len(names), at_once):
            divergences |= probe.divergences(group := names[start : start + at_once])
            progress.update(len(group))

    def costs_of(name: str) -> dict[int, float]:
        error = partial(_error, source.tensors[name])
        unit = divergences[name] / (error(_PROBE) or 1) / _GAIN**2
        return {
            kind: unit * error(kind) * _LEFT_BY_COMPENSATION ** (kind in COMPENSATED_TYPES)
            for kind in choices[name]
        }

    return dict(zip(names, map(costs_of, names), strict=True))


def _rounded(weights: Floats, kind: int, importance: Floats | None) -> Floats:
    return dequantize_rows(quantize_rows(weights, kind, importance), kind, weights.shape[1])


def _error(ref: TensorRef, kind: int) -> float:
    """With no importance, since one column may have all of that, and any type can fit one."""
    matrix = Matrix(ref)
    weights = matrix.pick(matrix.rows[:: max(len(matrix.rows) // _SAMPLED_ROWS, 1)])
    return float(np.square(_rounded(weights, kind, None) - weights, dtype=np.float64).mean())


class _Probe:
    """Each stream is the source with one tensor rounded. That of None has none."""

    def __init__(
        self, source: ModelFile, stages: Stages, windows: Sequence[Tokens], pool: Threads
    ) -> None:
        self._source, self._stages, self._windows, self._pool = source, stages, windows, pool
        self._importance: dict[str, Floats] = {}  # a row for each matrix

    def divergences(self, names: Sequence[str]) -> dict[str, float]:
        streams: dict[str | None, list[State]] = {None: [*map(self._stages.start, self._windows)]}
        for index, stage in enumerate(self._stages.all):
            for name in (each for each in stage.names if each in names and each not in streams):
                streams[name] = [{k: v.copy() for k, v in each.items()} for each in streams[None]]
                self._note_importance(name, stage, streams[None])
            if not stage.is_last:
                self._advance(index, stage, streams)
        return self._compare(stage, streams)

    def _note_importance(self, name: str, stage: Stage, states: list[State]) -> None:
        if stage.op != LOOKUP and not stage.is_last:
            experts = range(self._source.tensors[name].tensor.matrices)
            sums = [InputSums.of([inputs_of(stage, each, e) for e in experts]) for each in states]
            self._importance[name] = InputSums.total(sums).means()

    def _perturbed(self, name: str, weights: Floats, expert: int) -> Floats:
        importance = self._importance[name][expert] if name in self._importance else None
        return weights + _GAIN * (_rounded(weights, _PROBE, importance) - weights)

    def _advance(self, index: int, stage: Stage, streams: dict[str | None, list[State]]) -> None:
        def product(name: str, is_own: bool = False) -> Multiply:
            change = partial(self._perturbed, name) if is_own else None
            return multiplier(stage, self._source.tensors[name], change)

        plain = dict(zip(stage.names, self._pool.map(product, stage.names), strict=True))

        def advance(own: str | None) -> None:
            products = [product(name, True) if name == own else plain[name] for name in stage.names]
            streams[own] = [
                self._stages.advance(index, state, [each(state) for each in products])
                for state in streams[own]
            ]

        self._pool.map(advance, list(streams))

    def _compare(self, stage: Stage, streams: dict[str | None, list[State]]) -> dict[str, float]:
        head, totals = stage.names[0], dict.fromkeys(filter(None, streams), 0.0)
        weights = Matrix(self._source.tensors[head]).read()
        for window, state in enumerate(streams[None]):
            logits = stage.inputs(state) @ weights.T
            count = min(_LIKELIEST, len(weights))
            rows = weights[np.argpartition(logits, -count)[:, -count:]]
            expected = _logprobs(rows, stage.inputs(state))
            for name in totals:
                own = rows
                if name == head:
                    own = self._perturbed(name, rows.reshape(-1, rows.shape[2]), 0)
                found = _logprobs(own.reshape(rows.shape), stage.inputs(streams[name][window]))
                totals[name] += float((np.exp(expected) * (expected - found)).sum(axis=1).mean())
        return {name: total / len(self._windows) for name, total in totals.items()}


def _logprobs(rows: Floats, inputs: Floats) -> Values:
    logits = (rows @ inputs[:, :, None])[:, :, 0].astype(np.float64)
    logprobs: Values = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return logprobs
