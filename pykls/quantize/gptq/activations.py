"""The activations of many windows of text, on their way through one version of a model."""

from collections.abc import Callable, Sequence

import numpy as np

from pykls.backend.arrays import Floats
from pykls.backend.programs import Multiplication
from pykls.backend.stages import DENSE, LOOKUP, Stage, Stages, State
from pykls.gguf.shards import TensorRef
from pykls.quantize.gptq.matrices import Matrix

Multiply = Callable[[State], Floats]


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
    products = [Multiplication(changed(Matrix(ref, each).read(), each)) for each in experts]
    if stage.op == DENSE:
        return lambda state: products[0](stage.inputs(state))

    def through_experts(state: State) -> Floats:
        ids = stage.ids(state).ravel()
        outputs = np.empty((len(ids), ref.tensor.shape[1]), np.float32)
        for expert in np.unique(ids):
            outputs[ids == expert] = products[expert](inputs_of(stage, state, expert))
        return outputs

    return through_experts


def inputs_of(stage: Stage, state: State, expert: int) -> Floats:
    """The rows that reach a matrix."""
    inputs = stage.inputs(state)
    if stage.op == DENSE:
        return inputs
    ids = stage.ids(state).ravel()
    return inputs[np.flatnonzero(ids == expert) * len(inputs) // len(ids)]
