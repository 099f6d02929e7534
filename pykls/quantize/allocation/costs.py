"""What each tensor costs in KL divergence, in each type.

One tensor at a time is rounded, with compensation, and text goes on through the source's later
layers. KL grows with the squared error of the tensor's outputs, so that one measurement gives the
cost of every other type too.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from pykls._progress import progress_bar
from pykls.backend.arrays import Floats, Tokens
from pykls.backend.graph import trace
from pykls.backend.rounding import dequantize_rows
from pykls.backend.stages import LOOKUP, Stages, State
from pykls.evaluation.scores import Values
from pykls.gguf.shards import ModelFile
from pykls.quantize.gptq.activations import Multiply, multiplier, plain_batches
from pykls.quantize.gptq.fit import Batch, Samples
from pykls.quantize.gptq.matrices import Matrix, round_plainly
from pykls.quantize.gptq.stage import Assignment, Fitted
from pykls.quantize.gptq.threads import Threads
from pykls.quantize.importance import InputSums

Costs = dict[str, dict[int, float]]  # by name and type
Streams = dict[str | None, list[State]]  # the source with one tensor rounded, or with none

WINDOWS, LENGTH = 4, 128  # that are measured on
STREAM_BYTES = 2**29  # for the activations of all tensors that are measured at once

_FITTED_WINDOWS = 48
_PROBE = Type.Q4_0  # which fits any row
_GAIN = 3  # of its error, so that it stands out from that of BF16 products
_LIKELIEST = 64  # tokens, over which KL is taken


def measure_costs(
    source: ModelFile,
    texts: Sequence[Tokens],
    choices: Mapping[str, Collection[int]],
    pool: Threads,
) -> Costs:
    """For the tensors in `choices` that the model uses."""
    windows = [each[:LENGTH] for each in texts[: WINDOWS + _FITTED_WINDOWS]]
    return _Probe(source, Stages(trace(source, len(windows[0])), source), choices, pool).run(
        windows
    )


class _Probe:
    def __init__(
        self,
        source: ModelFile,
        stages: Stages,
        choices: Mapping[str, Collection[int]],
        pool: Threads,
    ) -> None:
        self._source, self._stages, self._choices, self._pool = source, stages, choices, pool
        self._shares: Costs = {}  # each type's squared error, over that of a waiting stream
        self._costs: dict[str, Counter[int]] = {}  # a tied embedding's two uses add up

    def run(self, windows: Sequence[Tokens]) -> Costs:
        stages = self._stages.all
        at_once = STREAM_BYTES // (WINDOWS * max(each.state_bytes for each in stages))
        states, streams = [*map(self._stages.start, windows)], Streams()
        with progress_bar("Measuring what each tensor costs", len(stages), "steps") as progress:
            for index, stage in enumerate(stages):
                if streams and (len(streams) >= at_once or streams.keys() & stage.names):
                    self._finish(index, streams | {None: _copy(states)}, {})
                    streams = {}
                own = self._perturb(index, states)
                streams |= {name: _copy(states) for name in own}
                if stage.is_last:
                    self._finish(index, streams | {None: states[:WINDOWS]}, own)
                else:
                    self._advance(index, streams | {None: states}, own)
                progress.update()
        return {name: dict(each) for name, each in self._costs.items()}

    def _perturb(self, index: int, states: list[State]) -> dict[str, list[bytes]]:
        """Each matrix of the stage's tensors in the probe's type. A lookup rounds its own rows."""
        stages, stage = self._stages, self._stages.all[index]
        refs = [self._source.tensors[name] for name in stage.names if name in self._choices]
        rounded: dict[str, list[bytes]] = {ref.name: [] for ref in refs}
        kinds, most = {_PROBE}.union(*(self._choices[name] for name in rounded)), -1
        for expert in range(refs[0].tensor.matrices if refs else 0):
            batches = [] if stage.op == LOOKUP else plain_batches(stage, states, expert)
            samples = Samples.of(batches, min(WINDOWS, len(batches) // 2), False)
            importance = _importance(batches)
            tasks = [
                Assignment(Matrix(ref, expert), _PROBE, importance, ref.name in stages.looked_up)
                for ref in refs
            ]
            fitted = Fitted(tasks, kinds, samples, self._pool)
            for task, (name, parts) in zip(tasks, rounded.items(), strict=True):
                parts += [fitted.round(task, False).data] if batches else []
                if samples.tokens >= most:  # the busiest expert speaks for all
                    most, self._shares[name] = samples.tokens, self._shares_of(fitted, task)
        return rounded

    def _shares_of(self, fitted: Fitted, task: Assignment) -> dict[int, float]:
        kinds, unit = self._choices[task.matrix.ref.name], fitted.loss(task) * _GAIN**2 or 1
        blocks = {kind: GGML_QUANT_SIZES[Type(kind)][0] for kind in kinds}
        added = {block: fitted.activation_loss(task, block) for block in set(blocks.values())}
        losses = self._pool.map(lambda kind: fitted.loss(replace(task, new_type=kind)), kinds)
        return {k: (loss + added[blocks[k]]) / unit for k, loss in zip(kinds, losses, strict=True)}

    def _advance(self, index: int, streams: Streams, own: Mapping[str, list[bytes]]) -> None:
        stage = self._stages.all[index]

        def product(name: str, is_own: bool = False) -> Multiply:
            change = partial(_perturbed, own[name]) if is_own else None
            return multiplier(stage, self._source.tensors[name], change)

        plain = self._pool.map(product, stage.names)
        changed = dict(zip(own, self._pool.map(partial(product, is_own=True), own), strict=True))

        def advance(place: tuple[str | None, int]) -> None:
            name, state = place[0], streams[place[0]][place[1]]
            outputs = [
                (changed.get(each, usual) if each == name else usual)(state)
                for each, usual in zip(stage.names, plain, strict=True)
            ]
            streams[name][place[1]] = self._stages.advance(index, state, outputs)

        self._pool.map(advance, [(n, at) for n in streams for at in range(len(streams[n]))])

    def _finish(self, first: int, streams: Streams, own: Mapping[str, list[bytes]]) -> None:
        for index in range(first, len(self._stages.all) - 1):
            self._advance(index, streams, {})
        stage = self._stages.all[-1]
        weights = Matrix(self._source.tensors[head := stage.names[0]]).read()
        heads = {head: _perturbed(own[head], weights, 0)} if head in own else {}

        def divergences(window: int) -> list[float]:
            inputs, count = stage.inputs(streams[None][window]), min(_LIKELIEST, len(weights))
            likeliest = np.argpartition(inputs @ weights.T, -count)[:, -count:]
            expected, found = _logprobs(rows := weights[likeliest], inputs), []
            for name in filter(None, streams):
                theirs = heads[name][likeliest] if name in heads else rows
                missed = expected - _logprobs(theirs, stage.inputs(streams[name][window]))
                found.append(float((np.exp(expected) * missed).sum(axis=1).mean()))
            return found

        means = np.mean(self._pool.map(divergences, range(len(streams[None]))), axis=0)
        for name, mean in zip(filter(None, streams), means.tolist(), strict=True):
            costs = {kind: mean * share for kind, share in self._shares[name].items()}
            self._costs.setdefault(name, Counter()).update(costs)


def _importance(batches: list[Batch]) -> Floats | None:
    sums = [InputSums.of([each.inputs]) for each in batches]
    return InputSums.total(sums).means()[0] if sums else None


def _copy(states: list[State]) -> list[State]:
    return [{key: value.copy() for key, value in each.items()} for each in states[:WINDOWS]]


def _perturbed(rounded: list[bytes], weights: Floats, expert: int) -> Floats:
    data = rounded[expert] if rounded else round_plainly(weights, _PROBE, None, False)
    errors = dequantize_rows(data, _PROBE, weights.shape[1])
    errors -= weights
    errors *= _GAIN
    return np.add(errors, weights, out=errors)


def _logprobs(rows: Floats, inputs: Floats) -> Values:
    logits = (rows @ inputs[:, :, None])[:, :, 0].astype(np.float64)
    logprobs: Values = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return logprobs
