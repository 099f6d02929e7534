"""The activations of many windows of text, on their way through one version of a model."""

from collections.abc import Callable, Sequence

import numpy as np

from pykls.backend.arrays import Floats
from pykls.backend.stages import DENSE, LOOKUP, Stage, Stages, State
from pykls.gguf.shards import TensorRef
from pykls.quantize.gptq.fit import Batch
from pykls.quantize.gptq.matrices import Matrix
from pykls.quantize.gptq.products import Operand

Multiply = Callable[[State], Floats]

# A few tokens have norms a hundred times the median, and would be all that counts.
_MOST_NORM = 4


class Activations:
    """It advances as late as it can, so that a wide input need not be kept for every window."""

    def __init__(self, stages: Stages, states: list[State]) -> None:
        self._stages, self.states = stages, states
        self.due: tuple[int, Sequence[Multiply]] | None = None  # a stage, and its products

    def catch_up(self, window: int) -> State:
        if self.due:
            index, products = self.due
            self.advance(window, index, [each(self.states[window]) for each in products])
        return self.states[window]

    def advance(self, window: int, index: int, outputs: list[Floats]) -> None:
        self.states[window] = self._stages.advance(index, self.states[window], outputs)


def multiplier(
    stage: Stage, ref: TensorRef, change: Callable[[Floats, int], Floats] | None = None
) -> Multiply:
    """`change` gets rows of weights and their expert, and gives those to use."""
    changed = change or (lambda rows, _: rows)
    if stage.op == LOOKUP:
        return lambda state: changed(Matrix(ref).pick(stage.ids(state).ravel().tolist()), 0)
    experts = range(ref.tensor.matrices)
    matrices = [Operand.of(changed(Matrix(ref, each).read(), each)) for each in experts]
    if stage.op == DENSE:
        return lambda state: Operand.of(stage.inputs(state)) @ matrices[0]

    def through_experts(state: State) -> Floats:
        ids = stage.ids(state).ravel()
        outputs = np.empty((len(ids), ref.tensor.shape[1]), np.float32)
        for expert in np.unique(ids):
            outputs[ids == expert] = Operand.of(inputs_of(stage, state, expert)) @ matrices[expert]
        return outputs

    return through_experts


def inputs_of(stage: Stage, state: State, expert: int) -> Floats:
    """The rows that reach a matrix."""
    inputs = stage.inputs(state)
    if stage.op == DENSE:
        return inputs
    ids = stage.ids(state).ravel()
    return inputs[np.flatnonzero(ids == expert) * len(inputs) // len(ids)]


def plain_batches(stage: Stage, states: list[State], expert: int) -> list[Batch]:
    """With no targets, so that only the rounding is made up for."""
    routed = (inputs_of(stage, state, expert) for state in states)
    return [Batch(each, token_weights(each), None, stage.op == DENSE) for each in routed]


def token_weights(rows: Floats) -> Floats:
    norms = np.sqrt(np.einsum("tc,tc->t", rows, rows))
    most = _MOST_NORM * float(np.median(norms)) if len(norms) else 0
    weights: Floats = most / np.maximum(norms, most) if most else np.ones_like(norms)
    return weights
