"""Takes text through the source and through the model as quantized so far, a stage at a time."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pykls._progress import progress_bar
from pykls.backend.arrays import Floats
from pykls.backend.stages import DENSE, EXPERTS, LOOKUP, Stage, Stages
from pykls.gguf.shards import ModelFile
from pykls.quantize.gptq.activations import (
    Activations,
    Multiply,
    inputs_of,
    multiplier,
    plain_batches,
    token_weights,
)
from pykls.quantize.gptq.fit import Batch, Samples
from pykls.quantize.gptq.matrices import Matrix
from pykls.quantize.gptq.stage import Assignment, round_stage
from pykls.quantize.gptq.store import Checkpoint, Store
from pykls.quantize.gptq.threads import Threads
from pykls.quantize.importance import InputSums
from pykls.quantize.text import Calibration

CHECKPOINT_SECONDS = 120


@dataclass(frozen=True)
class Target:
    name: str
    types: Mapping[str, int]  # of the tensors that change theirs
    pow2: bool


@dataclass(frozen=True)
class _Visit:
    """What one window showed at a stage."""

    moments: InputSums | None
    batch: Batch | None = None  # if the stage is dense


def aims_at_outputs(stage: Stage) -> bool:
    """Or else at the source's inputs, which is the same, and less work for a tall matrix."""
    is_single = stage.op == DENSE and len(stage.products) == 1 and not stage.is_last
    return is_single and (bool(stage.residual) or stage.products[0].shape[0] < stage.input.shape[0])


class SequentialQuantizer:
    def __init__(
        self,
        source: ModelFile,
        stages: Stages,
        text: Calibration,
        target: Target,
        store: Store,
        threads: Threads,
    ) -> None:
        self._file, self._stages, self._text = source, stages, text
        self._target, self._store, self._threads = target, store, threads

    def run(self) -> dict[str, InputSums]:
        """Saves each rounded matrix, and returns the source's importance matrix."""
        stages, windows = self._stages, [*self._text.tune, *self._text.fit]
        point = self._store.checkpoint() or Checkpoint(
            0, [[stages.start(each) for each in windows] for _ in range(2)], {}
        )
        self._source, self._quantized = (Activations(stages, states) for states in point.states)
        moments, last_saved = point.moments, time.monotonic()
        usual_bytes = statistics.median(stage.state_bytes for stage in stages.all)
        total = sum(map(self._size, stages.all[point.stage :]))
        with progress_bar(f"Quantizing to {self._target.name}", total, "weights") as progress:
            for index, stage in list(enumerate(stages.all))[point.stage :]:
                visits = self._visit_all(index)
                is_light = not aims_at_outputs(stage) and stage.state_bytes <= usual_bytes
                if is_light and time.monotonic() - last_saved >= CHECKPOINT_SECONDS:
                    self._store.keep(Checkpoint(index, point.states, moments))
                    last_saved = time.monotonic()
                self._round(stage, visits, moments)
                del visits
                if not stage.is_last:
                    self._quantized.due = (
                        index,
                        self._threads.map(partial(self._rounded, stage), stage.names),
                    )
                progress.update(self._size(stage))
        self._store.keep(Checkpoint(len(stages.all), [[], []], moments))
        del self._source, self._quantized
        return moments

    def _size(self, stage: Stage) -> int:
        names = [] if stage.op == LOOKUP else stage.names
        return sum(self._file.tensors[name].tensor.elements for name in names)

    def _visit_all(self, index: int) -> list[_Visit]:
        stage = self._stages.all[index]
        refs = [] if stage.is_last else [self._file.tensors[name] for name in stage.names]
        products = self._threads.map(partial(multiplier, stage), refs)
        early = products[0] if aims_at_outputs(stage) else None
        windows = range(len(self._source.states))
        visits = self._threads.map(partial(self._visit, index, early), windows)
        self._source.due, self._quantized.due = None if early else (index, products), None
        return visits

    def _visit(self, index: int, product: Multiply | None, window: int) -> _Visit:
        stage = self._stages.all[index]
        source, quantized = self._source.catch_up(window), self._quantized.catch_up(window)
        if stage.op == LOOKUP:
            return _Visit(None)
        experts = range(self._file.tensors[stage.names[0]].tensor.matrices)
        moments = InputSums.of([inputs_of(stage, source, expert) for expert in experts])
        if not np.isfinite(moments.sums).all():
            raise ValueError(f"{self._file.path} gives NaN or infinity before {stage.names[0]}")
        if stage.op != DENSE:
            return _Visit(moments)
        inputs, targets = stage.inputs(quantized), stage.inputs(source)
        weights = token_weights(targets)
        if product:
            targets = outputs = product(source)
            residuals, drifted = stage.residuals(source), stage.residuals(quantized)
            if residuals is not None and drifted is not None:
                targets = outputs + residuals
                weights = np.minimum(weights, token_weights(targets))
                targets -= drifted
            else:
                targets = outputs.copy()  # the next step may work in place
            self._source.advance(window, index, [outputs])
        return _Visit(moments, Batch(inputs, weights, targets, starts_text=True))

    def _round(self, stage: Stage, visits: list[_Visit], all_moments: dict[str, InputSums]) -> None:
        names = [name for name in stage.names if name in self._target.types]
        means: Iterable[Floats | None] = [None]
        if stage.op == LOOKUP:  # a tied one is rounded last
            names = [name for name in names if name not in self._stages.multiplied]
        else:
            moments = InputSums.total([visit.moments for visit in visits if visit.moments])
            # Those that llama-imatrix collects.
            all_moments |= {name: moments for name in stage.names if name.startswith("blk.")}
            means = moments.means()
        if all(map(self._store.has, names)):
            return
        by_expert = []
        for expert, importance in enumerate(means):
            tasks = [
                Assignment(
                    Matrix(self._file.tensors[name], expert),
                    self._target.types[name],
                    importance if name in all_moments else None,
                    is_tied=name in self._stages.looked_up,
                )
                for name in names
            ]
            batches = [visit.batch for visit in visits if visit.batch]
            if stage.op == EXPERTS:  # the two streams route some tokens differently
                batches = plain_batches(stage, self._quantized.states, expert)
            samples = Samples.of(batches, len(self._text.tune), aims_at_outputs(stage))
            by_expert.append(round_stage(tasks, samples, self._target.pow2, self._threads))
        for name, parts in zip(names, zip(*by_expert, strict=True), strict=True):
            self._store.add(name, parts)

    def _rounded(self, stage: Stage, name: str) -> Multiply:
        ref = self._file.tensors[name]
        is_tied = stage.op == LOOKUP and name in self._stages.multiplied
        if self._store.has(name) and not is_tied:
            ref = self._store.tensor(ref, self._target.types[name])
        return multiplier(stage, ref)
